"""[eval]: when it plays, what it leaves alone, the best checkpoint and the target."""

import json
import shutil
import signal
import time

import numpy as np
import pytest
import torch
from ordinary_envs import Drawing
from python_envs import Noise
from small_runs import STEPS, Counter, differing, reports, small, tensors, train, train_until
from torch_simulator import Clocks

import puffer_train as pt
from puffer_train.cli.main import main
from puffer_train.evaluation import scoring
from puffer_train.runs.saved import open_run

EVERY_OTHER = {"eval__every_steps": 2 * STEPS, "eval__episodes": 4}


def evaluations(run):
    return {row["step"] // STEPS: row["eval_return"] for row in reports(run) if "eval_step" in row}


def scripted(*returns):
    """An environment for one episode an evaluation, which earns these in turn."""
    waiting = iter(returns)

    class Scripted(Counter):
        def reset(self, *, seed=None, options=None):
            self.counts = seed is not None
            return super().reset(seed=seed)

        def step(self, action):
            self.pay, self.counts = next(waiting) if self.counts else 0, False
            return super().step(action)

    return Scripted


def judged(run_dir, *returns, iterations=None, **changes):
    changes = {"eval__every_steps": STEPS, "eval__episodes": 1} | changes
    config = small(run_dir, iterations or len(returns), env=None, **changes)
    return pt.Trainer(config, Counter, eval_env=scripted(*returns))


class Jittery(torch.nn.Linear):
    def __init__(self, space, hidden):
        super().__init__(space.shape[0], hidden)

    def forward(self, x):
        return super().forward(x + 1e-3 * torch.randn_like(x))


@pytest.mark.parametrize(
    ("env", "code"),
    [("breakout", {}), (lambda: Drawing("numpy"), {}), ("cartpole", {"encoder": Jittery})],
    ids=["native", "global generator", "random encoder"],
)
def test_evaluating_changes_no_bit_of_training(tmp_path, device, env, code):
    for name, keys in {"plain": {}, "evaluated": EVERY_OTHER}.items():
        torch.manual_seed(0)
        config = small(tmp_path / name, env=None, base__device=str(device), **keys)
        with pt.Trainer(config, env, **code) as trainer:
            trainer.run()
    assert list(evaluations(tmp_path / "evaluated")) == [2, 4, 6]
    assert not differing(tensors(tmp_path / "plain"), tensors(tmp_path / "evaluated"))


def test_it_evaluates_on_passing_each_multiple_and_at_the_end(tmp_path):
    config = small(tmp_path, 80, env=None, eval__every_steps=int(22.3 * STEPS), eval__episodes=2)
    summary = pt.Trainer(config, lambda: Counter(pay=2.0)).run()
    assert evaluations(tmp_path) == {23: 6, 45: 6, 67: 6, 80: 6}
    assert all("eval_return" in row for row in reports(tmp_path))
    assert (summary.eval_length, summary.eval_age, summary.reached_target) == (3, 3, None)


@pytest.mark.parametrize(
    ("env", "keys"),
    [
        ("cartpole", {"vec__max_episode_steps": 60, "eval__episodes": 300}),
        ("cartpole", {"vec__max_episode_steps": 60, "eval__episodes": 64, "eval__greedy": True}),
        (Noise, {"eval__episodes": 70, "vec__num_workers": 1}),
        (Clocks, {"eval__episodes": 64}),
    ],
    ids=["native", "greedy", "workers", "simulator"],
)
def test_each_evaluation_is_what_a_fresh_one_of_that_policy_gives(monkeypatch, device, env, keys):
    config = small(None, 3, None, eval__every_steps=STEPS, base__device=str(device), **keys)
    with pt.Trainer(config, env, run_folder=False) as trainer:
        seen = [(report["eval_return"], trainer.agent()) for report in trainer]
    monkeypatch.setattr(scoring, "_SEED_SHIFT", scoring._SEED_SHIFT + 2**31)
    options = {"episodes": config.eval.episodes, "greedy": config.eval.greedy, "device": device}
    fresh = [pt.evaluate(agent, env, **options).episode_return for _, agent in seen]
    assert [score for score, _ in seen] == pytest.approx(fresh, rel=1e-12)
    assert len(set(fresh)) > 1


def test_the_best_checkpoint_is_kept_beside_the_newest(tmp_path, capfd):
    keys = {"base__checkpoint_seconds": 0, "base__keep_checkpoints": 1}
    with judged(tmp_path, 1, 5, 2, 5, 3, **keys) as trainer:
        policies = [trainer.agent().policy.state_dict() for _ in trainer]
        summary = trainer.summary()
    assert (summary.eval_return, summary.best_eval_return, summary.best_eval_step) == (3, 5, 64)
    assert not differing(pt.load_agent(tmp_path, best=True).policy.state_dict(), policies[1])
    assert not differing(pt.load_agent(tmp_path).policy.state_dict(), policies[4])
    assert main(["eval", str(tmp_path), "--best", "--env=small_runs:Counter", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["checkpoint"].endswith("/best.safetensors")


def test_a_run_without_evaluations_has_no_best(tmp_path):
    summary = train(tmp_path)
    with pytest.raises(pt.UsageError, match="no best checkpoint.*--eval.every_steps"):
        pt.load_agent(tmp_path, best=True)
    with pytest.raises(pt.UsageError, match="name its folder"):
        pt.load_agent(summary.checkpoint, best=True)


def test_the_target_ends_the_run_until_it_is_raised(tmp_path, caplog):
    with judged(tmp_path, 1, 2, 4, iterations=6, eval__target=4) as trainer:
        summary = trainer.run()
    assert (summary.steps, summary.reached_target, summary.stopped_by) == (3 * STEPS, True, None)
    assert open_run(tmp_path).checkpoint.step == 3 * STEPS

    with pt.Trainer.resume(tmp_path, Counter, eval_env=scripted()) as trainer:
        assert (trainer.run().steps, trainer.summary().reached_target) == (3 * STEPS, True)
    assert "has reached its eval.target" in caplog.text
    harder = {"overrides": {"eval.target": 9}, "eval_env": scripted(3, 8, 2)}
    with pt.Trainer.resume(tmp_path, Counter, **harder) as trainer:
        summary = trainer.run()
    assert (summary.steps, summary.reached_target, summary.best_eval_step) == (192, False, 160)


def test_the_command_tells_of_the_target_and_plots_the_evaluations(tmp_path, capfd):
    flags = ["--eval.every_steps=20000", "--eval.episodes=64", "--eval.target=100", "--device=cpu"]
    assert main(["train", "cartpole", *flags, f"--run-dir={tmp_path}"]) == 0
    printed = capfd.readouterr()
    assert "which reaches the target" in printed.out and f"eval {tmp_path} --best" in printed.out
    assert "eval_return" in printed.err.splitlines()[-1]
    assert main(["plot", str(tmp_path), "--metric=eval_return", "--json"]) == 0
    (curve,) = json.loads(capfd.readouterr().out)["curves"]
    assert max(curve["median"][:-1], default=0) < 100 <= curve["median"][-1]


def test_a_resumed_run_evaluates_as_one_that_was_never_stopped(tmp_path):
    keys = {"env": "cartpole", "vec__max_episode_steps": 50, "iterations": 9} | EVERY_OTHER
    train(tmp_path / "whole", **keys)
    with pt.Trainer(small(tmp_path / "parts", **keys)) as trainer:
        train_until(trainer, 5)
    pt.Trainer.resume(tmp_path / "parts").run()
    assert evaluations(tmp_path / "parts") == evaluations(tmp_path / "whole")
    whole, parts = (open_run(tmp_path / x, best=True).checkpoint for x in ("whole", "parts"))
    assert whole.step == parts.step and not differing(whole.tensors, parts.tensors)


def test_a_best_that_is_later_than_a_killed_runs_newest_stays_the_best(tmp_path):
    with judged(tmp_path / "run", 1, 7, iterations=3) as trainer:
        train_until(trainer, 1)
        first = trainer.save()
        train_until(trainer, 2)
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
    summary = pt.Trainer.resume(tmp_path / "killed", Counter, eval_env=scripted(2, 3)).run()
    assert (summary.best_eval_return, summary.best_eval_step) == (7, 2 * STEPS)

    elsewhere = {"overrides": {"base.run_dir": tmp_path / "branch"}, "eval_env": scripted(0, -1)}
    assert pt.Trainer.resume(first, Counter, **elsewhere).run().best_eval_return == 0
    assert open_run(tmp_path / "branch", best=True).checkpoint.step == 2 * STEPS


def test_evaluation_keeps_the_runs_first_parameters(tmp_path):
    config = small(tmp_path, 4, env=None, env__pay=2.0, **EVERY_OTHER)
    with pt.Trainer(config, Counter) as trainer:
        trainer.set("env.pay", 5.0)
        train_until(trainer, 2)
    summary = pt.Trainer.resume(tmp_path, Counter).run()
    assert (summary.episode_return, evaluations(tmp_path)) == (15, {2: 6, 4: 6})


def test_its_time_is_counted_apart_from_trainings(monkeypatch):
    clock, ahead = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1000 * len(ahead))
    config = small(None, 4, env=None, **EVERY_OTHER)
    slow = lambda: Counter(on_step=ahead.append)  # noqa: E731
    summary = pt.Trainer(config, Counter, eval_env=slow, run_folder=False).run()
    assert summary.seconds < 1000 and summary.eval_seconds // 1000 == len(ahead) > 0


def test_ctrl_c_gives_up_a_slow_evaluation_and_the_next_iteration_makes_up_for_it(tmp_path):
    def stall(steps):
        signal.raise_signal(signal.SIGINT)
        time.sleep(60)

    config = small(tmp_path, 4, env=None, **EVERY_OTHER)
    with pt.Trainer(config, Counter, eval_env=lambda: Counter(on_step=stall)) as trainer:
        summary = trainer.run(reraise=False)
    assert (summary.steps, summary.stopped_by, len(reports(tmp_path))) == (2 * STEPS, "SIGINT", 2)
    pt.Trainer.resume(tmp_path, Counter).run()
    assert evaluations(tmp_path) == {3: 3, 4: 3}


def test_a_fault_in_an_evaluation_loses_no_training(tmp_path):
    config = small(tmp_path, 4, env=None, **EVERY_OTHER)
    with pytest.raises(pt.RunError, match="the reward is nan"):
        pt.Trainer(config, Counter, eval_env=lambda: Counter(pay=np.nan)).run()
    assert (open_run(tmp_path).checkpoint.step, len(reports(tmp_path))) == (2 * STEPS, 2)


@pytest.mark.parametrize("env", ["cartpole", "python_envs:Counter"])
def test_each_evaluation_can_leave_a_video(tmp_path, env):
    train(tmp_path, 4, env, eval__video=True, **EVERY_OTHER)
    videos = sorted((tmp_path / "videos").iterdir())
    assert [video.name for video in videos] == ["step-128.mp4", "step-64.mp4"]
    assert all(b"ftyp" in video.read_bytes()[:12] for video in videos)


ONE = Counter()


@pytest.mark.parametrize(
    ("env", "keys", "options", "message"),
    [
        ("cartpole", {"eval__target": 1}, {}, "eval.target needs evaluations"),
        ("cartpole", {}, {"eval_env": "cartpole"}, "eval_env needs evaluations"),
        (Counter(), EVERY_OTHER, {}, "made already.*eval_env="),
        (lambda: ONE, EVERY_OTHER | {"vec__total_agents": 1, "eval__episodes": 1}, {}, "same obj"),
        ("cartpole", EVERY_OTHER, {"eval_env": "pendulum"}, "other spaces"),
        (Counter, EVERY_OTHER | {"eval__video": True}, {}, "gives no picture"),
        ("cartpole", EVERY_OTHER | {"eval__video": True}, {"run_folder": False}, "a run folder"),
    ],
)
def test_what_cannot_be_evaluated_is_refused_at_once(tmp_path, env, keys, options, message):
    with pytest.raises(pt.UsageError, match=message):
        pt.Trainer(small(tmp_path / "run", env=None, **keys), env, **options)
    assert not (tmp_path / "run").exists()


class Naming(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"eval_return": -1, "reached_target": 0.5}


def test_an_environments_own_metrics_give_way_only_when_it_evaluates():
    def summary(**keys):
        return pt.Trainer(small(None, 2, env=None, **keys), Naming, run_folder=False).run()

    plain, evaluated = summary(), summary(eval__target=99, **EVERY_OTHER)
    assert (plain.eval_return, plain.reached_target) == (-1, 0.5)
    assert (evaluated.eval_return, evaluated.reached_target) == (3, False)
    assert (evaluated.env_eval_return, evaluated.env_reached_target) == (-1, 0.5)
