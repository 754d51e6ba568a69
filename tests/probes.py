"""Environments that each ask one thing of a learner."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from python_envs import NUMBER, number


class Probe(gym.Env):
    """Has episodes of `length` steps. A subclass says what is shown and what is paid."""

    observation_space, action_space, length, truncates = NUMBER, spaces.Discrete(2), 1, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.secret = 0, int(self.np_random.integers(2))
        return self.observe(), {}

    def step(self, action):
        self.age += 1
        reward, over = self.pay(action), self.age == self.length
        return self.observe(), reward, over and not self.truncates, over and self.truncates, {}

    def observe(self):
        return number(1)


class EighthActionPays(Probe):
    length = 8

    def observe(self):
        return number(self.age)

    def pay(self, action):
        return float(self.age == 8 and action == 1)


class Annuity(Probe):
    def __init__(self, truncates, length=5):
        self.truncates, self.length = truncates, length

    def pay(self, action):
        return 1.0


class Gamble(Probe):
    def pay(self, action):
        return 100.0 * self.secret if action else 2.0


class Cue(Probe):
    length = 10

    def observe(self):
        return number(2 * self.secret - 1 if self.age == 0 else 0)

    def pay(self, action):
        return float(self.age == 10 and action == self.secret)


class Strict(Probe):
    """Refuses an action outside its space, and pays the action itself."""

    def __init__(self, space):
        self.action_space = space

    def pay(self, action):
        assert self.action_space.contains(action), action
        return float(np.sum(action))


class Spot(Probe):
    """Name the half of the picture that a dot is in."""

    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def observe(self):
        picture = np.zeros((16, 16, 3), np.uint8)
        row, column = self.np_random.integers(14), 8 * self.secret + self.np_random.integers(6)
        picture[row : row + 3, column : column + 3, self.np_random.integers(3)] = 255
        return picture

    def pay(self, action):
        return float(action == self.secret)


class Errand(Probe):
    """Nested spaces: press the button that the room stands for, and aim at the target."""

    observation_space = spaces.Dict(room=spaces.Discrete(5000), rest=spaces.Tuple([NUMBER]))
    action_space = spaces.Dict(aim=spaces.Box(2, 4, (1,)), press=spaces.Discrete(2, start=7))

    def observe(self):
        if self.age == 0:
            self.target = self.np_random.uniform(2.2, 3.8)
        return {"room": 4000 + self.secret, "rest": (number(self.target),)}

    def pay(self, action):
        return (action["press"] == 7 + self.secret) - abs(action["aim"][0] - self.target)


class OddCartPole(gym.Wrapper):
    """CartPole in other units, or with one wild observation."""

    def __init__(self, reward=1.0, offset=0.0, wild_at=None):
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,))
        self.reward, self.offset, self.wild_at, self.steps = reward, offset, wild_at, 0

    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=seed)
        return observation + self.offset, info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        if self.steps == self.wild_at:
            observation = np.full(4, 1e6, np.float32)
        return observation + self.offset, reward * self.reward, *rest
