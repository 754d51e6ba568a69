"""Fills a rollout from an environment that steps on the device: a native game, or a simulator."""

import itertools
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arguments import rows, view
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import HiddenState, Observed
from puffer_train.backend.graphs import Replayed
from puffer_train.collect.base import Collector, bootstrap
from puffer_train.games.environment import GameEnvironment

if TYPE_CHECKING:  # it loads Gymnasium, which a native game does without
    from puffer_train.environments.simulator import Simulator


class _Step(NamedTuple):
    """One step's columns of the rollout, which are sliced only once."""

    act: Callable[[], None]
    actions: Array
    rewards: Array
    valid: Array
    ended: Array
    truncated: Array
    unseen: Array
    next_values: Array
    following: Observed | None


class DeviceCollector(Collector):
    """On a GPU it never makes the host wait, so a native game's rollout can be one graph."""

    environment: "GameEnvironment | Simulator"

    def __init__(self, *arguments: Any, capturable: bool = False) -> None:
        super().__init__(*arguments)
        capturable = (capturable or self.environment.native) and self.engine.capturable
        capturable &= self.opponents is None or self.opponents.capturable
        self.graph = Replayed(self.device, capturable, uses_torch=self.engine.uses_torch)
        self._kernels = cuda.module("rollout.cu") if cuda.serves(self.device) else None
        shape = tuple(self.rollout.values.shape)
        self._following = arrays.clone(self.rollout.values)
        self._truncated, self._unseen = (arrays.full(shape, "bool", self.device) for _ in range(2))
        no_resets = arrays.full(shape[:1], "bool", self.device)
        self._same_episode = HiddenState(self.hidden.state, no_resets)

    def rehearse(self) -> None:
        if self.environment.native and (not self.opponents or self.opponents.capturable):
            self._take_steps()
        else:
            self._columns[0].act()

    def warm_up(self) -> None:
        if self.opponents and self.opponents.capturable:
            self.opponents.begin(restarted=False)
        self.graph.capture(self._take_steps)

    def _play(self, restarted: bool) -> None:
        if restarted:
            arrays.fill(self.hidden.resets, True)
        self.graph.run(self._take_steps)

    def _take_steps(self) -> None:
        with self.engine.fixed_weights():
            self._between_steps(0)
            for number, step in enumerate(self._columns):
                self.environment.step(step.actions, step.rewards, step.following)
                self._between_steps(number + 1)

    def _between_steps(self, taken: int) -> None:
        """All that is to be done after so many of the environment's steps, and before the next."""
        if taken:
            self._take_outcome(self._columns[taken - 1])
        else:
            self._begin()
        if taken < self.rollout.horizon:
            self._choose(taken)
            return
        arrays.copy(self.hidden.resets, self._columns[-1].ended)
        self.engine.value(self.environment.observed, self.hidden, self._following[:, -1])
        self._complete()

    def _begin(self) -> None:
        rollout = self.rollout
        arrays.copy(rollout.initial_state, self.hidden.state)
        arrays.copy(rollout.resets[:, 0], self.hidden.resets)
        rollout.observed[:, 0].copy_(self.environment.observed)

    def _choose(self, number: int) -> None:
        step = self._columns[number]
        step.act()
        if not self.environment.all_rows_valid:
            arrays.copy(step.valid, self.environment.valid)
        if self.opponents:
            seen = self.rollout.observed[:, number]
            self.opponents.answer(number, seen, step.valid, step.actions)

    def _take_outcome(self, step: _Step) -> None:
        environment = self.environment
        self._end_step(step)
        if self.opponents:
            self.opponents.take_outcome(step.rewards, step.ended, step.truncated)
        if self._may_have_truncated():
            if environment.unseen is not None:
                arrays.copy(step.unseen, environment.unseen)
            if (final := environment.final_observed) is not None:
                self.engine.final_value(final, self._same_episode, step.next_values, step.truncated)

    def _complete(self) -> None:
        """Fill in the rest of the rollout, once its steps and the last values are known."""
        rollout = self.rollout
        arrays.copy(rollout.resets[:, 1:], rollout.ended[:, :-1])
        arrays.copy(self._following[:, :-1], rollout.values[:, 1:])
        known = (self._following, self._truncated, self._unseen)
        if self._kernels:
            count, arguments = arrays.size(rollout.values), (view(rollout), *known)
            self._kernels.launch_over(count, "bootstrap_rollout", self.device, *arguments, count)
        else:
            bootstrap(rollout, *known)

    def _end_step(self, step: _Step) -> None:
        """Whoever sat the step out starts afresh too."""
        said = self.environment.terminated, self.environment.truncated
        if self._kernels:
            flags, agents = (step.ended, step.truncated, *said, step.valid), len(step.ended)
            self._kernels.launch_over(
                agents, "end_step", self.device, *map(rows, flags), agents, early=True
            )
        else:
            terminated, truncated = map(arrays.on_host, said) if self.device == "cpu" else said
            step.truncated[...], step.ended[...] = truncated, terminated | truncated | ~step.valid

    def _may_have_truncated(self) -> bool:
        # Asking a GPU would make the host wait.
        environment = self.environment
        return environment.truncates and (self.device != "cpu" or bool(environment.truncated.any()))

    @cached_property
    def _columns(self) -> list[_Step]:
        rollout, state = self.rollout, self.hidden.state
        observed = [rollout.observed[:, step] for step in range(rollout.horizon)]
        wholes = [rollout.actions, rollout.rewards, rollout.valid, rollout.ended]
        wholes += [self._truncated, self._unseen, rollout.next_values]
        columns, resets = [], self.hidden.resets
        for step, (seen, following) in enumerate(itertools.zip_longest(observed, observed[1:])):
            hidden, decision = HiddenState(state, resets), rollout.decision(step)
            act = self.engine.prepared_act(seen, hidden, self.rng, decision)
            columns.append(_Step._make([act, *(whole[:, step] for whole in wholes), following]))
            resets = columns[-1].ended
        return columns


class SimulatorCollector(DeviceCollector):
    """For a simulator on a GPU. What lies between two of its steps is a graph, unless it captures
    the whole rollout itself."""

    environment: "Simulator"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._between: dict[tuple[int, object], Callable[[], None]] = {}

    def _between_steps(self, taken: int) -> None:
        shown_in = self.environment.lasting_arrays
        if (work := self._between.get((taken, shown_in))) is None:
            work = partial(super()._between_steps, taken)
            if not (self.environment.captures or self.engine.uses_torch or shown_in is None):
                graph = Replayed(self.device, True, uses_torch=False)
                work = self._between[taken, shown_in] = partial(graph.run, work)
        work()

    def _play(self, restarted: bool) -> None:
        if restarted:
            arrays.fill(self.hidden.resets, True)
            self._between.clear()
        self.environment.play(self._take_steps, self.rollout.horizon)


class FusedCollector(DeviceCollector):
    """The engine plays a native game's whole rollout in one call."""

    environment: GameEnvironment

    def _take_steps(self) -> None:
        opponents = self.opponents.packed if self.opponents else b""
        self.engine.collect(self.environment, self.hidden, self.rng, self.rollout, opponents)
