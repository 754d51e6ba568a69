"""An environment whose score is known beforehand, and quick sweeps of it."""

import json
import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np

from puffer_train.cli.main import main


class Dial(gym.Env):
    """Pays `pay` a step whatever is played, for two steps. It misbehaves above the limits."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=1.0, nan_above=9, raise_above=9, signals=None):
        self.pay, self.nan_above, self.raise_above = pay, nan_above, raise_above
        self.signals = signals

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.pay > self.raise_above:
            raise ZeroDivisionError("the dial came off")
        if self.signals and self.pay != 1:
            self._take_signal()
        self.age += 1
        reward = np.nan if self.pay > self.nan_above else self.pay
        info = {"cost": 10 - self.pay, "lap_seconds": 10 - self.pay}
        return np.zeros(1, np.float32), reward, self.age == 2, False, info

    def _take_signal(self):
        """A file named for a signal is used up by the first process to find it."""
        for file in Path(self.signals).glob("SIG*"):
            try:
                file.unlink()
            except FileNotFoundError:
                continue
            os.kill(os.getpid(), signal.Signals[file.name])


SMALL = {
    "base.device": "cpu",
    "vec.total_agents": 2,
    "vec.num_threads": 1,
    "vec.num_workers": 0,
    "policy.hidden_size": 16,
    "policy.num_layers": 1,
    "train.horizon": 4,
    "train.minibatch_size": 8,
    "train.replay_ratio": 1,
    "train.total_timesteps": 16,
}
DIAL = {"env.pay": 1, "sweep.env.pay.min": 0, "sweep.env.pay.max": 4}


def arguments(folder, *flags, env=f"{__file__}:Dial", keys=DIAL):
    flat = [f"--{key}={value}" for key, value in (SMALL | keys).items()]
    place = [f"--run-dir={folder}"] if folder else []
    few = ["--trials=4", "--leaders=2", "--seeds=2", "--episodes=2"]
    return ["sweep", env, *flat, *place, *few, *flags]


def sweep(capfd, folder, *flags, status=0, **options):
    """The command's JSON."""
    returned = main([*arguments(folder, *flags, **options), "--json"])
    printed = capfd.readouterr()
    assert returned == status, printed.err
    return json.loads(printed.out)
