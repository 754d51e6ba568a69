"""A game in Python goes wherever a header's game goes."""

import json
import linecache
import subprocess
import sys

import numpy as np
import pytest
import torch
from generated_programs import generated_game
from native_games import generator, open_game
from python_games import ARENA, CATCH, FOLDER, write_game

import puffer_train as pt
from puffer_train import games
from puffer_train.backend import nvrtc
from puffer_train.backend.arrays import on_host
from puffer_train.bench.players import random_player
from puffer_train.cli.main import main
from puffer_train.core.device import Device
from puffer_train.core.user_code import load_callable
from puffer_train.environments import is_native
from puffer_train.games.naming import load_game

SMALL = {
    "vec.total_agents": 252,
    "policy.hidden_size": 32,
    "policy.num_layers": 1,
    "train.horizon": 16,
    "train.minibatch_size": 1008,
    "train.learning_rate": 0.01,
    "train.total_timesteps": 300_000,
}


def trainer(env, device="cpu", changes=None, **options):
    config = pt.load_config(None, SMALL | {"base.device": str(device)} | (changes or {}))
    return pt.Trainer(config, env=env, reporters=[], **{"run_folder": False} | options)


def command(capsys, *words):
    status = main([*map(str, words), "--json"])
    assert status == 0, capsys.readouterr()
    return json.loads(capsys.readouterr().out)


def test_catch_learns_on_the_fused_engine(device):
    # The ball falls for 7 steps and is at most 6 columns away, so every one can be caught.
    summary = trainer(load_callable(CATCH), device, {"env.prize": 2.0}).run()
    assert summary.engine == "fused" and summary.episode_return > 1.9


def test_a_game_with_all_of_the_contract_trains_on_the_fused_engine(device):
    summary = trainer(ARENA, device).run()
    assert summary.engine == "fused" and summary.visited > 3
    assert summary.episode_return > 0.7  # random play gets 0.5


def test_both_ways_give_the_same_episodes_and_pictures():
    both = [pt.make(ARENA, interpret=x, render_mode="rgb_array", prize=2.0) for x in (False, True)]
    results, ends = [env.reset(seed=3) for env in both], set()
    for _ in range(100):
        (seen, *outcome, infos), (wanted, *same_outcome, same_infos) = results
        assert outcome == same_outcome and list(seen) == list(wanted)
        np.testing.assert_allclose(list(seen.values()), list(wanted.values()), atol=1e-5)
        np.testing.assert_equal(infos, same_infos)
        np.testing.assert_array_equal(*(env.render() for env in both))
        ends |= {kind for kind, flags in enumerate(outcome[1:]) if any(flags.values())}
        for agent in both[0].agents:
            both[0].action_space(agent).seed(len(seen) + int(1000 * abs(seen[agent][2])))
        actions = {agent: both[0].action_space(agent).sample() for agent in both[0].agents}
        results = [env.step(actions) if actions else env.reset() for env in both]
    assert ends == {0, 1}  # terminations and truncations


def test_a_vector_environment_can_be_interpreted_too():
    both = [pt.make_vec(CATCH, 3, interpret=way, max_episode_steps=5) for way in (False, True)]
    np.testing.assert_allclose(*(env.reset(seed=1)[0] for env in both), atol=1e-6)
    for turn in range(14):
        ours, theirs = (env.step([0, 2, turn % 3]) for env in both)
        np.testing.assert_allclose(ours[0], theirs[0], atol=1e-6)
        np.testing.assert_equal(ours[1:], theirs[1:])


def test_a_test_can_play_the_class_by_hand():
    game = load_callable(CATCH)(width=7, prize=3.0)
    game.reset(games.Random(seed=5))
    assert game.ball == round(7 * pt.make(CATCH).reset(seed=5)[0][0])
    for _ in range(7):
        game.step(step := games.Step([1 + (game.paddle < game.ball)]))
    assert step.rewards == [3.0] and not step.alive()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [CATCH, ARENA, f"{FOLDER}/idioms.py:Idioms", "generated"])
def test_the_gpu_plays_as_the_cpu_does(name, tmp_path):
    if name == "generated":
        (tmp_path / "generated.py").write_text(generated_game(seed=0, count=8))
        name = f"{tmp_path}/generated.py:Generated"
    host, gpu = (open_game(name, 300, device=Device(x)) for x in ("cpu", "cuda:0"))
    source = generator()
    for _ in range(40):
        actions = random_player(host, source)
        host.step(actions)
        gpu.step(actions.to("cuda:0"))
        for field in ("rewards", "terminated", "truncated", "valid", "fault"):
            assert on_host(getattr(gpu, field)).tolist() == getattr(host, field).tolist()
        assert on_host(gpu.observed.masks).tolist() == host.observed.masks.tolist()
        found, wanted = (on_host(x.observed.features) for x in (gpu, host))
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", [ARENA, f"{FOLDER}/idioms.py:Idioms"])
def test_it_compiles_for_a_gpu_without_a_warning(name):
    source = nvrtc.Source.of("game.cu", load_game(name, {}).kernel_constants | {"PT_STAGED": 0})
    code, messages = nvrtc.compile_source(source, 80, "--Ofast-compile=max")
    assert code and not messages


def test_what_python_would_raise_stops_a_run_and_names_the_line(tmp_path, device):
    # The loop would never end if it went on after the index left the array.
    name, place = write_game(tmp_path, "while not self.cells[self.x]:  # here\n    self.x += 1")
    with pytest.raises(pt.RunError, match=f"{place}: IndexError.* at step 1 of Test"):
        trainer(name, device).run()


