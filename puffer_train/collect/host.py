"""Fills a rollout from a Python environment: on the host, a group at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from puffer_train.backend.buffers import Observed, Rollout
from puffer_train.collect.actor import Actor
from puffer_train.engines.base import Engine, RngKey
from puffer_train.environments.buffers import TERMINATED, TRUNCATED, TRUNCATED_UNSEEN

if TYPE_CHECKING:
    from puffer_train.environments.hosted import PythonEnvironment

# Below this many multiplications a step, a second thread only spins on a core that a worker needs.
WORTH_THREADS = 1 << 22


def _tensors(rollout: Rollout) -> dict[str, Tensor]:
    own = {field.name: getattr(rollout, field.name) for field in fields(Rollout)}
    observed = {field.name: getattr(rollout.observed, field.name) for field in fields(Observed)}
    return {name: t for name, t in (own | observed).items() if isinstance(t, Tensor)}


class Record:
    """Some agents' rows of the host's rollout, as NumPy arrays."""

    def __init__(self, rollout: Rollout, endings: np.ndarray, rows: slice) -> None:
        self.features = rollout.observed.features.numpy()[rows]
        self.pixels = rollout.observed.pixels.numpy()[rows]
        self.masks = rollout.observed.masks.numpy()[rows]
        self.resets = rollout.resets.numpy()[rows]
        self.actions = rollout.actions.numpy()[rows]
        self.logprobs = rollout.logprobs.numpy()[rows]
        self.values = rollout.values.numpy()[rows]
        self.rewards = rollout.rewards.numpy()[rows]
        self.next_values = rollout.next_values.numpy()[rows]
        self.ended = rollout.ended.numpy()[rows]
        self.valid = rollout.valid.numpy()[rows]
        self.endings = endings[rows]

    def write_step(self, place: tuple, actor: Actor, who: slice | np.ndarray) -> None:
        """What the agents `who` saw and did, at `place`: a pair of agents and steps."""
        buffers = actor.buffers
        self.features[place] = buffers.features[who]
        if self.pixels.size:
            self.pixels[place] = buffers.pixels[who]
        if self.masks.size:
            self.masks[place] = buffers.masks[who]
        self.valid[place] = buffers.acting[who]
        self.resets[place] = actor.resets[who]
        self.actions[place] = actor.actions[who]
        self.logprobs[place] = actor.logprobs[who]
        self.values[place] = actor.values[who]

    def finish(self) -> None:
        """`next_values` holds the value of whatever observation followed each row."""
        self.next_values[self.endings == TERMINATED] = 0
        np.copyto(self.next_values, self.values, where=self.endings == TRUNCATED_UNSEEN)
        invalid = ~self.valid
        self.ended[:] = (self.endings != 0) | invalid
        self.rewards[invalid] = self.values[invalid] = self.next_values[invalid] = 0


class LockstepCollector:
    """Every agent has a row at every step."""

    take_turns = False

    def __init__(
        self,
        environment: "PythonEnvironment",
        engine: Engine,
        rng: RngKey,
        state: Tensor,
        horizon: int,
    ) -> None:
        self.environment, self.pool = environment, environment.pool
        self.rng, self.state, self.horizon = rng, state, horizon
        layout, (agents, state_size) = environment.spaces.layout, state.shape
        self.rollout = Rollout.allocate(layout, agents, horizon, state_size, state.device)
        self._host = self.rollout
        if state.device.type != "cpu":
            self._host = _host_copy(self.rollout)
        endings = np.zeros((agents, horizon), np.uint8)
        self.records = [Record(self._host, endings, rows) for rows in self.pool.groups]
        self.actors = [
            Actor(engine, self.pool.buffers[rows], state[rows], rng, rows.start, self.take_turns)
            for rows in self.pool.groups
        ]
        work = (
            agents * (layout.features + 64 * layout.pixels + 3 * state_size) * max(state_size, 64)
        )
        self._one_thread = work < WORTH_THREADS * len(self.actors)

    def state_tensors(self) -> dict[str, Tensor]:
        """Not the memory: a Python environment cannot be restored, so its episodes start anew."""
        return {"step": self.rng.step}

    @torch.no_grad()
    def collect(self) -> Rollout:
        if self.environment.begin_collecting():
            for actor in self.actors:
                actor.resets[:] = True
        self.rollout.initial_state.copy_(self.state)
        for actor in self.actors:
            actor.rng.step.copy_(self.rng.step)
        with _threads(1 if self._one_thread else torch.get_num_threads()):
            self._play()
        self.rng.step.copy_(self.actors[0].rng.step)
        for record in self.records:
            record.finish()
        if self._host is not self.rollout:
            for name, tensor in _tensors(self._host).items():
                if name != "initial_state":
                    _tensors(self.rollout)[name].copy_(tensor)
        self.environment.end_collecting()
        return self.rollout

    def _play(self) -> None:
        everyone = slice(None)
        for step in range(self.horizon + 1):
            for group, (actor, record) in enumerate(zip(self.actors, self.records, strict=True)):
                if step > 0:
                    self.environment.finish_step(group)
                    self._record_outcome(actor, record, step - 1)
                if step < self.horizon:
                    actor.act()
                    record.write_step((everyone, step), actor, everyone)
                    self.pool.begin_step(group)
                    continue
                following = np.column_stack((record.values[:, 1:], actor.current_values()))
                np.copyto(record.next_values, following, where=record.endings != TRUNCATED)

    def _record_outcome(self, actor: Actor, record: Record, step: int) -> None:
        endings = actor.buffers.endings
        record.rewards[:, step] = actor.buffers.rewards
        record.endings[:, step] = endings
        if TRUNCATED in endings.tobytes():  # a tenth of the time that NumPy takes on so few
            record.next_values[:, step] = actor.final_values()
        # Whoever sat that step out starts afresh too.
        np.logical_or(endings, ~record.valid[:, step], out=actor.resets)


class TurnCollector(LockstepCollector):
    """An agent's rows are its own moves, and a row is complete at its next turn or its end.

    A world makes `horizon` moves for each of its agents. Moves that find an agent's rows full are
    played off the record, and so are the few that it then takes to complete the last rows. Whether
    a move is recorded is settled before it is made, so what is learned from is unbiased.
    """

    take_turns = True

    def _play(self) -> None:
        players = self.environment.agents_per_instance
        # For pictures, every move is a step; nothing is learned from those rollouts.
        recorded = self.horizon * (1 if self.environment.renders else players)
        longest = recorded if self.environment.renders else 2 * recorded + 8 * players
        turns = [_Turns(record) for record in self.records]
        for move in range(longest + 1):
            for group, (actor, own) in enumerate(zip(self.actors, turns, strict=True)):
                if move > 0:
                    self.environment.finish_step(group)
                    own.take_outcome(actor)
                if move < recorded:
                    self._move(group, own, on_the_record=True)
            if move < recorded:
                continue
            for actor, own in zip(self.actors, turns, strict=True):
                own.complete_movers_rows(actor, actor.current_values())
            if move == longest or not any(own.is_open.any() for own in turns):
                break
            for group, own in enumerate(turns):
                self._move(group, own, on_the_record=False)
        for own in turns:
            own.drop_open_rows()

    def _move(self, group: int, turns: "_Turns", on_the_record: bool) -> None:
        actor = self.actors[group]
        actor.act()
        turns.complete_movers_rows(actor, actor.values)
        if on_the_record:
            turns.open_rows(actor)
        actor.resets &= ~actor.buffers.acting
        self.pool.begin_step(group)


class _Turns:
    """Where each agent of a group stands in its rows."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.latest = np.full(len(record.valid), -1)  # the agent's newest row
        self.is_open = np.zeros(len(record.valid), bool)  # which still gathers rewards
        for array in (record.features, record.pixels, record.actions, record.logprobs):
            array[:] = 0
        record.rewards[:] = record.endings[:] = 0
        record.valid[:], record.masks[:] = False, True

    def open_rows(self, actor: Actor) -> None:
        who = np.flatnonzero(actor.buffers.acting & (self.latest + 1 < self.record.valid.shape[1]))
        self.latest[who] += 1
        self.is_open[who] = True
        self.record.write_step((who, self.latest[who]), actor, who)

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


def _host_copy(rollout: Rollout) -> Rollout:
    tensors = {
        name: tensor.cpu().pin_memory() if tensor.is_cuda else tensor.cpu()
        for name, tensor in _tensors(rollout).items()
    }
    observed = Observed(*(tensors.pop(field.name) for field in fields(Observed)))
    return Rollout(observed=observed, **tensors)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
