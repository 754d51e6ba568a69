"""Scales observations by what they have shown so far."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from puffer_train.backend import cpu
from puffer_train.backend.group import Group
from puffer_train.policy import cuda_statistics

LIMIT = 5.0
WILD = 10.0  # deviations from the mean: a value beyond them counts as if it lay there
MOST_WILD = 0.1  # with a larger share of a rollout so far out, the feature has really moved


class ObservationScaler(nn.Module):
    """clamp((x - center) * scale, ±limit), each of them a float32 number per feature."""

    center: Tensor
    scale: Tensor
    limit: Tensor
    adapts: Tensor
    largest: Tensor
    moments: Tensor

    def __init__(self, kind: str | None, scaled: np.ndarray) -> None:
        """`scaled` is false for the features that pass as they are, such as one-hot ones."""
        super().__init__()
        self.kind = kind
        adapts = torch.from_numpy(np.array(scaled, dtype=bool)) & (kind is not None)
        self._has_work = bool(adapts.any())
        self.register_buffer("center", torch.zeros(len(adapts)))
        self.register_buffer("scale", torch.ones(len(adapts)))
        self.register_buffer("limit", torch.where(adapts, LIMIT, math.inf), persistent=False)
        self.register_buffer("adapts", adapts, persistent=False)
        if kind == "range":
            self.register_buffer("largest", torch.zeros(len(adapts)))
        elif kind == "standard":
            self.register_buffer("moments", torch.zeros(3, len(adapts), dtype=torch.float64))

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.center) * self.scale).clamp(-self.limit, self.limit)

    def observe(self, features: Tensor, valid: Tensor | None, group: Group) -> None:
        """Take in a rollout's (N, T, F) features, without waiting for the device."""
        if self.kind == "range":
            self.observe_magnitudes(largest_magnitudes(features), group)
        elif self.kind == "standard" and self._has_work:
            self._observe_moments(features, valid, group)

    def observe_magnitudes(self, magnitudes: Tensor, group: Group) -> None:
        """`range` scaling, from each feature's largest magnitude in a rollout."""
        torch.maximum(self.largest, group.max_(magnitudes * self.adapts), out=self.largest)
        torch.nan_to_num(self.largest.reciprocal(), nan=1.0, posinf=1.0, out=self.scale)

    def _observe_moments(self, features: Tensor, valid: Tensor | None, group: Group) -> None:
        """Running moments, in which a few wild values cannot drown all the others for good."""
        if cuda_statistics.serves(features):
            state = (self.adapts, self.moments, self.center, self.scale)
            cuda_statistics.observe_features(features, valid, group, (WILD, MOST_WILD), state)
            return
        endless = torch.full_like(self.moments[0], math.inf)
        own = group.sum_(zone_moments(features, valid, -endless, endless)[1])
        known = _mean_and_deviation(self.moments)[1] > 0
        mean, deviation = _mean_and_deviation(torch.where(known, self.moments, own))
        low, high = mean - WILD * deviation, mean + WILD * deviation
        below, inside, above = group.sum_(zone_moments(features, valid, low, high))
        wild = (deviation > 0) & (below[0] + above[0] <= MOST_WILD * own[0])
        clipped = below[0] * _powers(low) + above[0] * _powers(high)
        # A deviation from this rollout alone is itself inflated by them, so they are left out.
        self.moments += inside + torch.where(wild, clipped * known, below + above)

        mean, deviation = _mean_and_deviation(self.moments)
        self.center.copy_(mean * self.adapts)
        self.scale.copy_(torch.where(self.adapts & (deviation > 0), deviation.reciprocal(), 1.0))


def _powers(value: Tensor) -> Tensor:
    """(3, F): what one value adds to each feature's count, sum and sum of squares."""
    return torch.stack([torch.ones_like(value), value, value.square()])


def _mean_and_deviation(moments: Tensor) -> tuple[Tensor, Tensor]:
    """A deviation that float32 could not resolve, or not invert, is 0."""
    mean, square = moments[1:] / moments[0].clamp(min=1)
    deviation = (square - mean.square()).clamp(min=0).sqrt()
    return mean, deviation * (deviation > (1e-6 * mean.abs()).clamp(min=1e-30))


def largest_magnitudes(features: Tensor) -> Tensor:
    """(F,)."""
    if not _has_kernel(features):
        # In two stages, as one long reduction to a few columns leaves most of a GPU idle.
        return torch.maximum(-features.amin(1).amin(0), features.amax(1).amax(0))
    agents, horizon, size = features.shape
    out = features.new_empty(size)
    cpu.kernel("largest_magnitudes")(features, agents * horizon, size, out)
    return out


def zone_moments(features: Tensor, valid: Tensor | None, low: Tensor, high: Tensor) -> Tensor:
    """(3, 3, F) float64: for the valid values below `low`, between the two and above `high`, their
    count, sum and sum of squares. `valid` is (N, T) bool, and the bounds are (F,)."""
    agents, horizon, size = features.shape
    low, high = (bound.double().expand(size).contiguous() for bound in (low, high))
    if not _has_kernel(features):
        rows = features.flatten(0, 1).double()
        below, above = rows < low, rows > high
        zones = torch.stack([below, ~(below | above), above])
        zones = zones if valid is None else zones & valid.reshape(-1, 1)
        values = zones * rows
        return torch.stack([zones.sum(1).double(), values.sum(1), (values * rows).sum(1)], dim=1)
    valid = None if valid is None else valid.bool().expand(agents, horizon).contiguous()
    out = low.new_empty(3, 3, size)
    cpu.kernel("zone_moments")(features, valid, agents * horizon, size, low, high, out)
    return out


def _has_kernel(features: Tensor) -> bool:
    plain = features.is_cpu and features.dtype == torch.float32 and features.is_contiguous()
    return plain and cpu.unavailable() is None
