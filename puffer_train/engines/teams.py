"""Acts for agents of several teams, each by its own engine."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arguments import pack, rows
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Decision, HiddenState, Observed
from puffer_train.core.device import CPU
from puffer_train.engines.base import Engine, RngKey
from puffer_train.policy.teams import TeamWeights, team_seed

_PARTS_BYTES = 4 * 5 * 8  # of csrc/cuda/teams.cu


class TeamsEngine(Engine):
    """It only acts: each team's learner has that team's engine."""

    weights: TeamWeights

    def __init__(self, weights: TeamWeights, each: Sequence[Engine]) -> None:
        super().__init__(weights, None)
        self.each, self.uses_torch = each, any(engine.uses_torch for engine in each)
        self.capturable = all(engine.capturable for engine in each)
        self.name = " and ".join(dict.fromkeys(engine.name for engine in each))
        self.precision = " and ".join(dict.fromkeys(engine.precision for engine in each))

    @contextmanager
    def fixed_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for engine in self.each:
                stack.enter_context(engine.fixed_weights())
            yield

    def refresh(self) -> None:
        for engine in self.each:
            engine.refresh()

    def gradient(self, *_: object) -> Array:
        raise NotImplementedError

    def step(self, gradient: Array) -> None:
        raise NotImplementedError

    def _columns(
        self, number: int, observed: Observed, hidden: HiddenState
    ) -> tuple[Observed, HiddenState]:
        """Views of those that a team's policy reads."""
        weights = self.weights.each[number]
        widths = weights.layout.sizes()
        seen = Observed(*(x[:, : widths[name]] for name, x in vars(observed).items()))
        return seen, HiddenState(hidden.state[:, 1 : 1 + weights.state_size], hidden.resets)


class _CpuTeamsEngine(TeamsEngine):
    """Each team's engine is given that team's rows."""

    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        out = out.map(arrays.on_host)
        for number, who, seen, own in self._by_team(observed, hidden):
            engine, seats = self.each[number], self.weights.teams[number].seats
            first = rng.first_agent // self.weights.per_world * len(seats)
            key = replace(rng, seed=team_seed(rng.seed, number), first_agent=first)
            key.step = rng.step.copy()
            decision = Decision.of_sizes(engine.weights.layout.sizes(), CPU, (len(who),))
            engine.act(seen, own, key, decision)
            hidden.state[who, 1 : 1 + own.state.shape[1]] = own.state
            out.actions[who, : decision.actions.shape[1]] = decision.actions
            out.logprobs[who], out.values[who] = decision.logprobs, decision.values
        arrays.advance(rng.step, 1)

    def value(self, observed: Observed, hidden: HiddenState, out: Array) -> None:
        for number, who, seen, own in self._by_team(observed, hidden):
            self.each[number].value(seen, own, values := np.empty(len(who), np.float32))
            out[who] = values

    def _by_team(
        self, observed: Observed, hidden: HiddenState
    ) -> Iterator[tuple[int, np.ndarray, Observed, HiddenState]]:
        for number in range(len(self.each)):
            if len(who := np.flatnonzero(hidden.state[:, 0] == number)):
                seen, own = self._columns(number, observed, hidden)
                yield number, who, seen[who], own[who]


class _GpuTeamsEngine(TeamsEngine):
    """Each team's engine is given all rows, and its own are kept. The host need not know which
    those are, so it never waits."""

    def __init__(self, weights: TeamWeights, each: Sequence[Engine]) -> None:
        super().__init__(weights, each)
        self._step = arrays.full((1,), "int64", weights.device)
        self._made: dict[tuple[int, int], tuple[Array, Decision]] = {}

    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        for number, engine in enumerate(self.each):
            seen, own = self._columns(number, observed, hidden)
            state, decision = self._scratch(number, out.values)
            key = replace(rng, seed=team_seed(rng.seed, number))
            if number + 1 < len(self.each):  # the last one moves the counter on
                arrays.copy(self._step, rng.step)
                key.step = self._step
            arrays.copy(state, own.state)
            engine.act(seen, HiddenState(state, own.resets), key, decision)
            decided = zip(vars(out).values(), vars(decision).values(), strict=True)
            self._keep(number, hidden, (own.state, state), *decided)

    def value(self, observed: Observed, hidden: HiddenState, out: Array) -> None:
        for number, engine in enumerate(self.each):
            values = self._scratch(number, out)[1].values
            engine.value(*self._columns(number, observed, hidden), values)
            self._keep(number, hidden, (out, values))

    def _scratch(self, number: int, values: Array) -> tuple[Array, Decision]:
        if (key := (number, len(values))) not in self._made:
            weights, agents = self.weights.each[number], len(values)
            state = arrays.full((agents, weights.state_size), "float32", weights.device)
            sizes = weights.layout.sizes()
            self._made[key] = state, Decision.of_sizes(sizes, weights.device, (agents,))
        return self._made[key]

    def _keep(self, number: int, hidden: HiddenState, *pairs: tuple[Array, Array]) -> None:
        """Copy the team's rows to the first of each pair, from the second."""
        agents = len(hidden.state)
        parts = b"".join(rows(to, own) + pack(arrays.size(own) // agents) for to, own in pairs)
        arguments = parts.ljust(_PARTS_BYTES, b"\0"), rows(hidden.state), number, agents
        kernels, device = cuda.module("teams.cu"), self.weights.device
        kernels.launch_over(agents * cuda.WARP, "keep_team", device, *arguments)


def teams_engine(weights: TeamWeights, each: Sequence[Engine]) -> TeamsEngine:
    return (_GpuTeamsEngine if cuda.serves(weights.device) else _CpuTeamsEngine)(weights, each)
