"""Fills a rollout from a Python environment: on the host, a group at a time."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from puffer_train.backend import arrays, cpu
from puffer_train.backend.buffers import Observed, Rollout
from puffer_train.collect.actor import Actor
from puffer_train.collect.base import Collector, bootstrap
from puffer_train.environments.buffers import TERMINATED, TRUNCATED, TRUNCATED_UNSEEN

if TYPE_CHECKING:  # it loads Gymnasium, which a native game does without
    from puffer_train.environments.hosted import HostEnvironment

# Below this many multiplications a step, a second thread only spins on a core that a worker needs.
WORTH_THREADS = 1 << 22


class StepRecord:
    """Some agents' rows of the host's rollout, as a NumPy array for each of its fields."""

    def __init__(self, rollout: Rollout, endings: np.ndarray, rows: slice) -> None:
        vars(self).update({name: x[rows] for name, x in rollout.arrays().items()})
        self.endings = endings[rows]
        self.lives = np.zeros(len(self.endings), np.int64)  # before the latest step

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> np.ndarray: ...

    def write_seen(self, place: tuple, actor: Actor, who: slice | np.ndarray) -> None:
        """What the agents `who` saw, at `place`: a pair of agents and steps."""
        buffers = actor.buffers
        self.features[place] = buffers.features[who]
        if self.pixels.size:
            self.pixels[place] = buffers.pixels[who]
        if self.masks.size:
            self.masks[place] = buffers.masks[who]
        self.valid[place] = buffers.acting[who]
        self.resets[place] = actor.resets[who]

    def write_decision(self, place: tuple, actor: Actor, who: slice | np.ndarray) -> None:
        self.actions[place] = actor.actions[who]
        self.logprobs[place] = actor.logprobs[who]
        self.values[place] = actor.values[who]


class HostCollector(Collector):
    """Records on the host, with an actor for each group, and moves the whole rollout at its end."""

    environment: "HostEnvironment"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        environment, state = self.environment, self.hidden.state
        self.pool, self.horizon = environment.pool, self.rollout.horizon
        self._host = self.rollout.map(arrays.staging_for)  # on the CPU, the same arrays
        self._endings = np.zeros(self.rollout.ended.shape, np.uint8)
        self.records = [StepRecord(self._host, self._endings, rows) for rows in self.pool.groups]
        buffers, turns = self.pool.buffers, environment.steps_by == "turns"
        self.actors = [
            Actor(self.engine, buffers[rows], state[rows], self.rng, rows.start, turns)
            for rows in self.pool.groups
        ]
        layout, (agents, state_size) = environment.spaces.layout, state.shape
        inputs = layout.features + 64 * layout.pixels + 3 * state_size
        self._one_thread = agents * inputs * max(state_size, 64) < WORTH_THREADS * len(self.actors)

    def rehearse(self) -> None:
        self.actors[0].step()

    def warm_up(self) -> None:
        for actor in self.actors:
            actor.warm_up()

    def _play(self, restarted: bool) -> None:
        host, endings = self._host, self._endings
        for actor in self.actors:
            actor.resets |= restarted
            arrays.copy(actor.rng.step, self.rng.step)
        arrays.copy(host.initial_state, self.hidden.state)
        with cpu.one_thread() if self._one_thread else nullcontext():
            following = self._take_steps()
        host.ended[:] = endings != 0
        unseen = endings == TRUNCATED_UNSEEN
        bootstrap(host, following, unseen | (endings == TRUNCATED), unseen)
        arrays.copy(self.rng.step, self.actors[0].rng.step)
        if self.device != "cpu":
            self.rollout.copy_(host)

    def _act(self, group: int, step: int, meanwhile: Callable[[], None] | None = None) -> None:
        self.actors[group].act(meanwhile)
        if self.opponents:
            buffers, first = self.actors[group].buffers, self.pool.groups[group].start
            seen = Observed(*buffers.observed())
            self.opponents.answer(step, seen, buffers.acting, buffers.actions, first)

    def _finish_step(self, group: int) -> None:
        self.environment.finish_step(group)
        if self.opponents:
            buffers, first = self.actors[group].buffers, self.pool.groups[group].start
            ended = buffers.endings != 0
            self.opponents.take_outcome(buffers.rewards, ended, ended, first)

    @abstractmethod
    def _take_steps(self) -> np.ndarray:
        """Fill the records. Returns the (N, T) values of what followed each row."""


class LockstepCollector(HostCollector):
    """Every agent has a row at every step."""

    def _take_steps(self) -> np.ndarray:
        everyone, following = slice(None), []
        for step in range(self.horizon + 1):
            for group, (actor, record) in enumerate(zip(self.actors, self.records, strict=True)):
                if step > 0:
                    self._finish_step(group)
                    self._record_outcome(actor, record, step - 1)
                if step < self.horizon:
                    row = (everyone, step), actor, everyone
                    self._act(group, step, partial(record.write_seen, *row))
                    record.write_decision(*row)
                    if self.terminal_on_life_loss:
                        record.lives[:] = actor.buffers.lives
                    self.pool.begin_step(group)
                else:
                    following += [np.column_stack((record.values[:, 1:], actor.current_values()))]
        return np.concatenate(following)

    def _record_outcome(self, actor: Actor, record: StepRecord, step: int) -> None:
        endings = actor.buffers.endings
        record.rewards[:, step] = actor.buffers.rewards
        record.endings[:, step] = endings
        if self.terminal_on_life_loss:  # a truncated episode's count may be its successor's
            record.endings[(actor.buffers.lives < record.lives) & (endings == 0), step] = TERMINATED
        if TRUNCATED in endings.tobytes():  # a tenth of the time that NumPy takes on so few
            record.next_values[:, step] = actor.final_values()
        actor.resets[:] = endings
        if not self.environment.all_rows_valid:
            actor.resets |= ~record.valid[:, step]  # whoever sat it out starts afresh too


class TurnCollector(HostCollector):
    """An agent's rows are its own moves, and a row is complete at its next turn or its end.

    A world makes `horizon` moves for each of its agents. Moves that find an agent's rows full are
    played off the record, and so are the few that it then takes to complete the last rows. Whether
    a move is recorded is settled before it is made, so what is learned from is unbiased.
    """

    def _take_steps(self) -> np.ndarray:
        players = self.environment.agents_per_world
        # For pictures, every move is a step; nothing is learned from those rollouts.
        recorded = self.horizon * (1 if self.environment.renders else players)
        longest = recorded if self.environment.renders else 2 * recorded + 8 * players
        turns = [_Turns(record) for record in self.records]
        for move in range(longest + 1):
            for group, (actor, own) in enumerate(zip(self.actors, turns, strict=True)):
                if move > 0:
                    self._finish_step(group)
                    own.take_outcome(actor)
                if move < recorded:
                    self._move(group, own, move, on_the_record=True)
            if move < recorded:
                continue
            for actor, own in zip(self.actors, turns, strict=True):
                own.complete_movers_rows(actor, actor.current_values())
            if move == longest or not any(own.is_open.any() for own in turns):
                break
            for group, own in enumerate(turns):
                self._move(group, own, move, on_the_record=False)
        for own in turns:
            own.drop_open_rows()
        return self._host.next_values

    def _move(self, group: int, turns: "_Turns", move: int, on_the_record: bool) -> None:
        actor = self.actors[group]
        self._act(group, move)
        turns.complete_movers_rows(actor, actor.values)
        if on_the_record:
            turns.open_rows(actor)
        actor.resets &= ~actor.buffers.acting
        self.pool.begin_step(group)


class _Turns:
    """Where each agent of a group stands in its rows."""

    def __init__(self, record: StepRecord) -> None:
        self.record = record
        self.latest = np.full(len(record.valid), -1)  # the agent's newest row
        self.is_open = np.zeros(len(record.valid), bool)  # which still gathers rewards
        for array in (record.features, record.pixels, record.actions, record.logprobs):
            array[:] = 0
        record.rewards[:] = record.endings[:] = record.resets[:] = 0
        record.valid[:], record.masks[:] = False, True

    def open_rows(self, actor: Actor) -> None:
        who = np.flatnonzero(actor.buffers.acting & (self.latest + 1 < self.record.valid.shape[1]))
        self.latest[who] += 1
        self.is_open[who] = True
        for write in (self.record.write_seen, self.record.write_decision):
            write((who, self.latest[who]), actor, who)

    def take_outcome(self, actor: Actor) -> None:
        record, buffers = self.record, actor.buffers
        who = np.flatnonzero(self.is_open)
        place, endings = (who, self.latest[who]), buffers.endings[who]
        record.rewards[place] += buffers.rewards[who]
        record.endings[place] = endings
        if (endings == TRUNCATED).any():
            record.next_values[place] = actor.final_values()[who]
        self.is_open[who] = endings == 0
        actor.resets |= buffers.endings != 0

    def complete_movers_rows(self, actor: Actor, values: np.ndarray) -> None:
        who = np.flatnonzero(self.is_open & actor.buffers.acting)
        self.record.next_values[who, self.latest[who]] = values[who]
        self.is_open[who] = False

    def drop_open_rows(self) -> None:
        """Those of agents whose turn was too long in coming."""
        who = np.flatnonzero(self.is_open)
        self.record.valid[who, self.latest[who]] = False
