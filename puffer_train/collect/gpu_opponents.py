"""A native game's opponents as kernels on a GPU, where a rollout against them is one graph."""

from collections.abc import Sequence

import numpy as np

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arguments import rows, view
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Observed, Rollout
from puffer_train.backend.clock import Event
from puffer_train.collect.opponents import Opponents, Results
from puffer_train.core.environment import Environment
from puffer_train.engines.base import RngKey
from puffer_train.engines.fused_rollout import (
    FusedGpuEngine,
    board_bytes,
    policy_constants,
    policy_view,
)


class GpuOpponents(Opponents):
    """The host waits for a rollout's results alone, and keeps the pool during the update."""

    capturable = True

    def __init__(
        self,
        environment: Environment,
        engines: Sequence[FusedGpuEngine],
        latest_share: float,
        rng: RngKey,
    ) -> None:
        super().__init__(environment, engines, latest_share, rng)
        weights, actor = engines[0].weights, engines[0].actor_plan()
        assert actor
        self._device = device = weights.device
        self._actor, self._shared_bytes = actor, actor.shared_bytes + board_bytes(weights.layout)
        self._moves = cuda.module(
            "fused_answer.cu",
            **policy_constants(weights),
            **actor.constants,
            PT_AGENTS=actor.agents,
            PT_SHARED_BYTES=self._shared_bytes,
        )
        self._books = cuda.module("opponents.cu")
        views = b"".join(policy_view(x.weights, x.tiles) for x in engines)
        own = np.frombuffer(views, np.int64), self._theirs, self.wanted, self._results
        self._tables = [arrays.placed(table, device) for table in own]
        self.packed = self._pack(*self._tables)
        self.wanted = arrays.staging_for(self._tables[2])
        self._tallies = arrays.full((len(engines), 3), "int64", device)
        self._host_tallies = arrays.staging_for(self._tallies)
        self._tallied: Event | None = None

    def begin(self, restarted: bool) -> None:
        arrays.copy(self._tables[2], self.wanted, wait=False)
        worlds = len(self.wanted)
        threads = max(worlds, len(self.engines))
        self._launch(threads, "seat_opponents", worlds, restarted, self._tallies)

    def answer(
        self, step: int, observed: Observed, acting: Array, actions: Array, first: int = 0
    ) -> None:
        blocks = -(-self._seated // self._actor.agents)
        moves = rows(observed.features, observed.masks, acting, actions)
        self._moves.launch(
            *("fused_answer", self._device, blocks, self._actor.team),
            *(self.packed, moves, len(actions), self._rng.step, self._rng.first_agent),
            shared_bytes=self._shared_bytes,
        )

    def take_outcome(
        self, rewards: Array, terminated: Array, truncated: Array, first: int = 0
    ) -> None:
        worlds, outcomes = len(self.wanted), rows(rewards, terminated, truncated)
        self._launch(worlds - self.first_world, "take_outcome", outcomes, worlds)

    def strike(self, rollout: Rollout, totals: Array) -> None:
        own = (view(rollout), rollout.agents, rollout.horizon, totals, totals.shape[1])
        self._launch(self._seated * cuda.WARP, "strike_opponents", *own, self._tallies)
        arrays.copy(self._host_tallies, self._tallies, wait=False)
        self._tallied = Event(self._device) if self._device.type == "cuda" else None

    def take_results(self) -> Results:
        if self._tallied:
            self._tallied.wait()
        return Results(self._host_tallies[:, :2].copy(), np.flatnonzero(self._host_tallies[:, 2]))

    @property
    def _seated(self) -> int:
        """The agents of the pool's worlds."""
        return self._theirs[self.first_world :].size

    def _launch(self, threads: int, kernel: str, *arguments: object) -> None:
        self._books.launch_over(threads, kernel, self._device, self.packed, *arguments)
