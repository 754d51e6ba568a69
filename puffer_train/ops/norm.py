"""RMSNorm."""

from typing import Any

import torch
from torch import Tensor

from puffer_train.ops import kernels
from puffer_train.ops.kernels import WARP, Call, dense_rows, parts_of, power_of_two_above
from puffer_train.ops.library import FLOATS, define, expect, leading, or_reference, with_gradient

THREADS = 256
VECTORS_PER_THREAD = 2  # of a row, where a warp or less takes one
# At most this many partial sums of the weight's gradient. Being fixed, so is the order of the sum.
GPU_PARTS = 264
CPU_PARTS = 64


@or_reference
def rmsnorm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """As `torch.nn.functional.rms_norm` over the last dimension. `weight` may be None."""
    out: Tensor = _forward(x, weight, eps)
    return out


def _result(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    shape = leading("x", x, "..., H", FLOATS)
    expect("weight", weight, shape[-1:], FLOATS, x.device)
    return x.new_empty(shape)


def _run(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    out: Tensor,
    x_gradient: Tensor | None = None,
    weight_gradient: bool = False,
) -> Tensor | None:
    """Forward, or backward if there is an `x_gradient`. Gives the weight's partial gradients."""
    width = x.shape[-1]
    rows = x.numel() // width
    if x.dim() != 2:
        x, out = x.reshape(rows, width), out.reshape(rows, width)
        x_gradient = None if x_gradient is None else x_gradient.view(rows, width)
    arrays = (dense_rows(x), None if weight is None else dense_rows(weight), dense_rows(out))
    on_gpu = kernels.uses_cuda(x)
    if on_gpu:
        vector = kernels.vector_width(16 // x.element_size(), width, arrays)
        vectors = width // vector
        team = min(power_of_two_above(parts_of(vectors, VECTORS_PER_THREAD)), WARP)
        team = team if vectors <= 4 * WARP else THREADS
        parts = parts_of(rows, THREADS // team)
        parts = min(parts, GPU_PARTS) if weight_gradient else parts
    else:
        parts = min(rows, CPU_PARTS, parts_of(rows * width, 16384))
    partials = x.new_empty((parts, width), dtype=torch.float32) if weight_gradient else None
    call = Call((*arrays, x_gradient, partials), (rows, width, parts), (eps,))
    if on_gpu:
        call.on_cuda(
            "rmsnorm",
            parts,
            THREADS,
            PT_BACKWARD=int(x_gradient is not None),
            PT_TYPES=call.types,
            PT_WIDTH=width,
            PT_VECTOR=vector,
            PT_TEAM=team,
            PT_THREADS=THREADS,
        )
    else:
        call.on_cpu("rmsnorm_forward" if x_gradient is None else "rmsnorm_backward")
    return partials


def _run_forward(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    out = _result(x, weight, eps)
    if out.numel():
        _run(x, weight, eps, out)
    return out


def _gradients(x: Tensor, weight: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(0) if weight is None else weight.new_zeros(x.shape[-1])


def _run_backward(
    x: Tensor, weight: Tensor | None, eps: float, upstream: Tensor
) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return _gradients(x, weight)
    x_gradient = x.new_empty(x.shape)
    partials = _run(x, weight, eps, upstream, x_gradient, weight is not None)
    if weight is None or partials is None:
        return x_gradient, x.new_empty(0)
    return x_gradient, kernels.sum_rows(partials, weight.dtype)


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def _gradient(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    x, weight = ctx.saved_tensors
    x_gradient, weight_gradient = _backward(x, weight, ctx.eps, upstream)
    return x_gradient, None if weight is None else weight_gradient, None


_forward = define("rmsnorm(Tensor x, Tensor? weight, float eps) -> Tensor", _run_forward, _result)
_backward = define(
    "_rmsnorm_backward(Tensor x, Tensor? weight, float eps, Tensor upstream) -> (Tensor, Tensor)",
    _run_backward,
    _gradients,
)
with_gradient(_forward, _keep, _gradient)
