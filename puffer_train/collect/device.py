"""Collects from a native game, whose whole rollout the engine plays."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from puffer_train.backend.buffers import Rollout
from puffer_train.engines.base import Engine, HiddenState, RngKey

if TYPE_CHECKING:
    from puffer_train.games.environment import NativeEnvironment


class NativeCollector:
    def __init__(
        self,
        environment: "NativeEnvironment",
        engine: Engine,
        rng: RngKey,
        state: Tensor,
        horizon: int,
    ) -> None:
        self.environment, self.engine, self.rng = environment, engine, rng
        agents, state_size = state.shape
        self.hidden = HiddenState(state, torch.ones(agents, dtype=torch.bool, device=state.device))
        layout = environment.spaces.layout
        self.rollout = Rollout.allocate(layout, agents, horizon, state_size, state.device)

    def collect(self) -> Rollout:
        self.engine.collect(self.environment, self.hidden, self.rng, self.rollout)
        return self.rollout

    def state_tensors(self) -> dict[str, Tensor]:
        game = {f"game.{name}": x for name, x in self.environment.state_tensors().items()}
        return {"state": self.hidden.state, "resets": self.hidden.resets} | game
