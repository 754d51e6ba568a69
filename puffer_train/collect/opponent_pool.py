"""The hook that keeps a pool of past policies, chooses who plays where, and rates the learner."""

import math
from collections.abc import Mapping

import numpy as np

from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Buffers
from puffer_train.backend.group import Group
from puffer_train.collect.opponents import Opponents
from puffer_train.config.sections import SelfplayConfig
from puffer_train.core import schema
from puffer_train.core.device import CPU
from puffer_train.core.hooks import Hook, RunState
from puffer_train.core.notes import note
from puffer_train.core.teams import ELO
from puffer_train.policy.weights import Weights

_JOINS = 64  # in a run, where selfplay.every_steps is auto
_GAMES_EACH = 128  # about so many of a member's latest games count
_GOLDEN = (math.sqrt(5) - 1) / 2


class PoolState(Buffers, table=schema.OPPONENT_POOL):
    pass


def slot_section(slot: int) -> str:
    """Of a slot's weights in a checkpoint."""
    return f"selfplay.{slot}"


class OpponentPool(Hook):
    """It has one slot more than members, as one that has left plays its games to their end."""

    def __init__(
        self, settings: SelfplayConfig, learning: Weights, opponents: Opponents, group: Group
    ) -> None:
        self._settings, self._learning, self._group = settings, learning, group
        self._opponents, self._engines = opponents, opponents.engines
        self.state = PoolState.of_sizes({"slots": len(self._engines)}, CPU)
        self._has_played = self._has_waited = False

    def saved(self) -> dict[str, Array]:
        saved = self.state.saved()
        for slot, engine in enumerate(self._engines):
            saved |= {f"{slot_section(slot)}.{k}": x for k, x in engine.weights.saved().items()}
        return saved

    def refresh(self) -> None:
        """Take up what has been written into `saved`."""
        for engine in self._engines:
            engine.refresh()

    def metrics(self) -> Mapping[str, float]:
        state = self.state
        games = state.games.sum()
        return {
            "selfplay_rating": state.rating.item() if games else math.nan,
            "selfplay_score": state.points.sum().item() / games.item() if games else math.nan,
            "selfplay_opponents": int(state.is_member.sum()),
        }

    def shares(self) -> np.ndarray:
        """Of the pool's worlds, for each slot: as the square of its score against the learner."""
        state = self.state
        weights = state.is_member * ((state.games - state.points + 1) / (state.games + 2)) ** 2
        return np.asarray(weights / weights.sum())

    def before_rollout(self, run: RunState) -> None:
        if not self.state.is_member.any():
            self._join(0, run.step)
        # Evenly spaced along the cumulative shares, so that neighbours have one set of weights.
        wanted = self._opponents.wanted[self._opponents.first_world :]
        pairs, members = len(wanted) // 2, np.flatnonzero(self.state.is_member)
        start = (run.iteration * self._group.size + self._group.rank) * _GOLDEN % 1
        ends = self.shares()[members].cumsum()[:-1] * pairs
        wanted[:] = members[np.searchsorted(ends, np.arange(pairs) + start, "right")].repeat(2)

    def after_update(self, run: RunState) -> None:
        state, own = self.state, tuple(self._opponents.take_results())
        results, playing = zip(*self._group.gather(own), strict=True)
        total = run.total_iterations * run.steps_per_iteration
        every = self._settings.every_steps or total / _JOINS
        self._count(np.sum(results, 0), math.exp(-run.steps_per_iteration / every))
        free = ~state.is_member
        free[np.concatenate(playing)] = False
        if run.step - state.joined_at.max() >= every:
            self._has_waited = not free.any()
            if free.any():
                self._join(int(free.argmax()), run.step)

    def finish(self, run: RunState) -> None:
        if self._has_waited and not self._has_played and self._group.rank == 0:
            note(
                "No game against the pool came to an end, so no opponent was changed and there is "
                "no rating. Set vec.max_episode_steps, or train for longer."
            )

    def _count(self, results: np.ndarray, most_kept: float) -> None:
        state, (half_points, games) = self.state, results.T
        if not games.any():
            return
        self._has_played, window = True, _GAMES_EACH * self._settings.pool_size
        kept = min(window / (window + games.sum()), most_kept)
        state.points[:] = kept * state.points + half_points / 2
        state.games[:] = kept * state.games + games
        state.rating[:] = rating_from(state.ratings, state.points, state.games, state.rating.item())

    def _join(self, slot: int, step: int) -> None:
        state = self.state
        if state.is_member.sum() == self._settings.pool_size:
            members, shares = np.flatnonzero(state.is_member), self.shares()
            weakest = min(members, key=lambda x: (shares[x], state.joined_at[x]))
            state.is_member[weakest] = False
        self._engines[slot].weights.load(self._learning.saved())
        self._engines[slot].refresh()
        state.is_member[slot], state.joined_at[slot] = True, step
        state.ratings[slot], state.points[slot], state.games[slot] = state.rating.item(), 0, 0


def rating_from(ratings: np.ndarray, points: np.ndarray, games: np.ndarray, last: float) -> float:
    """The rating under which these points are expected, with one draw against the `last`."""
    strengths, games = np.append(ratings, last) / ELO, np.append(games, 1)
    own, scored = last / ELO, points.sum() + 0.5
    for _ in range(100):  # Newton's method
        chances = 1 / (1 + np.exp(strengths - own))
        step = (scored - games @ chances) / (games @ (chances * (1 - chances)))
        own += min(max(step, -1), 1)
        if abs(step) < 1e-6:
            break
    return float(own * ELO)
