"""A batched simulator in torch, with an observation that only the critic sees.

    puffer train examples/simulator.py:Drift

Each world is a point that twelve thrusters must hold at the origin. It earns its wage, less its
distance. Only the critic is told the wage, and so can tell good moves from a world's luck.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

import puffer_train as pt

AXES, EPISODE_STEPS = 12, 100
REACH = 20.0  # beyond which a world is lost. The usual wage is as much, so that staying pays


class Drift:
    capturable = True  # all of its state is in tensors, and its step never waits for the device
    single_action_space = gym.spaces.Box(-1, 1, (AXES,))
    single_observation_space = gym.spaces.Dict(
        policy=gym.spaces.Box(-np.inf, np.inf, (4 * AXES,)),
        critic=gym.spaces.Box(-np.inf, np.inf, (1,)),
    )

    def __init__(self, num_envs: int, device: str, wages: float = 0.0) -> None:
        self.num_envs, self.device, self.wages = num_envs, device, wages

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.position = torch.randn(self.num_envs, AXES, device=self.device)
        self.velocity = self.thrust = torch.zeros_like(self.position)
        self.wage = REACH + self.wages * torch.randn(self.num_envs, 1, device=self.device)
        self.age = torch.zeros(self.num_envs, device=self.device)
        return self.observe(), {}

    def step(self, thrust: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        self.thrust, self.velocity = thrust, self.velocity.lerp(thrust, 0.3)
        self.position = self.position.add(self.velocity, alpha=0.2)
        distance = self.position.norm(dim=1)
        reward = self.wage[:, 0] - distance
        self.age += 1
        lost, late = distance > REACH, self.age >= EPISODE_STEPS
        final, ended = self.observe(), lost | late
        self.position = torch.where(ended[:, None], torch.randn_like(self.position), self.position)
        self.age.masked_fill_(ended, 0)
        return self.observe(), reward, lost, late, {"final_obs": final}

    def observe(self) -> dict[str, Tensor]:
        senses = [self.position, self.velocity, self.thrust, self.position.sign()]
        return {"policy": torch.cat(senses, 1), "critic": self.wage}


if __name__ == "__main__":
    keys = {"train.total_timesteps": 500_000, "train.horizon": 16, "vec.total_agents": 128}
    with pt.Trainer(pt.load_config(None, keys), Drift, reporters=[], run_folder=False) as trainer:
        untrained = trainer.agent()
        trainer.run()
        for name, agent in (("untrained", untrained), ("trained", trainer.agent())):
            score = pt.evaluate(agent, Drift, episodes=64, greedy=True)
            print(f"{name}: {score.episode_return:.0f}")
