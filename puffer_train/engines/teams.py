"""Acts for agents of several teams, each by its own engine."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Decision, HiddenState, Observed
from puffer_train.core.device import CPU
from puffer_train.engines.base import Engine, RngKey
from puffer_train.policy.teams import TeamWeights, team_seed


class TeamsEngine(Engine):
    """It only acts: each team's learner has that team's engine."""

    weights: TeamWeights

    def __init__(self, weights: TeamWeights, each: Sequence[Engine]) -> None:
        super().__init__(weights, None)
        self.each, self.uses_torch = each, any(engine.uses_torch for engine in each)
        self.name = " and ".join(dict.fromkeys(engine.name for engine in each))
        self.precision = " and ".join(dict.fromkeys(engine.precision for engine in each))

    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        out = out.map(arrays.on_host)
        for number, rows, seen, own in self._by_team(observed, hidden):
            engine, seats = self.each[number], self.weights.teams[number].seats
            first = rng.first_agent // self.weights.per_world * len(seats)
            key = replace(rng, seed=team_seed(rng.seed, number), first_agent=first)
            key.step = rng.step.copy()
            decision = Decision.of_sizes(engine.weights.layout.sizes(), CPU, (len(rows),))
            engine.act(seen, own, key, decision)
            hidden.state[rows, 1 : 1 + own.state.shape[1]] = own.state
            out.actions[rows, : decision.actions.shape[1]] = decision.actions
            out.logprobs[rows], out.values[rows] = decision.logprobs, decision.values
        arrays.advance(rng.step, 1)

    def value(self, observed: Observed, hidden: HiddenState, out: Array) -> None:
        for number, rows, seen, own in self._by_team(observed, hidden):
            self.each[number].value(seen, own, values := np.empty(len(rows), np.float32))
            out[rows] = values

    def refresh(self) -> None:
        for engine in self.each:
            engine.refresh()

    def gradient(self, *_: object) -> Array:
        raise NotImplementedError

    def step(self, gradient: Array) -> None:
        raise NotImplementedError

    def _by_team(
        self, observed: Observed, hidden: HiddenState
    ) -> Iterator[tuple[int, np.ndarray, Observed, HiddenState]]:
        for number, weights in enumerate(self.weights.each):
            if len(rows := np.flatnonzero(hidden.state[:, 0] == number)):
                widths = weights.layout.sizes()
                seen = Observed(*(x[rows, : widths[name]] for name, x in vars(observed).items()))
                state = hidden.state[rows, 1 : 1 + weights.state_size]
                yield number, rows, seen, HiddenState(state, hidden.resets[rows])
