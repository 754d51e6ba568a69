"""Holds approx_kl near `train.target_kl`, by a factor on the scheduled rates.

Muon's steps have the same length however noisy the gradient is, and a Gaussian's KL grows with the
square of a step over its deviation. So no one rate suits a whole run, or two numbers of actions.
"""

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arguments import pack
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Buffers, Settings
from puffer_train.backend.group import Group
from puffer_train.config import TrainConfig
from puffer_train.core import schema

# KL goes with the rate's square, so this power closes half of the gap in an iteration.
_POWER, _LARGEST_CHANGE = 0.25, 1.5
_LOWEST, _HIGHEST = 1e-3, 4.0
_KL = schema.STATISTICS.index("approx_kl")
_RATES = ("learning_rate", "vector_learning_rate")


class RateFactor(Buffers, table=schema.RATE_CONTROL):
    pass


class RateControl:
    def __init__(self, settings: Settings, group: Group) -> None:
        self._settings, self._group = settings, group
        self._device = device = arrays.device_of(settings.data)
        self.state = RateFactor.of_sizes({}, device)
        self._kernels = cuda.module("learner.cu") if cuda.serves(device) else None
        self._terms = arrays.full((2,), "float32", device)  # the target, and the first rate

    def configure(self, train: TrainConfig) -> None:
        arrays.fill(self._terms[:1], train.target_kl or 0)
        arrays.fill(self._terms[1:], train.learning_rate)

    def apply(self) -> None:
        """To the rates that the schedule has just set."""
        factor, settings = self.state.rate_factor, self._settings
        if self._kernels:
            self._kernels.launch("scale_rates", self._device, 1, 1, settings.data, factor)
            return
        for name in _RATES:
            settings[name][...] *= factor

    def observe(self, statistics: Array) -> None:
        """Of the iteration's updates. The target falls with the square of the scheduled rate."""
        factor, terms, settings = self.state.rate_factor, self._terms, self._settings
        if self._group.size > 1:
            statistics = self._group.mean_(arrays.tensor(statistics).clone())
        if self._kernels:
            given = pack(statistics, len(statistics), terms, settings.data, factor)
            limits = (_POWER, _LARGEST_CHANGE, _LOWEST, _HIGHEST)
            self._kernels.launch("hold_kl", self._device, 1, 1, given, *limits)
            return
        annealed = settings["learning_rate"] / (factor * terms[1])
        change = (terms[0] * annealed**2 / statistics[:, _KL].mean().clip(min=0)) ** _POWER
        change = arrays.namespace(change).nan_to_num(change, nan=1.0)
        change = change.clip(1 / _LARGEST_CHANGE, _LARGEST_CHANGE)
        factor[...] = (factor * change).clip(_LOWEST, _HIGHEST)
