"""Fills a GPU's rollout from a game that the host's threads step, with no Python in between.

The worlds are in two groups. While the threads step one, the GPU acts for the other. Its whole part
is queued beforehand, as a graph if the engine allows, and waits on the device for each step.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from puffer_train.backend import arrays, cpu, cuda, devices
from puffer_train.backend.arguments import pack, rows
from puffer_train.backend.buffers import HiddenState, Observed
from puffer_train.backend.graphs import preserving
from puffer_train.collect.device import DeviceCollector
from puffer_train.engines.base import RngKey
from puffer_train.games.environment import HostGameEnvironment

_GROUPS = 2
_CHUNK_AGENTS = 32  # which a thread steps, and a block copies, at a time
_TAKING_THREADS, _GIVING_THREADS = 512, 64
_NEVER_WAIT = 2**62


@dataclass
class _Group:
    chunks: range
    agents: slice
    rng: RngKey  # with a counter of its own, so that an agent's draws do not depend on the groups


class ExchangeCollector(DeviceCollector):
    environment: HostGameEnvironment

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments, capturable=True)
        game, device = self.environment, self.device
        self._exchanging = cuda.module("exchange.cu")
        per_chunk = max(1, _CHUNK_AGENTS // game.agents_per_world)
        chunks = -(-game.num_worlds // per_chunk)
        counters = arrays.staging_for(arrays.full((2, chunks, 8), "int64", device))
        self._acted, self._stepped = counters[:, :, 0]
        self._given = arrays.full((chunks,), "int64", device)
        sizes = (game.num_worlds, per_chunk, game.agents_per_world)
        self._exchange = pack(*counters, self._given, *sizes)  # struct Exchange
        self._actions = arrays.staging_for(arrays.clone(self.rollout.actions[:, 0]))
        self._batch = game.batch_acting_from(self._actions)
        self._cancelled, self._server = np.zeros(1, np.int64), ThreadPoolExecutor(1)

        layout, shape = game.spaces.layout, (game.num_agents,)
        self._last = Observed.allocate(layout, shape, device)
        self._final = Observed.allocate(layout, shape, device)
        self._groups: list[_Group] = []
        size = -(-chunks // _GROUPS)
        for first in range(0, chunks, size):
            own, each = range(first, min(first + size, chunks)), per_chunk * game.agents_per_world
            agents = slice(own.start * each, min(own.stop * each, game.num_agents))
            key = replace(self.rng, step=arrays.clone(self.rng.step))
            key.first_agent += agents.start
            self._groups.append(_Group(own, agents, key))

    def rehearse(self) -> None:
        with self._without_the_host():
            self._take_steps(horizon=1)

    def warm_up(self) -> None:
        with self._without_the_host():
            super().warm_up()

    def _play(self, restarted: bool) -> None:
        if self.graph.enabled and not self.graph.captured:
            with preserving([*self.hidden.arrays().values(), self.rng.step]):
                self.warm_up()
        served = self._server.submit(self._serve, cpu.thread_count())
        try:
            super()._play(restarted)
            served.result()
        except BaseException:
            self._cancelled[0] = 1
            served.exception()
            with self._without_the_host():
                self._cancelled[0] = 0
            raise

    def _serve(self, threads: int) -> None:
        game, horizon = self.environment, self.rollout.horizon
        cpu.kernel_on(threads, "serve_exchange")(
            game.step_function, self._batch, self._exchange, horizon, self._cancelled
        )

    @contextlib.contextmanager
    def _without_the_host(self) -> Iterator[None]:
        """The GPU's part runs through, on whatever the game last showed."""
        self._stepped[:] = _NEVER_WAIT
        try:
            yield
        finally:
            devices.synchronize(self.device)
            self._stepped[:] = self._acted

    def _take_steps(self, horizon: int | None = None) -> None:
        rollout, hidden = self.rollout, self.hidden
        arrays.copy(rollout.initial_state, hidden.state)
        arrays.copy(rollout.resets[:, 0], hidden.resets)
        for group in self._groups:
            arrays.copy(group.rng.step, self.rng.step)
        with self.engine.fixed_weights():
            for step in [*range(horizon or rollout.horizon), rollout.horizon]:
                for work in self._work[step]:
                    work()
            arrays.copy(hidden.resets, rollout.ended[:, -1])
            self.engine.value(self._last, hidden, self._following[:, -1])
        arrays.copy(self.rng.step, self._groups[0].rng.step)
        self._complete()

    @cached_property
    def _work(self) -> list[list[Callable[[], None]]]:
        steps = range(self.rollout.horizon + 1)
        return [[x for group in self._groups for x in self._turn(group, step)] for step in steps]

    def _turn(self, group: _Group, step: int) -> Iterator[Callable[[], None]]:
        """Take what the last step led to, and act on it."""
        rollout, game, own = self.rollout, self.environment, group.agents
        acts, state = step < rollout.horizon, self.hidden.state[own]
        seen, final = rollout.observed[:, step] if acts else self._last, self._final
        taken = rows(seen.features, seen.pixels, final.features, final.pixels, seen.masks)
        taken += rows(rollout.valid[:, step]) if acts else pack(None, None)
        outcome = (rollout.rewards, rollout.valid, rollout.ended, self._truncated)
        taken += rows(*(x[:, step - 1] for x in outcome)) if step else pack(*[None] * 8)
        taken += pack(*(x.shape[1] for x in vars(final).values()), game.sends_bytes)
        yield lambda: self._launch("take_step", group, _TAKING_THREADS, self._batch, taken)
        if step and game.truncates:
            same = HiddenState(state, self._same_episode.resets[own])
            last = (x[own, step - 1] for x in (rollout.next_values, self._truncated))
            yield partial(self.engine.final_value, final[own], same, *last)
        if acts:
            resets = rollout.ended[own, step - 1] if step else self.hidden.resets[own]
            hidden, decision = HiddenState(state, resets), rollout.decision(step)
            yield self.engine.prepared_act(seen[own], hidden, group.rng, decision[own])
            given = ctypes.c_void_p(self._actions.ctypes.data), rows(decision.actions)
            width = self._actions.shape[1]
            yield lambda: self._launch("give_actions", group, _GIVING_THREADS, *given, width)

    def _launch(self, kernel: str, group: _Group, threads: int, *arguments: object) -> None:
        where = self._exchange, group.chunks.start
        self._exchanging.launch(kernel, self.device, len(group.chunks), threads, *where, *arguments)
