"""How long a run is, and what its settings are along it."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Settings
from puffer_train.config import Config, TrainConfig
from puffer_train.config.config import entries_of, respelt
from puffer_train.config.sections import KEYS, USUAL
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.core.schema import SETTINGS

_SCHEDULE = (
    "total_timesteps",
    "anneal_lr",
    "min_lr_ratio",
    "min_ent_ratio",
    "prio_beta0",
    "target_kl",
)
CHANGEABLE = sorted({f"train.{key}" for key in (*SETTINGS, *_SCHEDULE)} & KEYS.keys())


def checked_change(config: Config, key: str, value: Any) -> tuple[str, Config]:
    """For a change in mid-run: the key in our own spelling, and the config with its new value."""
    (entry,) = respelt(entries_of({key: value}), config.base.env_name)
    changed = config.layered([entry])
    if entry.section != "env" and entry.name not in CHANGEABLE:
        raise UsageError(
            f"{entry.name} cannot change while a run goes on. These can: env.KEY, "
            f"{', '.join(CHANGEABLE)}."
        )
    return entry.name, changed


@dataclass(frozen=True)
class Plan:
    """The sizes of an iteration, for one process of `processes`."""

    agents: int
    horizon: int
    processes: int
    sequences: int  # of one minibatch
    updates: int

    @classmethod
    def of(cls, train: TrainConfig, agents: int, processes: int) -> "Plan":
        grain = train.horizon * processes
        sequences = min(max(round(train.minibatch_size / grain), 1), agents)
        if sequences * grain != train.minibatch_size:
            note(
                f"train.minibatch_size is {sequences * grain:,}, not {train.minibatch_size:,}: a "
                f"minibatch is whole sequences of {train.horizon} steps, from "
                f"{agents * processes:,} agents."
            )
        # As written, not as stored: 0.29 × 100 is 29.
        updates = max(1, math.floor(Fraction(str(train.replay_ratio)) * agents / sequences))
        return cls(agents, train.horizon, processes, sequences, updates)

    @property
    def steps(self) -> int:
        return self.agents * self.horizon * self.processes

    def iterations(self, total_timesteps: int) -> int:
        return -(-total_timesteps // self.steps)


class Schedule:
    """Each setting is constant + wave · cos(π · progress) + slope · progress, on the device."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._device = arrays.device_of(settings.data)
        # The constants, the waves, the slopes, and the progress that an iteration makes.
        self._terms = arrays.full((3 * len(SETTINGS) + 1,), "float32", self._device)
        self._kernels = cuda.module("learner.cu") if cuda.serves(self._device) else None

    def configure(self, train: TrainConfig, iterations: int) -> None:
        terms = {name: [getattr(train, name, None), 0.0, 0.0] for name in SETTINGS}
        terms |= {key: [x, 0.0, 0.0] for key, x in USUAL.items() if getattr(train, key) is None}
        rise = train.prio_alpha if train.prio_beta_rise == "alpha" else 1
        terms["prio_beta"] = [train.prio_beta0, 0.0, rise * (1 - train.prio_beta0)]
        falling = {"ent_coef": train.min_ent_ratio}
        if train.anneal_lr:
            falling |= dict.fromkeys(("learning_rate", "vector_learning_rate"), train.min_lr_ratio)
        for name, last in falling.items():
            first = terms[name][0] or 0.0
            terms[name] = [first * (1 + last) / 2, first * (1 - last) / 2, 0.0]
        rows = [[math.inf if x is None else x for x in terms[name]] for name in SETTINGS]
        arrays.copy(self._terms, np.append(np.transpose(rows), 1 / iterations).astype(np.float32))

    def apply(self, iteration: Array) -> None:
        count, data = len(SETTINGS), self.settings.data
        if self._kernels:
            arguments = (self._terms, count, iteration, data)
            self._kernels.launch_over(count, "apply_schedule", self._device, *arguments)
            return
        constant, wave, slope = self._terms[:-1].reshape(3, count)
        progress = iteration * self._terms[-1:]
        data[...] = (
            constant + wave * arrays.namespace(data).cos(math.pi * progress) + slope * progress
        )
