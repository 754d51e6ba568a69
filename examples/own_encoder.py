"""Replace the policy's first layer: here by sines of random projections of the observation."""

import tempfile

import gymnasium as gym
import torch
from torch import Tensor, nn

import puffer_train as pt


class FourierEncoder(nn.Module):
    def __init__(self, observation_space: gym.spaces.Box, hidden_size: int) -> None:
        super().__init__()
        self.project = nn.Linear(observation_space.shape[0], hidden_size // 2)

    def forward(self, observations: Tensor) -> Tensor:
        angles = self.project(observations)
        return torch.cat([angles.sin(), angles.cos()], -1)


with tempfile.TemporaryDirectory() as folder:
    config = pt.load_config(None, {"train.total_timesteps": 100_000, "base.run_dir": folder})
    pt.Trainer(config, "cartpole", encoder=FourierEncoder).run()
    agent = pt.load_agent(folder, encoder=FourierEncoder)  # a checkpoint holds no code
print(f"return: {pt.evaluate(agent, episodes=64).episode_return:.0f}")
