"""Runs that take milliseconds, and what the tests of runs ask of them."""

import json
import os
import signal
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import puffer_train as pt
from puffer_train.backend.arrays import on_host
from puffer_train.cli.main import main
from puffer_train.runs.saved import open_run

STEPS = 8 * 4  # of one iteration


def small(run_dir=None, iterations=6, env="breakout", **changes):
    """Changes are written train__gamma=0.9."""
    values = {
        "base.env_name": env,
        "base.run_dir": run_dir and str(run_dir),
        "base.device": "cpu",
        "vec.total_agents": 8,
        "vec.num_threads": 1,
        "vec.num_workers": 0,
        "vec.max_episode_steps": 10,
        "policy.hidden_size": 32,
        "policy.num_layers": 1,
        "train.horizon": 4,
        "train.minibatch_size": 16,
        "train.replay_ratio": 1,
        "train.total_timesteps": iterations * STEPS,
    }
    return pt.Config().replace(values | {k.replace("__", "."): v for k, v in changes.items()})


def train(*args, **changes):
    with pt.Trainer(small(*args, **changes)) as trainer:
        return trainer.run()


def train_until(trainer, iteration):
    for metrics in trainer:
        if metrics["step"] >= iteration * STEPS:
            break


def command(folder):
    """The body of a child process: it trains folder/run.ini, in a process group of its own."""
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even if the tests run under nohup
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.exit(main(["train", "--config", str(folder / "run.ini"), "--json"]))


def reports(run_dir):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def tensors(run):
    return open_run(run).checkpoint.tensors


def differing(first, second):
    assert first.keys() == second.keys()
    return [
        name for name in first if not np.array_equal(on_host(first[name]), on_host(second[name]))
    ]


class Counter(gym.Env):
    """Pays `pay` a step for `length` steps. `on_step` is told how many steps this copy has had."""

    observation_space = gym.spaces.Box(0, 100, (2,), np.float32)
    action_space = gym.spaces.Discrete(3, start=-1)

    def __init__(self, length=3, pay=1.0, on_step=None):
        self.length, self.pay, self.on_step, self.steps = length, pay, on_step, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.age += 1
        self.steps += 1
        if self.on_step:
            self.on_step(self.steps)
        return self._observe(), self.pay, self.age >= self.length, False, {"age": self.age}

    def set_pay(self, pay):
        self.pay = pay
        return self.steps

    def _observe(self):
        return np.array([self.age % 100, self.np_random.random()], np.float32)
