"""A run repeats, and is what its folder says, or else the user is told."""

import random
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from small_runs import STEPS, Counter, differing, small, tensors, train, train_until

import puffer_train as pt
from puffer_train.cli.main import main


def drawing_encoder(space, hidden):
    layer = torch.nn.Linear(space.shape[0], hidden)
    layer.bias.data += random.random() + np.random.random()
    return layer


@pytest.mark.parametrize("encoder", [None, drawing_encoder])
def test_trainers_built_at_once_have_the_weights_of_those_built_in_turn(encoder):
    def weights(seed):
        config = small(base__seed=seed, policy__num_layers=8)
        with pt.Trainer(config, encoder=encoder, run_folder=False) as trainer:
            return trainer.policy.state_dict()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            at_once = list(pool.map(weights, range(16)))
    finally:
        sys.setswitchinterval(interval)
    assert not any(differing(found, weights(seed)) for seed, found in enumerate(at_once))


def extended(folder):
    train(folder, 2)
    pt.Trainer.resume(folder, overrides={"train.total_timesteps": 4 * STEPS}).run()


def changed(folder):
    with pt.Trainer(small(folder)) as trainer:
        train_until(trainer, 1)
        trainer.set("train.ent_coef", 0.1)
    pt.Trainer.resume(folder).run()


def begun_from_weights(folder):
    train(folder.with_name("old"), 1)
    pt.Trainer(small(folder), init=folder.with_name("old")).run()


def with_new_episodes(folder):
    with pt.Trainer(small(folder, env="gym:CartPole-v1")) as trainer:
        train_until(trainer, 1)
    pt.Trainer.resume(folder).run()


def with_own_encoder(folder):
    pt.Trainer(small(folder), encoder=drawing_encoder).run()


def with_loaded_weights(folder):
    with pt.Trainer(small(folder)) as trainer:
        trainer.policy.network.decoder.weight.data *= 2
        trainer.run()


def merely_resumed(folder):
    with pt.Trainer(small(folder)) as trainer:
        train_until(trainer, 1)
    pt.Trainer.resume(folder, overrides={"base.keep_checkpoints": 9}).run()


@pytest.mark.parametrize(
    ("history", "reason"),
    [
        (extended, "train.total_timesteps was 64 until step 64"),
        (changed, "Trainer.set changed train.ent_coef"),
        (begun_from_weights, "it began with the weights of"),
        (with_new_episodes, "it was resumed with new episodes"),
        (with_own_encoder, "policy.encoder was given from Python"),
        (with_loaded_weights, "its weights were changed from Python"),
        (merely_resumed, None),
    ],
)
def test_a_runs_config_gives_the_same_weights_or_says_why_not(tmp_path, caplog, history, reason):
    history(tmp_path / "run")
    caplog.clear()
    config = pt.load_config(tmp_path / "run/config.ini", {"base.run_dir": tmp_path / "again"})
    assert reason in caplog.text if reason else not caplog.text
    pt.Trainer(config).run()
    first, again = (
        tensors(tmp_path / run)["policy.network.decoder.weight"] for run in ("run", "again")
    )
    assert np.array_equal(first, again) == (reason is None)


def test_a_config_cut_short_anywhere_resumes_with_the_checkpoints_settings(tmp_path, caplog):
    keys = {"train__gamma": 0.875, "env__frameskip": 12}
    with pt.Trainer(small(tmp_path, **keys)) as trainer:
        train_until(trainer, 1)
    file, expected = tmp_path / "config.ini", trainer.config.replace({"base.run_dir": None})
    text = file.read_text()
    for length in (0, 3, text.index("875") + 1, text.index("[train]") + 3, len(text) - 2):
        file.write_text(text[:length])
        caplog.clear()
        with pt.Trainer.resume(tmp_path) as resumed:
            assert resumed.config == expected
        assert "cut short" in caplog.text


def test_a_config_cut_short_with_no_checkpoint_is_refused(tmp_path):
    pt.Trainer(small(tmp_path)).close()
    file = tmp_path / "config.ini"
    file.write_text(file.read_text().partition("gamma")[0])
    with pytest.raises(pt.UsageError, match="cut short"):
        pt.Trainer.resume(tmp_path)


PROJECT = """
import sys
from small_runs import Counter
print("imported", __file__, file=sys.stderr)
def make(level):
    return Counter(pay={pay} * float(open(level).read()))
"""


