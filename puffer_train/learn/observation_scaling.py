"""Adapts a policy's scaling of observations to what they have shown so far."""

import math
from ctypes import c_double

import numpy as np

from puffer_train.backend import arrays, cpu, cuda
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Rollout
from puffer_train.backend.group import Group
from puffer_train.learn import moments
from puffer_train.policy.initial import Scaling

WILD = 10.0  # deviations from the mean: a value beyond them counts as if it lay there
MOST_WILD = 0.1  # with a larger share of a rollout so far out, the feature has really moved


class ObservationStatistics:
    def __init__(self, scaling: Scaling, rows: int, group: Group) -> None:
        """`rows` is the size of a rollout."""
        self._scaling, self._rows, self._group = scaling, rows, group
        self._device, self._columns = arrays.device_of(scaling.scale), len(scaling.scale)
        self._has_work = bool(arrays.on_host(scaling.adapts).any())
        self._on_gpu = self._has_work and cuda.serves(self._device)
        if self._on_gpu and scaling.largest is not None:
            self._magnitudes = arrays.full((self._columns,), "float32", self._device)
        elif self._on_gpu:
            self._own = moments.CudaMoments(rows, self._columns, self._device)
            self._zones = moments.CudaMoments(rows, self._columns, self._device, zoned=True)

    def observe(self, rollout: Rollout, valid: Array | None) -> None:
        """Take in a rollout's features, without waiting for the device."""
        if self._has_work and self._scaling.largest is not None:
            (self._launch_range if self._on_gpu else self._range)(rollout)
        elif self._has_work:
            (self._launch_standard if self._on_gpu else self._standard)(rollout.features, valid)

    def _range(self, rollout: Rollout) -> None:
        scaling, xp = self._scaling, arrays.namespace(rollout.features)
        seen = self._group.max_(xp.where(scaling.adapts, largest_magnitudes(rollout.features), 0))
        scaling.largest[...] = xp.maximum(scaling.largest, seen)
        scaling.scale[...] = xp.nan_to_num(1 / scaling.largest, nan=1.0, posinf=1.0)

    def _launch_range(self, rollout: Rollout) -> None:
        scaling, device, columns, seen = (
            self._scaling,
            self._device,
            self._columns,
            rollout.magnitudes,
        )
        if seen is None:
            seen, (grid, lanes) = self._magnitudes, moments.column_grid(self._rows, columns)
            arguments = (rollout.features, self._rows, columns, lanes, seen)
            module = cuda.module("statistics.cu")
            module.launch("largest_magnitudes", device, grid, moments.THREADS, *arguments)
        state = (scaling.adapts, scaling.largest, scaling.scale)
        moments.launch("update_range", columns, device, self._group.max_(seen), columns, *state)

    def _standard(self, features: Array, valid: Array | None) -> None:
        """Running moments, in which a few wild values cannot drown all the others for good."""
        scaling, group, xp = self._scaling, self._group, arrays.namespace(features)
        endless = xp.full_like(scaling.moments[0], math.inf)
        own = group.sum_(zone_moments(features, valid, -endless, endless)[1])
        known = _mean_and_deviation(scaling.moments)[1] > 0
        mean, deviation = _mean_and_deviation(xp.where(known, scaling.moments, own))
        low, high = mean - WILD * deviation, mean + WILD * deviation
        below, inside, above = group.sum_(zone_moments(features, valid, low, high))
        wild = (deviation > 0) & (below[0] + above[0] <= MOST_WILD * own[0])
        clipped = below[0] * _powers(low) + above[0] * _powers(high)
        # A deviation from this rollout alone is itself inflated by them, so they are left out.
        scaling.moments += inside + xp.where(wild, clipped * known, below + above)

        mean, deviation = _mean_and_deviation(scaling.moments)
        scaling.center[...] = mean * scaling.adapts
        scaling.scale[...] = xp.where(scaling.adapts & (deviation > 0), 1 / deviation, 1.0)

    def _launch_standard(self, features: Array, valid: Array | None) -> None:
        scaling, columns = self._scaling, self._columns
        own = self._own(features, valid, self._group)
        zones = self._zones(features, valid, self._group, (scaling.moments, own, WILD))
        limits = c_double(WILD), c_double(MOST_WILD)
        state = (scaling.adapts, scaling.moments, scaling.center, scaling.scale)
        moments.launch(
            "update_features", columns, self._device, own, zones, columns, *limits, *state
        )


def _powers(value: Array) -> Array:
    """(3, F): what one value adds to each feature's count, sum and sum of squares."""
    xp = arrays.namespace(value)
    return xp.stack([xp.ones_like(value), value, value * value])


def _mean_and_deviation(sums: Array) -> tuple[Array, Array]:
    """A deviation that float32 could not resolve, or not invert, is 0."""
    (mean,), (square,) = moments.mean_and_square(sums)
    deviation = (square - mean * mean).clip(min=0) ** 0.5
    return mean, deviation * (deviation > (1e-6 * abs(mean)).clip(min=1e-30))


def largest_magnitudes(features: Array) -> Array:
    """(F,), of (N, T, F)."""
    agents, horizon, size = features.shape
    if not _has_kernel(features):
        xp = arrays.namespace(features)
        # In two stages, as one long reduction to a few columns leaves most of a GPU idle.
        return xp.maximum(-xp.amin(xp.amin(features, 1), 0), xp.amax(xp.amax(features, 1), 0))
    out = np.empty(size, np.float32)
    cpu.kernel("largest_magnitudes")(features, agents * horizon, size, out)
    return out


def zone_moments(features: Array, valid: Array | None, low: Array, high: Array) -> Array:
    """(3, 3, F) float64: for the valid values below `low`, between the two and above `high`, their
    count, sum and sum of squares. `valid` is (N, T) bool, and the bounds are (F,) float64."""
    agents, horizon, size = features.shape
    if not _has_kernel(features):
        xp = arrays.namespace(features)
        rows = xp.asarray(features.reshape(-1, size), dtype=xp.float64)
        below, above = rows < low, rows > high
        zones = xp.stack([below, ~(below | above), above])
        zones = zones if valid is None else zones & valid.reshape(-1, 1)
        values = zones * rows
        return xp.stack([zones.sum(1, dtype=xp.float64), values.sum(1), (values * rows).sum(1)], 1)
    out = np.empty((3, 3, size))
    cpu.kernel("zone_moments")(features, valid, agents * horizon, size, low, high, out)
    return out


def _has_kernel(features: Array) -> bool:
    plain = isinstance(features, np.ndarray) and features.dtype == np.float32
    return plain and features.flags.c_contiguous and cpu.unavailable() is None
