"""A Python environment that steps on the host, as training and evaluation see it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from puffer_train.collect.host import LockstepCollector, TurnCollector
from puffer_train.core.environment import TOTALS, Collector, EnvOptions, Traits
from puffer_train.core.notes import note
from puffer_train.engines.base import Engine, RngKey
from puffer_train.environments.buffers import TRUNCATED_UNSEEN
from puffer_train.environments.host import EnvDescription
from puffer_train.environments.pool import Pool
from puffer_train.environments.shard import FAULT_METRIC, Episode
from puffer_train.environments.tally import Tally


class HostedEnvironment(Tally):
    """What all Python environments share, tensor simulators included."""

    on_device = False

    def __init__(
        self,
        pool: Pool,
        description: EnvDescription,
        agents: int,
        env_options: EnvOptions,
        on: torch.device,
    ) -> None:
        super().__init__(agents, on, env_options.episode_quota)
        self.pool, self.name, self.spaces = pool, pool.name, description.spaces
        self.kind = description.kind
        self.num_agents, self.agents_per_instance = agents, description.agents
        self.frames_per_second, self.renders = description.frames_per_second, env_options.render
        self.survives_faults = env_options.on_fault == "reset"
        may_sit_out = self.survives_faults and description.batched
        self.all_rows_valid = description.always_acting and not may_sit_out
        self._said: set[str] = set()
        if self.survives_faults:
            self.column_of(FAULT_METRIC)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """A method's result, or an attribute's value, from each environment in order."""
        return self.pool.call(name, args, kwargs)

    def set_parameter(self, key: str, value: Any) -> None:
        self.pool.set_parameter(key, value)

    def frame(self) -> np.ndarray:
        return self.pool.frame()

    def raise_fault(self) -> None:
        """`collect` raises what there is to raise."""

    def close(self) -> None:
        self.pool.close()

    def note_missing_final_observation(self) -> None:
        self._note_once(
            "unseen",
            f"{self.name} gives no final observation at a time limit, so the value of the "
            "observation before it stands in.",
        )

    def note_fault(self, fault: str) -> None:
        self._note_once(
            "fault",
            f"{fault}\nThat episode was ended, as vec.on_fault = reset. The figure {FAULT_METRIC} "
            "is the share of episodes that end so.",
        )

    def _note_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            note(message)


class PythonEnvironment(HostedEnvironment):
    def __init__(self, pool: Pool, description: EnvDescription, env_options: EnvOptions) -> None:
        agents = len(pool.buffers.rewards)
        super().__init__(pool, description, agents, env_options, torch.device("cpu"))
        self._description = description
        self._finished = [0] * agents  # each agent's episodes
        self._episodes: list[Episode] = []
        self._collecting = False
        self._truncated_lengths: set[int] = set()

    @property
    def traits(self) -> Traits:
        # Episodes that are truncated at several lengths are so for another reason than time.
        lengths, layout = self._truncated_lengths, self.spaces.layout
        take_turns = self._description.turn_based and self.agents_per_instance > 1
        return Traits(
            time_limit=min(lengths) if len(lengths) == 1 else None,
            board_game=take_turns and layout.masked and not layout.continuous,
        )

    def collector(self, engine: Engine, rng: RngKey, state: Tensor, horizon: int) -> Collector:
        kind = TurnCollector if self._description.turn_based else LockstepCollector
        return kind(self, engine, rng, state, horizon)

    def begin_collecting(self) -> bool:
        """Whether the last rollout was broken off, and all episodes have had to start anew."""
        broken_off, self._collecting = self._collecting, True
        if broken_off:
            self._episodes.clear()
            self.pool.restart()
        return broken_off

    def finish_step(self, group: int) -> None:
        outcomes = self.pool.finish_step(group)
        for outcome in outcomes:
            self._episodes += outcome.episodes
            for fault in outcome.faults:
                self.note_fault(fault)
        if outcomes and self._description.batched and not any(o.faults for o in outcomes):
            endings = self.pool.buffers.endings[self.pool.groups[group]]
            if TRUNCATED_UNSEEN in endings.tobytes():
                self.note_missing_final_observation()

    def end_collecting(self) -> None:
        totals, quota = self.totals.numpy(), self.episode_quota
        for row, reward, length, truncated, cut_off, figures in self._episodes:
            if truncated and length and len(self._truncated_lengths) < 2:
                self._truncated_lengths.add(length)
            self._finished[row] += 1
            if quota is not None and self._finished[row] > quota:
                continue
            totals[row, : len(TOTALS)] += (1, reward, reward * reward, length, cut_off)
            for name, value in figures.items():
                column = self.column_of(name)
                if column >= totals.shape[1]:
                    totals = self.totals.numpy()
                totals[row, column] += value
                totals[row, column + 1] += 1
        self._episodes.clear()
        self._collecting = False
