"""Which keys a sweep varies, over what ranges, and on what scale the sampler sees each."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from optuna.distributions import FloatDistribution, IntDistribution

from puffer_train.config import Config, SweepRange
from puffer_train.config.config import kind_of
from puffer_train.config.sections import USUAL
from puffer_train.core.errors import UsageError

_DIGITS = 4  # finer than any sweep can tell apart, and short enough to read in best.ini


def with_ranges(config: Config) -> Config:
    """`config`, with the default ranges if it has none. All are checked."""
    if not config.sweep.ranges:
        config = replace(config, sweep=replace(config.sweep, ranges=_default_ranges(config)))
    for name, bounds in config.sweep.ranges.items():
        try:
            for value in Axis(name, bounds).ends():
                config.replace({name: value})
        except UsageError as error:
            raise UsageError(f"[sweep.{name}] cannot be searched: {error}") from None
    return config


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """A trial's config. An `auto` gamma stays so at its usual value, as other keys follow it."""
    if config.train.gamma is None and values.get("train.gamma") == USUAL["gamma"]:
        values = {**values, "train.gamma": None}
    return config.replace(values)


def _own_values(config: Config) -> dict[str, Any]:
    """A key that is searched is a number, so `auto` stands for its usual value."""
    automatic = [key for key in USUAL if getattr(config.train, key) is None]
    return config.to_flat() | {f"train.{key}": USUAL[key] for key in automatic}


def _default_ranges(config: Config) -> dict[str, SweepRange]:
    train, replay = config.train, config.train.replay_ratio
    rates = (2e-3, 0.15) if train.optimizer == "muon" else (1e-4, 0.02)
    ranges = {
        "train.learning_rate": ("log_normal", *rates),
        "train.momentum": ("logit_normal", 0.7, 0.98),
        "train.gamma": ("logit_normal", 0.9, 0.998),
        "train.gae_lambda": ("logit_normal", 0.7, 0.99),
        "train.ent_coef": ("log_normal", 2e-4, 0.05),
        "train.vf_coef": ("log_normal", 0.25, 4),
        "train.replay_ratio": ("log_normal", replay / 2, min(replay * 2, 1000)),
    }
    if train.clip_coef is not None:
        ranges["train.clip_coef"] = ("uniform", 0.1, 0.9)
    if config.sweep.target is not None:
        steps = train.total_timesteps
        ranges["train.total_timesteps"] = ("log_normal", max(1, steps // 5), steps * 2)
        for name in ("vec.total_agents", "train.minibatch_size"):
            ranges[name] = ("uniform_pow2", max(1, config[name] // 4), config[name] * 4)
    own_values, widened = _own_values(config), {}
    for name, (distribution, low, high) in ranges.items():
        own = own_values[name]
        if own > 0 and not (distribution == "logit_normal" and own == 1):
            low, high = min(low, own), max(high, own)
        widened[name] = SweepRange(distribution, float(low), float(high))
    return widened


class Axis:
    """One key. A *point* is the sampler's number for it, and a *value* the config's."""

    def __init__(self, name: str, bounds: SweepRange) -> None:
        self._bounds = bounds
        self._whole = kind_of(name).holds in (int, bool)
        self.distribution = _distribution(bounds)

    def value(self, point: float) -> float:
        bounds = self._bounds
        if bounds.distribution == "int_uniform":
            return int(point)
        if bounds.distribution == "uniform_pow2":
            return 2 ** int(point)
        if self._whole:
            return round(point)
        if bounds.distribution == "uniform":  # digits of the range's width, which may be narrow
            width = bounds.max - bounds.min
            value = round(point, _DIGITS - math.ceil(math.log10(width))) if width else point
        else:
            value = float(f"{point:.{_DIGITS}g}")
        if bounds.distribution == "logit_normal":
            value = round(1 - value, 15)
        return min(max(value, bounds.min), bounds.max)

    def point(self, value: float) -> float:
        """The nearest to `value` within the range."""
        bounds, distribution = self._bounds, self.distribution
        value = min(max(value, bounds.min), bounds.max)
        if bounds.distribution == "logit_normal":
            value = 1 - value
        elif bounds.distribution == "uniform_pow2":
            value = math.log2(value)
        if isinstance(distribution, IntDistribution):
            value = round(value)
        return min(max(value, distribution.low), distribution.high)

    def ends(self) -> tuple[float, float]:
        return self.value(self.distribution.low), self.value(self.distribution.high)


def _distribution(bounds: SweepRange) -> FloatDistribution | IntDistribution:
    name, low, high = bounds.distribution, bounds.min, bounds.max
    if name in ("log_normal", "uniform_pow2") and low <= 0:
        raise UsageError(f"{name} needs a min above 0. Raise it, or choose uniform.")
    if name == "logit_normal":
        if low < 0 or high >= 1:
            raise UsageError("logit_normal needs a range from 0 to below 1, such as 0.9 to 0.999.")
        return FloatDistribution(1 - high, 1 - low, log=True)
    if name in ("uniform", "log_normal"):
        return FloatDistribution(low, high, log=name == "log_normal")
    if name == "uniform_pow2":
        low, high = math.log2(low), math.log2(high)
    if math.ceil(low) > math.floor(high):
        missing = "power of two" if name == "uniform_pow2" else "whole number"
        raise UsageError(f"there is no {missing} from {bounds.min:g} to {bounds.max:g}.")
    return IntDistribution(math.ceil(low), math.floor(high))


def own_points(config: Config, axes: Mapping[str, Axis]) -> dict[str, float]:
    """Where the config itself lies, for the keys that it gives a number."""
    own = _own_values(config)
    numbers = [name for name in axes if isinstance(own.get(name), int | float)]
    return {name: axes[name].point(own[name]) for name in numbers}
