"""A batched simulator in the manner of Isaac Lab's."""

import gymnasium as gym
import torch
from python_envs import NUMBER


class Clocks(gym.Env):
    """Each member shows its age. The even ones terminate at 2, the odd ones are truncated at 3."""

    def __init__(self, num_envs, device, final=False, nan_at=None):
        self.num_envs, self.device, self.final, self.nan_at = num_envs, device, final, nan_at
        self.single_observation_space = gym.spaces.Dict(policy=NUMBER, critic=NUMBER)
        self.single_action_space = gym.spaces.Box(2, 5, (1,))
        self.odd = torch.arange(num_envs, device=device) % 2 == 1
        self.steps = 0

    def observe(self):
        return {"policy": self.age[:, None].clone(), "critic": -self.age[:, None]}

    def reset(self, *, seed=None, options=None):
        self.age = torch.zeros(self.num_envs, device=self.device)
        return self.observe(), {}

    def step(self, action):
        assert action.device == self.age.device and action.shape == (self.num_envs, 1)
        self.steps += 1
        self.age += 1
        terminated, truncated = ~self.odd & (self.age == 2), self.odd & (self.age == 3)
        info = {"log": {"height": torch.full((), 1.5, device=self.device)}, "score": 10 * self.age}
        if self.final:
            info["final_observation"] = self.observe()
        self.age.masked_fill_(terminated | truncated, 0)
        observation = self.observe()
        if self.steps == self.nan_at:
            observation["policy"][1] = torch.nan
        return observation, action[:, 0], terminated, truncated, info
