"""RMSNorm."""

from typing import Any

import torch
from torch import Tensor

from puffer_train.ops import kernels, reference
from puffer_train.ops.checks import FLOATS, expect, leading
from puffer_train.ops.kernels import WARP, Call, blank, dense_rows, parts_of, power_of_two_above
from puffer_train.ops.library import define, or_reference

THREADS = 256
VECTORS_PER_THREAD = 2  # of a row, where a warp or less takes one
# At most this many partial sums of the weight's gradient. Being fixed, so is the order of the sum.
GPU_PARTS = 264
CPU_PARTS = 64


def _run(
    x: Tensor, weight: Tensor | None, eps: float, out: Tensor, x_gradient: Tensor | None = None
) -> Tensor | None:
    """Forward, or backward if there is an `x_gradient`. Gives the weight's partial gradients."""
    if x.is_meta or not x.numel():
        return None
    weight_gradient = weight is not None and x_gradient is not None
    width = x.shape[-1]
    rows = x.numel() // width
    if x.dim() != 2:
        x, out = x.reshape(rows, width), out.reshape(rows, width)
        x_gradient = None if x_gradient is None else x_gradient.view(rows, width)
    arrays = (dense_rows(x), dense_rows(weight), dense_rows(out))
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
            kernels.EARLY,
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


def _backward(x: Tensor, weight: Tensor | None, eps: float, upstream: Tensor) -> Any:
    x_gradient = blank(x)
    partials = _run(x, weight, eps, upstream, x_gradient)
    if weight is None:
        return x_gradient, x.new_empty(0)
    if partials is None:
        return x_gradient, weight.new_zeros(weight.shape)
    return x_gradient, kernels.sum_rows(partials, weight.dtype)


@or_reference(reference.rmsnorm)
@define(_backward, of="x weight")
def rmsnorm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """As `torch.nn.functional.rms_norm` over the last dimension. `weight` may be None."""
    expect("weight", weight, leading("x", x, "..., H", FLOATS)[-1:], FLOATS, x.device)
    out = blank(x)
    _run(x, weight, eps, out)
    return out
