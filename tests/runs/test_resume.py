import contextlib
import json
import math
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from small_runs import STEPS, Counter, differing, reports, small, tensors, train, train_until

import puffer_train as pt
from puffer_train.cli.main import main
from puffer_train.runs.checkpoint import read_checkpoint, write_checkpoint
from puffer_train.runs.folder import list_checkpoints


def stop_at(iteration, config, **arguments):
    with pt.Trainer(config, **arguments) as trainer:
        train_until(trainer, iteration)


def finish(run, **arguments):
    with pt.Trainer.resume(run, **arguments) as trainer:
        return trainer.run()


@contextlib.contextmanager
def files_limited_to(size):
    """The system then fails a write part-way, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def weights(run):
    return {k: v for k, v in tensors(run).items() if k.startswith("policy.")}


@pytest.mark.parametrize("engine", ["reference", "ops", "auto"])
@pytest.mark.parametrize(
    "recipe", [{}, {"train__optimizer": "adam", "train__prio_alpha": 0.5, "train__vtrace": True}]
)
def test_a_resumed_run_ends_with_the_bits_of_one_never_stopped(tmp_path, device, engine, recipe):
    changes = {"base__device": str(device), "base__engine": engine, "train__replay_ratio": 1.5}
    train(tmp_path / "whole", **changes, **recipe)
    stop_at(3, small(tmp_path / "parts", **changes, **recipe))
    finish(tmp_path / "parts")
    assert not differing(tensors(tmp_path / "whole"), tensors(tmp_path / "parts"))
    for key in ("step", "learning_rate", "episode_return", "value_loss"):
        whole, parts = ([row[key] for row in reports(tmp_path / run)] for run in ("whole", "parts"))
        assert whole == parts


def test_an_iteration_abandoned_for_ctrl_c_leaves_no_trace(tmp_path):
    train(tmp_path / "whole")
    with pt.Trainer(small(tmp_path / "stopped")) as trainer:
        learner = trainer._parts.learner

        def slow_update(rollout):
            del learner.update
            learner.update(rollout)
            signal.raise_signal(signal.SIGINT)
            time.sleep(60)

        learner.update = slow_update
        assert trainer.run(reraise=False).steps == 0
        assert list(list_checkpoints(tmp_path / "stopped")) == [0]
        trainer.run()
    assert not differing(tensors(tmp_path / "whole"), tensors(tmp_path / "stopped"))


def test_a_run_goes_on_with_another_engine_and_device(tmp_path, device, caplog):
    stop_at(2, small(tmp_path, base__device=str(device)))
    with pt.Trainer.resume(
        tmp_path, overrides={"base.device": "cpu", "base.engine": "reference"}
    ) as t:
        train_until(t, 4)
    summary = finish(tmp_path, overrides={"base.device": str(device), "base.engine": "ops"})
    assert (summary.steps, summary.engine) == (6 * STEPS, "ops")
    assert tensors(tmp_path)["optimizer.updates"].item() == 6 * 2
    assert "new episodes" not in caplog.text


def test_a_larger_total_extends_a_finished_run(tmp_path, capfd):
    first = train(tmp_path, 2)
    assert finish(tmp_path).to_dict() | {"startup_seconds": 0} == first.to_dict() | {
        "startup_seconds": 0
    }
    assert main(["train", "--resume", str(tmp_path), "--train.total-timesteps=128", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["seconds"] > first.seconds
    assert [row["step"] for row in reports(tmp_path)] == [32, 64, 96, 128]
    assert pt.load_config(tmp_path / "config.ini").train.total_timesteps == 128


def test_a_python_environment_goes_on_along_the_schedule_with_new_episodes(tmp_path, caplog):
    stop_at(3, small(tmp_path, env=None, train__learning_rate=0.01), env=Counter)
    with pytest.raises(pt.UsageError, match="env="):
        finish(tmp_path)
    finish(tmp_path, env=Counter)
    assert "new episodes" in caplog.text
    cosine = [0.005 * (1 + math.cos(math.pi * n / 6)) for n in range(6)]
    assert [row["learning_rate"] for row in reports(tmp_path)] == pytest.approx(cosine, rel=1e-5)
    assert tensors(tmp_path)["optimizer.updates"].item() == 6 * 2


def test_a_game_whose_state_no_longer_fits_starts_new_episodes(tmp_path, caplog):
    stop_at(2, small(tmp_path))
    path = list_checkpoints(tmp_path)[2 * STEPS]
    checkpoint = read_checkpoint(path)
    checkpoint.state_layout = "of an older build"
    write_checkpoint(path, checkpoint)
    finish(tmp_path)
    assert "no longer fits" in caplog.text
    assert [row["episode_length"] for row in reports(tmp_path)] == [None] * 4 + [10, None]


def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, caplog):
    with pt.Trainer(small(tmp_path, base__checkpoint_seconds=0)) as trainer:
        list(trainer)
    whole = tensors(tmp_path)
    *_, cut, flipped = list_checkpoints(tmp_path).values()
    cut.write_bytes(cut.read_bytes()[:-1])
    content = flipped.read_bytes()
    flipped.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    finish(tmp_path)
    assert f"{flipped} is damaged" in caplog.text
    assert f"Falling back to step-{4 * STEPS}.safetensors" in caplog.text
    assert not differing(tensors(tmp_path), whole)
    assert [row["step"] for row in reports(tmp_path)] == [STEPS * n for n in range(1, 7)]


def test_a_folder_with_only_damaged_checkpoints_is_refused_and_untouched(tmp_path):
    Path(train(tmp_path, 2).checkpoint).write_bytes(b"")
    with pytest.raises(pt.UsageError, match="no whole checkpoint"):
        finish(tmp_path)
    assert len(reports(tmp_path)) == 2


def test_a_run_killed_before_its_first_checkpoint_starts_again(tmp_path, caplog):
    checkpoint = Path(train(tmp_path, 2).checkpoint)
    whole = tensors(tmp_path)
    checkpoint.unlink()
    finish(tmp_path)
    assert "from the beginning" in caplog.text
    assert not differing(tensors(tmp_path), whole)
    assert len(reports(tmp_path)) == 2


def test_a_live_folder_is_refused_but_can_be_read(tmp_path):
    with pt.Trainer(small(tmp_path)) as trainer:
        train_until(trainer, 1)
        trainer.save()
        with pytest.raises(pt.UsageError, match="still going"):
            finish(tmp_path)
        assert pt.load_agent(tmp_path).config.policy.hidden_size == 32
        trainer.run()
        finish(tmp_path, overrides={"train.total_timesteps": 7 * STEPS})
        with pytest.raises(pt.UsageError, match="Another run has gone on"):
            trainer.save()


def test_a_full_disk_is_a_clear_error_and_earlier_checkpoints_are_whole(tmp_path):
    with pt.Trainer(
        small(tmp_path, base__checkpoint_seconds=0, base__keep_checkpoints=1)
    ) as trainer:
        train_until(trainer, 2)
        with files_limited_to(20_000), pytest.raises(pt.RunError, match="Cannot write the check"):
            trainer.run()
        assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [
            "step-64.safetensors"
        ]
    assert finish(tmp_path).steps == 6 * STEPS


def test_a_full_disk_leaves_no_half_line_of_metrics(tmp_path):
    with pt.Trainer(small(tmp_path)) as trainer:
        train_until(trainer, 2)
        with (
            files_limited_to((tmp_path / "metrics.jsonl").stat().st_size + 9),
            pytest.raises(pt.RunError, match="Cannot write to"),
        ):
            trainer.run()
    assert len(reports(tmp_path)) == 2


def test_a_checkpoint_file_is_resumed_in_a_new_folder(tmp_path):
    train(tmp_path / "whole")
    stop_at(3, small(tmp_path / "first"))
    file = list_checkpoints(tmp_path / "first")[3 * STEPS]
    finish(file, overrides={"base.run_dir": tmp_path / "branch"})
    assert not differing(tensors(tmp_path / "whole"), tensors(tmp_path / "branch"))
    assert len(reports(tmp_path / "first")) == len(reports(tmp_path / "branch")) == 3


@pytest.mark.parametrize("key", ["vec.total_agents", "train.horizon", "policy.hidden_size"])
def test_a_resume_that_changes_the_shape_is_refused_and_changes_nothing(tmp_path, key):
    stop_at(1, small(tmp_path))
    with pytest.raises(pt.UsageError, match=key):
        finish(tmp_path, overrides={key: 16})
    assert finish(tmp_path).steps == 6 * STEPS


def test_init_starts_a_new_run_from_old_weights(tmp_path):
    train(tmp_path / "old", 2)
    with pt.Trainer(small(tmp_path / "new", base__seed=9), init=tmp_path / "old") as trainer:
        assert trainer.step == 0
        assert not differing(weights(tmp_path / "old"), weights(tmp_path / "new"))
        assert tensors(tmp_path / "new")["optimizer.updates"].item() == 0


def test_init_takes_the_policys_shape_unless_another_is_asked_for(tmp_path):
    train(tmp_path, 1, policy__hidden_size=16, policy__cell="mlp", policy__num_layers=3)
    config = pt.load_config("breakout", {"base.device": "cpu", "vec.total_agents": 8})
    with pt.Trainer(config, init=tmp_path, run_folder=False) as trainer:
        assert trainer.config.policy == pt.load_agent(tmp_path).config.policy
    asked = config.replace({"policy.hidden_size": 48, "policy.num_layers": 5})
    with pytest.raises(pt.UsageError, match=r"--policy\.hidden_size 16 --policy\.num_layers 3"):
        pt.Trainer(asked, init=tmp_path, run_folder=False)


def test_a_total_below_the_step_is_refused_and_the_planned_one_kept(tmp_path):
    stop_at(3, small(tmp_path))
    with pytest.raises(pt.UsageError, match="counts from the start"):
        finish(tmp_path, overrides={"train.total_timesteps": STEPS})
    assert finish(tmp_path).steps == 6 * STEPS


def test_weights_for_other_spaces_are_refused_with_both_spaces(tmp_path):
    train(tmp_path / "old", 1, policy__hidden_size=16)
    with pytest.raises(pt.UsageError, match=r"(?s)\(118,\).*Discrete\(3, start=-1\)"):
        pt.Trainer(small(tmp_path / "new", env=None), Counter, init=tmp_path / "old")


def test_changed_settings_act_at_once_and_survive_a_resume(tmp_path, device):
    def curriculum(trainer):
        train_until(trainer, 2)
        trainer.set("train.learning-rate", 0.002)
        trainer.set("env.frameskip", 2)

    changes = {"train__anneal_lr": False, "train__learning_rate": 0.01, "base__device": str(device)}
    with pt.Trainer(small(tmp_path / "whole", **changes)) as trainer:
        curriculum(trainer)
        trainer.run()
    with pt.Trainer(small(tmp_path / "parts", **changes)) as trainer:
        curriculum(trainer)
    with pt.Trainer(small(tmp_path / "rate", **changes)) as trainer:
        train_until(trainer, 2)
        trainer.set("train.learning_rate", 0.002)
        trainer.run()
    finish(tmp_path / "parts")
    rates = [row["learning_rate"] for row in reports(tmp_path / "parts")]
    assert rates == pytest.approx([0.01] * 2 + [0.002] * 4)
    assert not differing(tensors(tmp_path / "whole"), tensors(tmp_path / "parts"))
    assert differing(tensors(tmp_path / "whole"), tensors(tmp_path / "rate"))
    assert pt.load_config(tmp_path / "parts/config.ini").train.learning_rate == 0.01
    with pt.Trainer.resume(tmp_path / "parts", overrides={"env.frameskip": 3}) as trainer:
        assert (trainer.config.env["frameskip"], trainer.config.train.learning_rate) == (3, 0.002)


@pytest.mark.parametrize(
    ("key", "value"),
    [("train.gamma", 9.9), ("train.horizon", 8), ("train.gama", 0.9), ("env.framskip", 2)],
)
def test_a_change_that_is_wrong_is_refused_and_changes_nothing(key, value):
    with pt.Trainer(small(), run_folder=False) as trainer:
        before = trainer.config
        with pytest.raises(pt.UsageError, match=key.partition(".")[2]):
            trainer.set(key, value)
        assert trainer.config == before


def test_call_env_reaches_every_environment():
    with pt.Trainer(small(env=None), Counter, run_folder=False) as trainer:
        train_until(trainer, 1)
        assert trainer.call_env("set_pay", pay=5.0) == [4] * 8
        assert trainer.run().episode_return == 15


USER_CODE = """
from pathlib import Path
import torch
from small_runs import Counter as make

