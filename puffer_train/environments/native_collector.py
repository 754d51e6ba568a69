"""Collects from a native game, whose whole rollout the engine plays."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from puffer_train.engines.base import Draws, Engine, Memory
from puffer_train.rollout import Rollout

if TYPE_CHECKING:
    from puffer_train.environments.native import NativeEnvironment


class NativeCollector:
    def __init__(
        self,
        environment: "NativeEnvironment",
        engine: Engine,
        draws: Draws,
        state: Tensor,
        horizon: int,
    ) -> None:
        self.environment, self.engine, self.draws = environment, engine, draws
        agents, state_size = state.shape
        self.memory = Memory(state, torch.ones(agents, dtype=torch.bool, device=state.device))
        layout = environment.spaces.layout
        self.rollout = Rollout.allocate(layout, agents, horizon, state_size, state.device)

    def collect(self) -> Rollout:
        self.engine.collect(self.environment, self.memory, self.draws, self.rollout)
        return self.rollout

    def state_tensors(self) -> dict[str, Tensor]:
        game = {f"game.{name}": x for name, x in self.environment.state_tensors().items()}
        return {"state": self.memory.state, "resets": self.memory.resets} | game
