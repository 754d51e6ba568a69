"""Advantages by GAE or V-trace."""

from collections.abc import Sequence

import torch
from torch import Tensor

from puffer_train.ops import kernels
from puffer_train.ops.checks import FLAGS, FLOATS, expect, expect_scalar, leading
from puffer_train.ops.kernels import WARP, Call, dense_rows, parts_of
from puffer_train.ops.library import define, or_reference, without_gradient

_SETTINGS = ("gamma", "gae_lambda", "rho_clip", "c_clip")
_ROWS_PER_BLOCK = 4


@or_reference
def advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    ended: Tensor,
    *,
    gamma: float | Tensor,
    gae_lambda: float | Tensor,
    ratios: Tensor | None = None,
    rho_clip: float | Tensor = 1.0,
    c_clip: float | Tensor = 1.0,
) -> Tensor:
    """Float32 GAE on (B, T), or V-trace when given `ratios`. It has no gradient.

    Each of the four numbers may be a tensor on the device, which a CUDA graph reads at each replay.
    """
    settings = (gamma, gae_lambda, rho_clip, c_clip)
    numbers = [0.0 if isinstance(x, Tensor) else float(x) for x in settings]
    tensors = [x if isinstance(x, Tensor) else None for x in settings]
    result: Tensor = _advantages(rewards, values, next_values, ended, ratios, numbers, *tensors)
    return result


def _result(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    ended: Tensor,
    ratios: Tensor | None,
    numbers: Sequence[float],
    *settings: Tensor | None,
) -> Tensor:
    shape, device = leading("rewards", rewards, "B, T", FLOATS), rewards.device
    expect("values", values, shape, FLOATS, device)
    expect("next_values", next_values, shape, FLOATS, device)
    expect("ended", ended, shape, FLAGS, device)
    expect("ratios", ratios, shape, FLOATS, device)
    for name, setting in zip(_SETTINGS, settings, strict=True):
        expect_scalar(name, setting, (*FLOATS, torch.float64), device)
    return rewards.new_empty(shape, dtype=torch.float32)


def _run(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    ended: Tensor,
    ratios: Tensor | None,
    numbers: Sequence[float],
    *settings: Tensor | None,
) -> Tensor:
    inputs = (rewards, values, next_values, ended, ratios)
    out = _result(*inputs, numbers, *settings)
    rows = [None if x is None else dense_rows(x) for x in inputs]
    call = Call((*rows, out, *settings), out.shape, numbers)
    if kernels.uses_cuda(out):
        blocks = parts_of(out.shape[0], _ROWS_PER_BLOCK)
        call.on_cuda("advantages", blocks, _ROWS_PER_BLOCK * WARP, PT_TYPES=call.types)
    else:
        call.on_cpu("advantages")
    return out


_advantages = define(
    "advantages(Tensor rewards, Tensor values, Tensor next_values, Tensor ended, Tensor? ratios,"
    " float[] numbers, Tensor? gamma, Tensor? gae_lambda, Tensor? rho_clip, Tensor? c_clip)"
    " -> Tensor",
    _run,
    _result,
)
without_gradient(_advantages)