Path(__file__).with_name("imported").touch()

def encoder(space, hidden):
    return torch.nn.Linear(2, hidden)
"""


def test_a_lone_checkpoint_imports_nothing_that_it_names(tmp_path, capfd):
    code, copy = tmp_path / "named.py", tmp_path / "copy.py"
    code.write_text(USER_CODE)
    summary = train(tmp_path / "run", 1, env=f"{code}:make", policy__encoder=f"{code}:encoder")
    lone = str(shutil.copy(summary.checkpoint, tmp_path))
    shutil.copy(code, copy)
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") == str(code):
            del sys.modules[name]
    (tmp_path / "imported").unlink()
    for command, advice in [
        (["eval", lone], "--env ENV"),
        (["train", "--resume", lone], "--env ENV"),
        (["eval", lone, "--env", "small_runs:Counter"], "--policy.encoder"),
        (["export", lone, str(tmp_path / "agent.onnx")], "--policy.encoder"),
    ]:
        assert main(command) == 2
        assert advice in capfd.readouterr().err
    assert not (tmp_path / "imported").exists()
    given = ["--env", f"{copy}:make", "--policy.encoder", f"{copy}:encoder", "--episodes", "1"]
    assert main(["eval", lone, *given]) == 0
    assert main(["eval", str(tmp_path / "run"), "--episodes", "1"]) == 0
