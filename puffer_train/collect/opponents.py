"""Past policies in their seats: their moves, and how each game against them ends.

The last worlds are theirs, in pairs: an opponent has the second side in one world of a pair, and
the first side in the other. The learner acts for every row, and its actions in those seats are
replaced. `HostOpponents` is the definition of what the kernels on either device do.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from puffer_train.backend import arrays
from puffer_train.backend.arguments import pack, rows, view
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Buffers, Decision, HiddenState, Observed, Rollout
from puffer_train.core import schema
from puffer_train.core.environment import Environment
from puffer_train.core.errors import UsageError
from puffer_train.engines.base import Engine, RngKey
from puffer_train.engines.fused_cpu import FusedCpuEngine

_OTHER_DRAWS = 0x0BB0 << 48  # than the learner's


class Seats(Buffers, table=schema.OPPONENT_SEATS):
    pass


class Results(NamedTuple):
    games: np.ndarray  # for each slot: the learner's half points, and the games
    playing: np.ndarray  # the slots that have a world


class Opponents(ABC):
    """There is an engine for each slot of the pool. A world changes to the slot that is `wanted`
    there when its game ends."""

    capturable = False  # whether `answer` and `take_outcome` only launch kernels
    packed = b""  # struct OpponentsOf, if the kernels can play them

    def __init__(
        self, environment: Environment, engines: Sequence[Engine], latest_share: float, rng: RngKey
    ) -> None:
        agents, self._per_world = environment.num_agents, environment.agents_per_world
        worlds = agents // self._per_world
        self.first_world = worlds - 2 * _pairs(environment, worlds, latest_share)
        environment.all_rows_valid = False
        self.engines, self._rng = engines, rng
        self._seed = (rng.seed ^ _OTHER_DRAWS) % 2**63
        weights = engines[0].weights
        sizes = {"agents": agents, "worlds": worlds, "state": 0}
        self.seats = Seats.of_sizes(sizes, weights.device)
        self.seats.opponent_state = weights.initial_state(agents)
        self.wanted = np.zeros(worlds, np.int64)
        self._results = np.zeros((worlds, len(engines), 2), np.int64)
        self._theirs = np.zeros((worlds, self._per_world), bool)
        for parity, team in enumerate(reversed(environment.teams)):
            self._theirs[self.first_world + parity :: 2, team.seats] = True

    @abstractmethod
    def begin(self, restarted: bool) -> None:
        """Before a rollout. If `restarted`, the games that were under way are void."""

    @abstractmethod
    def answer(
        self, step: int, observed: Observed, acting: Array, actions: Array, first: int = 0
    ) -> None:
        """Replace the actions in their seats, once the learner has acted at this step.

        The rows are those of whole worlds, from agent `first` on.
        """

    @abstractmethod
    def take_outcome(
        self, rewards: Array, terminated: Array, truncated: Array, first: int = 0
    ) -> None:
        """Of a step. A game is over once all of its agents are between episodes."""

    @abstractmethod
    def strike(self, rollout: Rollout, totals: Array) -> None:
        """Take their rows out of what is learned from, and their episodes out of the reports."""

    @abstractmethod
    def take_results(self) -> Results:
        """Of the last rollout."""

    def _pack(self, *tables: Array) -> bytes:
        sizes = len(self.engines), self._per_world, self.first_world, self._seed
        return pack(*sizes, *tables) + view(self.seats)


class HostOpponents(Opponents):
    """They act on the CPU, wherever the learner and the game are."""

    def __init__(
        self, environment: Environment, engines: Sequence[Engine], latest_share: float, rng: RngKey
    ) -> None:
        super().__init__(environment, engines, latest_share, rng)
        self._first_step = 0
        self._staged: dict[str, tuple[Array, np.ndarray]] = {}
        if fused := [x for x in engines if isinstance(x, FusedCpuEngine)]:
            self._handles = np.array([x.handle for x in fused], np.uint64)
            self._kernel = fused[0].kernel
            self.packed = self._pack(self._handles, self._theirs, self.wanted, self._results)

    def begin(self, restarted: bool) -> None:
        seats, self._first_step = self.seats, arrays.on_host(self._rng.step).item()
        self._results[:] = 0
        if restarted:
            seats.opponent[:], seats.between_episodes[:], seats.returns[:] = -1, True, 0
        np.copyto(seats.opponent, self.wanted, where=seats.opponent < 0)

    def answer(
        self, step: int, observed: Observed, acting: Array, actions: Array, first: int = 0
    ) -> None:
        seen = Observed(*(self._on_host(name, x) for name, x in vars(observed).items()))
        acting, own = self._on_host("acting", acting), self._on_host("actions", actions)
        step += self._first_step
        if self.packed:
            given = rows(seen.features, seen.masks, acting, own)
            where = (first, len(own), step, self._rng.first_agent)
            self._kernel("answer")(self.packed, given, *where)
        else:
            self._answer(step, seen, acting, own, slice(first, first + len(own)))
        if own is not actions:
            arrays.copy(self._staged["actions"][0], own)
            arrays.copy(actions, self._staged["actions"][0])

    def take_outcome(
        self, rewards: Array, terminated: Array, truncated: Array, first: int = 0
    ) -> None:
        rewards = self._on_host("rewards", rewards).astype(np.float32, copy=False)
        ended = self._on_host("terminated", terminated) | self._on_host("truncated", truncated)
        if self.packed:
            self._kernel("take_outcome")(
                self.packed, rows(rewards, ended, ended), first, len(ended)
            )
            return
        seats, own, size = self.seats, slice(first, first + len(ended)), self._per_world
        between, returns = (x.reshape(-1, size) for x in (seats.between_episodes, seats.returns))
        under_way = ~between.all(1)
        own = slice(max(first, self.first_world * size), own.stop)
        seats.returns[own] += rewards[own.start - first :]
        seats.between_episodes[own] |= ended[own.start - first :]
        over = np.flatnonzero(under_way & between.all(1))
        theirs = self._theirs[over]
        means = [(returns[over] * side).sum(1) / side.sum(1) for side in (~theirs, theirs)]
        self._results[over, seats.opponent[over], 0] += 1 + np.sign(means[0] - means[1]).astype(int)
        self._results[over, seats.opponent[over], 1] += 1
        returns[over], seats.opponent[over] = 0, self.wanted[over]

    def strike(self, rollout: Rollout, totals: Array) -> None:
        blank = [(rollout.valid, False), (rollout.ended, True), (totals, 0)]
        blank += [(x, 0) for x in (rollout.rewards, rollout.values, rollout.next_values)]
        for array, value in blank:
            (own := arrays.on_host(array))[self._theirs.ravel()] = value
            if own is not array:
                arrays.copy(array, own)

    def take_results(self) -> Results:
        return Results(self._results.sum(0), np.unique(self.seats.opponent[self.first_world :]))

    def _answer(
        self, step: int, seen: Observed, acting: np.ndarray, actions: np.ndarray, own: slice
    ) -> None:
        size, seats = self._per_world, self.seats
        slots = np.where(self._theirs, seats.opponent[:, None], -1).ravel()[own]
        slots[~acting] = -1
        state, between = seats.opponent_state[own], seats.between_episodes[own]
        for slot in np.unique(slots[slots >= 0]):
            # For all in the span of its worlds, so that an agent's draw is keyed by its own number.
            who = np.flatnonzero(slots == slot)
            span = slice(who[0] // size * size, (who[-1] // size + 1) * size)
            hidden, first = HiddenState(state[span].copy(), between[span]), own.start + span.start
            key = replace(self._rng, seed=self._seed, step=np.array([step]))
            key.first_agent += int(first)
            values = np.zeros((2, len(hidden.resets)), np.float32)
            decision = Decision(actions[span].copy(), *values)
            self.engines[slot].act(seen[span], hidden, key, decision)
            state[who] = hidden.state[who - span.start]
            actions[who] = decision.actions[who - span.start]
        start = max(self.first_world * size - own.start, 0)
        between[start:] &= ~acting[start:]

    def _on_host(self, name: str, array: Array) -> np.ndarray:
        """A GPU's rows may lie apart, and must be brought together before they can be fetched."""
        if isinstance(array, np.ndarray):
            return array
        if name not in self._staged:
            dense = arrays.clone(array)
            self._staged[name] = dense, arrays.staging_for(dense)
        dense, host = self._staged[name]
        arrays.copy(dense, array)
        arrays.copy(host, dense)
        return host


def _pairs(environment: Environment, worlds: int, latest_share: float) -> int:
    if len(environment.teams) != 2:
        raise UsageError(
            f"{environment.name} does not have two sides, which selfplay.pool_size needs: two "
            "agents, two teams of a native game, or two kinds of name, as red_0 and blue_0."
        )
    if worlds < 2:
        raise UsageError(
            "selfplay.pool_size needs two worlds or more, for the learner to take either side. "
            "Raise vec.total_agents, and give a Python environment as a callable."
        )
    return min(max(round(worlds * (1 - latest_share) / 2), latest_share < 1), worlds // 2)