def test_a_copied_project_runs_its_own_code_and_data_and_names_the_code_first(tmp_path, capfd):
    original, copy = tmp_path / "original", tmp_path / "copy"
    original.mkdir()
    (original / "world.py").write_text(PROJECT.format(pay=1))
    (original / "level.txt").write_text("1")
    train(original / "runs/a", 1, f"{original}/world.py:make", env__level=original / "level.txt")
    shutil.copytree(original, copy)
    (copy / "world.py").write_text(PROJECT.format(pay=10))
    (copy / "level.txt").write_text("2")
    capfd.readouterr()

    assert main(["eval", str(copy / "runs/a"), "--episodes", "1"]) == 0
    said = capfd.readouterr().err
    assert said.index(f"Running {copy}/world.py:make") < said.index(f"imported {copy}")
    assert pt.evaluate(copy / "runs/a", episodes=1).episode_return == 60
    longer = {"train.total_timesteps": 2 * STEPS}
    assert pt.Trainer.resume(copy / "runs/a", overrides=longer).run().episode_return == 60

    shutil.move(original / "runs/a", tmp_path / "alone")
    assert pt.evaluate(tmp_path / "alone", episodes=1).episode_return == 3


def load_in_place(policy, weights):
    policy.load_state_dict(weights)


def load_by_assigning(policy, weights):
    policy.load_state_dict({name: x.clone() for name, x in weights.items()}, assign=True)


@pytest.mark.parametrize("engine", ["fused", "ops"])
@pytest.mark.parametrize("load", [load_in_place, load_by_assigning])
def test_weights_loaded_into_the_policy_are_those_that_act(tmp_path, device, engine, load):
    keys = {"base__device": str(device), "base__engine": engine}
    train(tmp_path / "old", 2, base__seed=9, **keys)
    pt.Trainer(small(tmp_path / "expected", **keys), init=tmp_path / "old").run()
    with pt.Trainer(small(tmp_path / "found", **keys)) as trainer:
        load(trainer.policy, pt.load_agent(tmp_path / "old").policy.to(device).state_dict())
        trainer.run()
    assert not differing(tensors(tmp_path / "found"), tensors(tmp_path / "expected"))


@pytest.mark.parametrize(
    "value", [[0, np.inf], (-np.inf, {"high": np.inf}), [np.float32(0.5), np.arange(2)]]
)
def test_a_runs_config_holds_infinities_and_numpy_numbers(tmp_path, caplog, value):
    pt.Trainer(small(tmp_path, 1, env=None, env__limits=value), lambda limits: Counter()).run()
    again = pt.load_config(tmp_path / "config.ini")["env.limits"]
    np.testing.assert_equal(again, value)
    pt.load_agent(tmp_path)
    assert not caplog.text


@pytest.mark.parametrize("value", [np.float32, signal.SIGINT, [np.nan]])
def test_a_value_that_text_cannot_hold_is_remarked_and_not_taken_for_damage(
    tmp_path, caplog, value
):
    pt.Trainer(small(tmp_path, 1, env=None, env__kind=value), lambda kind: Counter()).run()
    pt.load_agent(tmp_path)
    pt.load_config(tmp_path / "config.ini")
    assert "its env.kind was a Python" in caplog.text and "cut short" not in caplog.text


@pytest.mark.parametrize("engine", ["fused", "ops"])
def test_freezing_a_weight_too_late_is_told(caplog, engine):
    with pt.Trainer(small(base__engine=engine), run_folder=False) as trainer:
        trainer.policy.network.encoder.requires_grad_(False)
        trainer.run()
    assert caplog.text.count("cannot be frozen") == 1


@pytest.mark.parametrize("engine", ["fused", "ops", "reference"])
def test_an_environments_default_dtype_leaves_the_run_as_it_was(tmp_path, engine):
    def make():
        torch.set_default_dtype(torch.float64)
        return Counter()

    pt.Trainer(small(tmp_path / "usual", env=None, base__engine=engine), Counter).run()
    try:
        pt.Trainer(small(tmp_path / "wide", env=None, base__engine=engine), make).run()
        agent = pt.load_agent(tmp_path / "wide")
        assert agent.act(np.zeros(2))[0] in agent.action_space
        assert pt.evaluate(agent, make, episodes=1, engine=engine).episode_return == 3
    finally:
        torch.set_default_dtype(torch.float32)
    assert not differing(tensors(tmp_path / "usual"), tensors(tmp_path / "wide"))
