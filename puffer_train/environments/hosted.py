"""A Python environment, as training and evaluation see it."""

from typing import Any

import numpy as np

from puffer_train.backend import arrays
from puffer_train.config.task_defaults import FEWEST_JOINTS, FEWEST_OF_A_SIMULATOR
from puffer_train.core.device import CPU, Device
from puffer_train.core.environment import Environment, EnvOptions
from puffer_train.core.notes import note
from puffer_train.core.schema import TOTALS
from puffer_train.core.spaces import Spaces
from puffer_train.core.spaces.values import Notice
from puffer_train.core.teams import Team
from puffer_train.environments.episode_sums import SummedNames
from puffer_train.environments.host import EnvDescription
from puffer_train.environments.pool import Pool
from puffer_train.environments.shard import FAULT_METRIC

MOST_ALIKE = 5  # notices with one fix: the keys of an info may be new in every episode


class PythonEnvironment(Environment):
    """What all Python environments share, tensor simulators included.

    An episode need not give every metric, so in `totals` each one's sum is followed by its count.
    """

    native = False

    def __init__(
        self,
        pool: Pool,
        description: EnvDescription,
        agents: int,
        env_options: EnvOptions,
        on: Device,
    ) -> None:
        self.pool, self.name, self.spaces = pool, pool.name, description.spaces
        self._actor_spaces = description.actor_spaces or description.spaces
        self.kind, self._teams = description.kind, description.teams
        continuous = self.spaces.layout.continuous >= FEWEST_JOINTS
        simulator = description.on_gpu and on != CPU and agents >= FEWEST_OF_A_SIMULATOR
        is_of = {
            "continuous": continuous,
            "simulator": simulator,
            "robot": continuous and simulator,
            "atari": description.is_atari and self.spaces.layout.pixels > 0,
        }
        self.kinds = tuple(kind for kind, it_is in is_of.items() if it_is)
        self.has_lives = description.is_atari
        self.num_agents, self.agents_per_world = agents, description.agents
        self.frames_per_second, self.renders = description.frames_per_second, env_options.render
        self.survives_faults = env_options.on_fault == "reset"
        may_sit_out = self.survives_faults and description.batched
        self.all_rows_valid = description.always_acting and not may_sit_out
        self.episode_quota, self.metric_names = env_options.episode_quota(agents), ()
        self.totals = arrays.full((agents, len(TOTALS)), "float64", on)
        if self.steps_by == "tensors":
            self.totals = arrays.tensor(self.totals)
        self._columns: dict[str, int] = {}
        self.summed, self._has_stepped = SummedNames(env_options.summed_metrics), False
        self.notices: list[Notice] = []
        self.quiet = False  # the notices are only kept, for a caller that shows them itself
        self._noted_fault = self._collecting = False
        if self.survives_faults:
            self.column_of(FAULT_METRIC)

    @property
    def board_game(self) -> bool:
        layout = self.spaces.layout
        take_turns = self.steps_by == "turns" and self.agents_per_world > 1
        return take_turns and layout.masked and not layout.continuous

    @property
    def actor_spaces(self) -> Spaces:
        return self._actor_spaces

    @property
    def teams(self) -> tuple[Team, ...]:
        return self._teams

    def _begin_collecting(self) -> None:
        """It is still `_collecting` at the next beginning if this rollout is broken off."""
        self._collecting = True
        if not self.pool.has_workers:
            self.pool.recipe.isolation.watch()

    def end_rollout(self) -> None:
        self._collecting, self._has_stepped = False, True
        if not self.pool.has_workers:
            self.pool.recipe.isolation.look()

    def rewind(self) -> None:
        self.pool.rewind()
        self.totals[...], self._collecting = 0, False

    def shares_a_copy_with(self, other: Environment) -> bool:
        theirs = other.pool.copies_here() if isinstance(other, PythonEnvironment) else set()
        return bool(self.pool.copies_here() & theirs)

    def column_of(self, metric: str) -> int:
        """That of its sum. A new metric makes `totals` anew."""
        if metric not in self._columns:
            self._columns[metric] = self.totals.shape[1]
            self.metric_names += (metric,)
            xp = arrays.namespace(self.totals)
            self.totals = xp.concatenate([self.totals, xp.zeros_like(self.totals[:, :2])], 1)
        return self._columns[metric]

    def metric_sums(self, totals: list[float]) -> dict[str, tuple[float, float]]:
        known = {name: at for name, at in self._columns.items() if at < len(totals)}
        # An episode in which a summed number never came has a sum of 0.
        counts = {name: 0 if name in self.summed else at + 1 for name, at in known.items()}
        return {name: (totals[at], totals[counts[name]]) for name, at in known.items()}

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self.pool.call(name, args, kwargs)

    def set_parameter(self, key: str, value: Any) -> None:
        self.pool.set_parameter(key, value)

    def frame(self) -> np.ndarray:
        return self.pool.frame()

    def close(self) -> None:
        unused, self._has_stepped = self.summed.unused(self.metric_names) * self._has_stepped, False
        if unused and self.episode_quota is None:
            given = ", ".join(self.metric_names) or "no numbers"
            note(
                f"vec.summed_metrics names {', '.join(unused)}, which no finished episode of "
                f"{self.name} had in its infos. They had {given}."
            )
        self.pool.close()

    def pass_on(self, notices: list[Notice]) -> None:
        """Every process finds its own, and the user hears each once."""
        for notice in notices:
            alike = [other for other in self.notices if other.fix == notice.fix]
            if notice not in alike and len(alike) < MOST_ALIKE:
                self.notices.append(notice)
                if not self.quiet:
                    note(f"{self.name}: {notice.problem} {notice.fix}")

    def note_fault(self, fault: str) -> None:
        if not self._noted_fault:
            self._noted_fault = True
            note(
                f"{fault}\nThat episode was ended, as vec.on_fault = reset. The metric "
                f"{FAULT_METRIC} is the share of episodes that end so."
            )


class HostEnvironment(PythonEnvironment):
    """Steps on the host, in the groups and buffers of its pool."""

    def __init__(self, pool: Pool, description: EnvDescription, env_options: EnvOptions) -> None:
        agents = len(pool.buffers.rewards)
        self.steps_by = "turns" if description.turn_based else "arrays"
        super().__init__(pool, description, agents, env_options, CPU)
        self._metrics: list[tuple[int, dict[str, float]]] = []
        apart = self.teams if env_options.by_team else ()
        self._team_returns = [
            (team.rows(agents, description.agents), self.column_of(f"team_{team.name}_return"))
            for team in apart
        ]

    def begin_rollout(self) -> bool:
        if broken_off := self._collecting:
            self._metrics.clear()
            self.pool.restart()
        self._begin_collecting()
        return broken_off

    def rewind(self) -> None:
        super().rewind()
        self._metrics.clear()

    def finish_step(self, group: int) -> None:
        for metrics, fault, notices in self.pool.finish_step(group):
            self._metrics += metrics
            self.pass_on(notices)
            if fault:
                self.note_fault(fault)

    def end_rollout(self) -> None:
        super().end_rollout()
        sums = [
            (agent, self.column_of(name), value)
            for agent, metrics in self._metrics
            for name, value in metrics.items()
        ]
        totals = self.totals  # only now, as a new metric makes it anew
        for agent, column, value in sums:
            totals[agent, column] += value
            totals[agent, column + 1] += 1
        for rows, column in self._team_returns:
            totals[rows, column : column + 2] += self.pool.buffers.totals[rows, 1::-1]
        totals[:, : len(TOTALS)] += self.pool.buffers.totals
        self.pool.buffers.totals.fill(0)
        self._metrics.clear()
