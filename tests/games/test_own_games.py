"""The user's own header: `puffer new`, compiling, the cache and `puffer check`."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from native_games import header, open_game

import puffer_train as pt
from puffer_train.check.game import GameCheck, check_native, check_play
from puffer_train.cli.main import main
from puffer_train.core.errors import UsageError
from puffer_train.games import library
from puffer_train.games.game import CompiledGame


@pytest.fixture
def new_game(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main(["new", "a folder's $name/catch"]) == 0
    capfd.readouterr()
    return Path("a folder's $name/catch.h")


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def line_of(path, words):
    lines = Path(path).read_text().splitlines()
    return f"{Path(path).name}:{next(i for i, x in enumerate(lines, 1) if words in x)}"


def test_a_new_game_passes_its_check(new_game, capfd):
    assert main(["check", str(new_game), "--steps", "100", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert result["findings"] == [] and result["facts"]["episode_length"] == 9


def test_new_overwrites_nothing(new_game, capfd):
    new_game.unlink()
    assert main(["new", str(new_game)]) == 2 and not new_game.exists()
    assert "catch.ini is there already" in capfd.readouterr().err
    assert main(["new", "no good"]) == 2


def test_an_edit_to_an_included_file_is_noticed_and_a_damaged_cache_is_mended(
    new_game, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("PUFFER_CACHE", str(tmp_path / "cache"))
    edit(new_game, "struct Game", '#include "bound.h"\nstruct Game')
    edit(new_game, "spec.high = 1", "spec.high = kBound")

    def bound_in_a_new_process(bound):
        new_game.with_name("bound.h").write_text(f"constexpr float kBound = {bound};")
        monkeypatch.setattr(library, "_loaded", {})
        caplog.clear()
        return pt.make(new_game).observation_space.high[0], "compiling" in caplog.text

    assert [bound_in_a_new_process(bound) for bound in (7, 8, 7)] == [(7, 1), (8, 1), (7, 0)]
    for cached in (tmp_path / "cache" / "games").iterdir():
        cached.write_bytes(cached.read_bytes()[:2000])
    assert bound_in_a_new_process(7) == (7, True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ball_y += 1", "ball_z += 1", None),
        ('#include "game/contract.h"', '#include "absent.h"', None),
        ("version = 1", "version = 3", "knows versions 1 and 2"),
    ],
)
def test_a_compile_error_shows_the_users_line(new_game, old, new, message):
    edit(new_game, old, new)
    with pytest.raises(UsageError, match=message or line_of(new_game, new)):
        pt.make(new_game)


@pytest.mark.parametrize(
    ("game", "fault", "problem"),
    [
        ("probe", 0, None),
        ("probe", 1, "feature 1 is nan at step 2"),
        ("probe", 2, "a reward is not finite at step 2"),
        ("probe", 3, "the mask of head 1 has no legal action at step 2"),
        ("probe", 4, "feature 6 is left unwritten at step 2"),
        ("probe", 5, "feature 1 is 2e+06, outside -1e+06 to 1e+06, at step 2"),
        ("unruly", 0, None),
        ("unruly", 1, "the same seed and actions do not give the same game"),
        ("unruly", 2, "the same seed and actions do not give the same game"),
    ],
)
def test_the_check_finds_each_fault_and_no_other(game, fault, problem):
    check = GameCheck(CompiledGame(header(game), {"fault": fault}))
    check_play(check, seed=0, steps=20)
    errors = [finding.problem for finding in check.report.findings if finding.level == "error"]
    assert errors == ([problem] if problem else [])


@pytest.mark.parametrize(("fault", "words"), [(3, "the bad write"), (4, "the bad index")])
def test_the_check_names_the_line_of_a_bad_memory_access(fault, words):
    (finding,) = check_native(header("unruly"), {"fault": fault}, steps=10, seed=0).findings
    assert finding.level == "error" and line_of(header("unruly"), words) in finding.problem


@pytest.mark.parametrize("opener", [pt.make, open_game])
@pytest.mark.parametrize(
    ("game", "parameters", "message"),
    [
        ("unruly", {"fault": 3}, "writes 3 features, and spec.features is 2"),
        ("unruly", {"fault": 6}, "writes past the 2 choices"),
        ("probe", {"fault": 4, "fault_step": 0}, "leaves feature 6 of 7 unwritten"),
    ],
)
def test_rows_of_the_wrong_width_are_refused_before_training(opener, game, parameters, message):
    with pytest.raises(UsageError, match=message):
        opener(header(game), **parameters)


@pytest.mark.parametrize(
    ("crash", "status"), [("game.step(0)", 1), ("ctypes.string_at(0)", -signal.SIGSEGV)]
)
def test_a_crash_names_the_game_only_if_it_happened_there(crash, status):
    program = f"""import ctypes, puffer_train as pt
game = pt.make({header("unruly")!r}, fault=5)
game.reset()
{crash}"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == status
    assert ("unruly.h crashed" in done.stderr) == (status == 1)


def test_the_check_warns_of_what_will_not_learn_or_run_on_a_gpu():
    findings = check_native(header("unruly"), {}, steps=10, seed=0).findings
    assert [finding.topic for finding in findings] == ["episodes", "seeding", "gpu"]
    assert "cstdlib" in findings[-1].problem


def test_envs_lists_the_games_and_their_parameters(capfd):
    assert main(["envs", "--json"]) == 0
    listed = {entry["name"]: entry for entry in json.loads(capfd.readouterr().out)}
    assert listed["forage"]["agents"] == 8 and listed["forage"]["heads"] == [5, 2]
    assert listed["cartpole"]["parameters"]["dt"]["default"] == 0.02
    assert main(["envs"]) == main(["envs", "tmaze"]) == 0
    shown = capfd.readouterr().out
    assert "connect4" in shown and "--env.length 30" in shown and "from 1 to 10000" in shown


def test_envs_needs_no_compiler_for_the_games_in_python(capfd, monkeypatch):
    assert main(["envs", "minatar_asterix", "--json"]) == 0
    compiled = json.loads(capfd.readouterr().out)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["envs", "--json"]) == 0
    assert compiled in json.loads(capfd.readouterr().out)
    assert compiled["config"] == "ocean/minatar_asterix.ini"


def test_the_tutorials_game_learns(new_game):
    tutorial = (Path(__file__).parents[2] / "docs" / "own-game.md").read_text()
    parameter, rule = re.findall(r"```cpp\n(.*?)```", tutorial, re.DOTALL)
    edit(new_game, '"rows");\n', f'"rows");\n{parameter}')
    edit(new_game, "ball_y += 1;\n", f"ball_y += 1;\n{rule}")
    config = pt.load_config(str(new_game), {"base.device": "cpu"})
    with pt.Trainer(config, reporters=[], run_folder=False) as trainer:
        trainer.run()
        calm = pt.evaluate(trainer.agent(), episodes=256, parameters={"gusts": 0}, device="cpu")
    assert calm.caught > 0.95
