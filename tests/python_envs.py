"""Small environments whose every number can be worked out by hand. Workers import this too."""

import os
import signal
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

NUMBER = spaces.Box(-np.inf, np.inf, (1,))


def number(value):
    return np.array([value], np.float32)


class Counter(gym.Env):
    """Shows how many steps its episode has had, pays 1 a step, and ends after `length`."""

    observation_space, action_space = NUMBER, spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 12}

    def __init__(self, length=3, truncates=False):
        self.length, self.truncates = length, truncates
        self.shown = number(0)  # reused, as environments written for speed do
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = self.shown[0] = 0
        return self.shown, {}

    def step(self, action):
        self.age += 1
        self.steps += 1
        self.shown[0] = self.age
        over = self.age == self.length
        info = {"score": 10 * self.age, "label": "no number"}
        return self.shown, 1.0, over and not self.truncates, over and self.truncates, info

    def render(self):
        return np.full((8, 8, 3), self.age, np.uint8) if self.render_mode else None

    def add(self, amount, times=1):
        return self.length + amount * times

    def pid(self):
        return os.getpid()


class Noise(gym.Env):
    """Random observations, in episodes of 1 to 3 steps that end in either way."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 4)
        return self.np_random.normal(size=3), {}

    def step(self, action):
        self.left -= 1
        over, cut = self.left == 0, self.np_random.random() < 0.5
        return self.np_random.normal(size=3), float(action), over and not cut, over and cut, {}


class TwoOfEight(gym.Env):
    """Two actions are legal, at random, and any other raises. `form` is how it says which."""

    action_space = spaces.Discrete(8)

    def __init__(self, form="info"):
        self.form, self.observation_space = form, NUMBER
        if form == "observation":
            self.observation_space = spaces.Dict(seen=NUMBER, action_mask=spaces.MultiBinary(8))
        if form == "method":
            self.action_masks = lambda: self.legal

    def deal(self):
        self.legal = np.zeros(8, np.int8)
        self.legal[self.np_random.choice(8, 2, replace=False)] = 1
        seen = number(self.np_random.normal())
        if self.form == "observation":
            return {"seen": seen, "action_mask": self.legal}, {}
        return seen, {"action_mask": self.legal} if self.form == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.deal()

    def step(self, action):
        assert self.legal[action], "an illegal action"
        observation, info = self.deal()
        over = self.np_random.random() < 0.3
        if over:
            self.legal[:] = 0  # as a finished board has no moves
        return observation, float(action == 0), over, False, info


class Faulty(Counter):
    """Misbehaves at its step `at`, in the way that `fault` names."""

    def __init__(self, fault, at=5, seconds=60.0):
        super().__init__(length=1000)
        self.fault, self.at, self.seconds = fault, at, seconds

    def reset(self, **options):
        if self.fault == "slow reset" and self.steps == self.at:
            print("a slow reset begins")
            time.sleep(self.seconds)
        return super().reset(**options)[0], {"action_mask": np.ones(2, bool)}

    def step(self, action):
        observation, reward, *_ = super().step(action)
        fault = self.fault if self.steps == self.at else None
        if fault == "raise":
            raise ZeroDivisionError("the solver diverged")
        if fault == "exit":
            sys.exit()
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "print":
            print("hello from the simulator")
        observation = {"nan": number(np.nan), "shape": np.zeros(2)}.get(fault, observation)
        reward = {"infinite": np.inf, "list": [1, 2]}.get(fault, reward)
        info = {"action_mask": np.full(2, fault != "mask")}
        return observation, reward, fault == "slow reset", False, info


class OnlyOnce(Counter):
    made = False

    def __init__(self):
        if OnlyOnce.made:
            raise RuntimeError("the simulator is running already")
        OnlyOnce.made = True
        super().__init__()


class Flawed(gym.Env):
    """Sound but for the named flaw."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)
    shared = None

    def __init__(self, flaw):
        self.flaw = flaw

    def observe(self):
        second = {"out of bounds": 7, "not finite": np.nan}.get(self.flaw, 0)
        random = {"global": np.random, "shared": Flawed.shared}.get(self.flaw, self.np_random)
        return np.array([random.random(), second], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed={"unseeded": None, "fixed seed": 0}.get(self.flaw, seed))
        if self.flaw == "shared" and seed is not None:
            Flawed.shared = np.random.default_rng(seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        if self.flaw == "raises":
            raise KeyError(action)
        self.age += 1
        reward = {"no reward": 0, "huge rewards": 1e6}.get(self.flaw, 1)
        return self.observe(), reward, self.age == 9 and self.flaw != "endless", False, {}