@pytest.mark.parametrize("interpret", [False, True])
def test_a_feature_that_is_left_out_is_named(tmp_path, interpret):
    name, _ = write_game(tmp_path, observe="pass")
    with pytest.raises(pt.UsageError, match=r"leaves feature 0 of 1 unwritten.*game\.py"):
        pt.make(name, interpret=interpret).reset()


def test_a_parameter_changes_in_a_run_and_a_size_does_not():
    game = open_game(ARENA, 3)
    game.set_parameter("max_steps", 1)
    game.step(random_player(game, generator()))
    assert game.truncated.all()
    with pytest.raises(pt.UsageError, match="it sets a size"):
        game.set_parameter("side", 4)


def test_only_the_rules_and_the_sizes_decide_what_is_compiled(tmp_path):
    text = (FOLDER / "catch.py").read_text()
    (tmp_path / "renamed.py").write_text("# Moved down.\n" + text.replace("paddle", "bat"))
    (tmp_path / "changed.py").write_text(text.replace("-= 1", "-= 7"))
    usual = load_game(CATCH, {}).layout_hash
    assert load_game(f"{tmp_path}/renamed.py:Catch", {"prize": 5.0}).layout_hash == usual
    assert load_game(f"{tmp_path}/changed.py:Catch", {}).layout_hash != usual


def test_a_resumed_run_ends_with_the_same_weights(tmp_path):
    def run(folder):
        changes = {"base.run_dir": str(tmp_path / folder), "train.total_timesteps": 40_000}
        return trainer(ARENA, changes=changes, run_folder=True)

    whole, halted = run("whole"), run("halted")
    whole.run()
    with halted:
        assert next(iter(halted))["step"] < 40_000
        halted.save()
    resumed = pt.Trainer.resume(tmp_path / "halted", reporters=[])
    resumed.run()
    torch.testing.assert_close(
        resumed.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=0
    )


def test_the_references_example_is_the_catch_of_these_tests():
    page = (FOLDER.parents[2] / "docs" / "python-games.md").read_text()
    assert (FOLDER / "catch.py").read_text() in page


def test_a_new_game_goes_through_every_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name = command(capsys, "new", "my-game", "--python")["env"]
    assert name == "my-game.py:MyGame"
    assert command(capsys, "envs", name)["summary"] == "Catch the falling ball with the paddle"
    assert command(capsys, "check", name, "--steps", 30)["findings"] == []
    run = command(capsys, "train", name, "--device", "cpu")["run_dir"]
    assert command(capsys, "eval", run, "--device", "cpu", "--video", "a.gif")["caught"] > 0.95
    assert (tmp_path / "a.gif").stat().st_size
    sweep = ["--trials", 2, "--train.total_timesteps", 8192, "--device", "cpu"]
    sweep += ["--sweep.env.height.min", 5, "--sweep.env.height.max", 9]
    assert command(capsys, "sweep", name, *sweep, "--sweep.env.height.distribution", "int_uniform")


def test_a_class_in_a_notebooks_cell_compiles(monkeypatch):
    cell, file = (FOLDER / "catch.py").read_text(), "/tmp/ipykernel_1/2.py"
    monkeypatch.setitem(linecache.cache, file, (len(cell), None, cell.splitlines(True), file))
    exec(compile(cell, file, "exec"), names := {"__name__": "__main__"})
    assert load_game(names["Catch"], {}).layout_hash == load_game(CATCH, {}).layout_hash


def test_a_class_without_its_source_is_refused():
    exec((FOLDER / "catch.py").read_text(), names := {"__name__": "__main__"})
    with pytest.raises(pt.UsageError, match="in a file or in a notebook's cell"):
        pt.make(names["Catch"])


def test_a_game_is_told_from_an_environment_without_running_the_environments_file(tmp_path):
    (tmp_path / "first_game.py").write_text((FOLDER / "catch.py").read_text())
    (tmp_path / "heir.py").write_text("from first_game import Catch\nclass Heir(Catch): pass")
    (tmp_path / "plain.py").write_text("import puffer_train\nraise SystemError('games')")
    assert is_native(f"{tmp_path}/heir.py:Heir") and not is_native(f"{tmp_path}/plain.py:make")


def test_each_kind_of_game_imports_only_what_it_needs():
    program = f"""import sys, puffer_train as pt
pt.make("cartpole")
assert not [name for name in sys.modules if "games.language" in name or "translat" in name]
pt.make({CATCH!r}).reset()
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_mypy_knows_the_types_in_a_users_game(tmp_path):
    lines = ["step.reward('much')", "self.ball = self.prize", "self.bal += 1"]
    wrong = "\n        ".join(lines)
    (tmp_path / "wrong.py").write_text(
        (FOLDER / "catch.py").read_text().replace("self.height -= 1", wrong)
    )
    root = FOLDER.parents[2]
    words = [
        "--strict",
        "--follow-imports=silent",
        "--no-site-packages",
        f"--cache-dir={tmp_path}",
        FOLDER / "arena.py",
        tmp_path / "wrong.py",
    ]
    said = subprocess.run(
        [sys.executable, "-m", "mypy", *words], cwd=root, capture_output=True, text=True
    ).stdout
    errors = [line.rpartition("[")[2] for line in said.splitlines() if ": error" in line]
    assert errors == ["arg-type]", "assignment]", "attr-defined]"], said
