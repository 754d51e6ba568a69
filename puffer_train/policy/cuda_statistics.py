"""The scalers' and the learner's statistics on a GPU, in a few kernels each.

Their definitions in PyTorch take 150 small ones, which is longer than a fused iteration's updates.
"""

from ctypes import c_double

import torch
from torch import Tensor

from puffer_train.backend import cuda
from puffer_train.backend.group import Group
from puffer_train.ops.kernels import WARP, parts_of, power_of_two_above

_THREADS = 256  # kThreads
_MOST_BLOCKS = 528  # fixed, and so is the order of a sum


def serves(values: Tensor) -> bool:
    """A GPU without kernels is left to PyTorch, so that the reference engine runs on it."""
    return values.is_cuda and values.dtype == torch.float32 and not cuda.unavailable(values.device)


def observe_features(
    features: Tensor,
    valid: Tensor | None,
    group: Group,
    limits: tuple[float, float],
    state: tuple[Tensor, Tensor, Tensor, Tensor],
) -> None:
    """`standard` scaling's update. `limits` are WILD and MOST_WILD, and `state` is the scaler's
    `adapts`, `moments`, `center` and `scale`."""
    rows, (wild, most_wild) = features.flatten(0, 1).contiguous(), map(c_double, limits)
    own = group.sum_(_moments(rows, valid))
    zones = group.sum_(_moments(rows, valid, (state[1], own, wild)))
    columns = rows.shape[1]
    _launch("update_features", columns, own, zones, columns, wild, most_wild, *state)


def observe_returns(
    rewards: Tensor,
    resets: Tensor,
    valid: Tensor,
    gamma: Tensor,
    group: Group,
    state: tuple[Tensor, Tensor, Tensor],
) -> None:
    """The reward scaler's update. `state` is its `running_returns`, `moments` and `scale`."""
    returns, inputs = rewards.new_empty(rewards.shape), (rewards.contiguous(), resets.contiguous())
    _launch("discount_past", len(rewards), *inputs, *rewards.shape, gamma, state[0], returns)
    own = group.sum_(_moments(returns.view(-1, 1), valid))
    _launch("update_reward_scale", 1, own, *state[1:])


def mean_and_deviation(values: Tensor, valid: Tensor, group: Group) -> Tensor:
    """(2,) float32, of the valid ones among (N, T) values."""
    out = values.new_empty(2)
    own = group.sum_(_moments(values.contiguous().view(-1, 1), valid))
    _launch("mean_and_deviation", 1, own, out)
    return out


def _moments(
    x: Tensor, valid: Tensor | None, zones: tuple[Tensor, Tensor, c_double] | None = None
) -> Tensor:
    """Each column's count, sum and sum of squares: (3, columns), or by zone (9, columns)."""
    rows, columns = x.shape
    lanes = min(power_of_two_above(columns), WARP)
    tiles = parts_of(columns, lanes)
    parts = max(1, min(_MOST_BLOCKS // tiles, parts_of(rows * lanes, 8 * _THREADS)))
    out = x.new_empty((9 if zones else 3, columns), dtype=torch.float64)
    partials = out.new_empty((parts, *out.shape))
    flags, bounds = None if valid is None else valid.contiguous(), zones or (None, None, c_double())
    arguments = (x, flags, rows, columns, lanes, *bounds, partials)
    cuda.module("statistics.cu").launch(
        "partial_moments", x.device, (tiles, parts), _THREADS, *arguments
    )
    _launch("add_partials", out.numel() * WARP, partials, parts, out.numel(), out)
    return out


def _launch(kernel: str, threads: int, first: Tensor, *others: object) -> None:
    block = min(threads, 2 * WARP)
    module = cuda.module("statistics.cu")
    module.launch(kernel, first.device, parts_of(threads, block), block, first, *others)
