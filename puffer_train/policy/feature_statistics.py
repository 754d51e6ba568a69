"""Statistics of each of a rollout's (N, T, F) features.

In PyTorch they would cost a CPU as much as the fused engine's whole iteration, so it has kernels.
"""

import torch
from torch import Tensor

from puffer_train.backend import cpu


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
