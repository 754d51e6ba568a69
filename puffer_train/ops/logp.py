"""Log-probabilities of given targets among very many, whose bits do not depend on the batch."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from puffer_train.core.errors import UsageError
from puffer_train.ops import kernels
from puffer_train.ops.kernels import Call, parts_of, power_of_two_above
from puffer_train.ops.library import (
    INDICES,
    LOGITS,
    define,
    expect,
    leading,
    or_reference,
    with_gradient,
)

# The most threads on a row, and the 16-byte loads that each has in flight.
FORWARD_THREADS, FORWARD_LOADS = 512, 4
BACKWARD_THREADS, BACKWARD_LOADS = 256, 4
_INTEGERS = (*INDICES, torch.int16, torch.int8, torch.uint8)


@or_reference
def batch_invariant_logp(
    logits: Tensor, target_ids: Tensor, ignore_index: int = -100, validate: bool = True
) -> Tensor:
    """The float32 log-probability of each row's target, for `logits` of (..., V).

    A row's result and gradient have the same bits in any batch. Rows whose target is
    `ignore_index` give 0 and no gradient. A target out of range is an error; it gives NaN with
    `validate=False`, which saves waiting for a GPU, and inside a CUDA graph.
    """
    result: Tensor = _forward(logits, target_ids, ignore_index, validate)[0]
    return result


def _results(logits: Tensor, target_ids: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    *rows, vocabulary = leading("logits", logits, "..., V", LOGITS)
    if vocabulary == 0:
        raise UsageError("logits must have at least one column, but V is 0")
    expect("target_ids", target_ids, tuple(rows), _INTEGERS, logits.device)
    result = logits.new_empty(rows, dtype=torch.float32)
    return result, result.new_empty((*rows, 2))


def _planes(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Views with two leading dimensions that cover the tensors. The logits are never copied."""
    logits = tensors[0]
    dimensions = logits.dim() - 1
    if dimensions == 2:
        yield tensors
    elif dimensions < 2 or logits.is_contiguous():
        rows = logits.numel() // logits.shape[-1]
        yield [x.reshape(1, rows, *x.shape[dimensions:]) for x in tensors]
    else:
        for index in range(logits.shape[0]):
            yield from _planes([x[index] for x in tensors])


def _run(tensors: Sequence[Tensor], ignore_index: int) -> None:
    """`tensors` are those of `struct LogpArguments`, without the gradient if forward."""
    backward = len(tensors) == 5
    for plane in _planes(tensors):
        logits = plane[0]
        outer, inner, vocabulary = logits.shape
        call = Call((*plane, None)[:5], (outer, inner, vocabulary, ignore_index))
        if not kernels.uses_cuda(logits):
            call.on_cpu("logp_backward" if backward else "logp_forward")
            continue
        most, loads = (
            (BACKWARD_THREADS, BACKWARD_LOADS) if backward else (FORWARD_THREADS, FORWARD_LOADS)
        )
        # Set by V and the type alone, as the order of a row's sum follows from it.
        wanted = parts_of(vocabulary * logits.element_size() + 16, 16 * loads)
        threads = min(max(power_of_two_above(wanted), kernels.WARP), most)
        call.on_cuda(
            "logp",
            outer * inner * (parts_of(wanted, threads) if backward else 1),
            threads,
            PT_BACKWARD=int(backward),
            PT_TYPES=call.types,
            PT_THREADS=threads,
            PT_LOADS=loads,
        )


def _indices(target_ids: Tensor) -> Tensor:
    return target_ids if target_ids.dtype in INDICES else target_ids.long()


def _run_forward(
    logits: Tensor, target_ids: Tensor, ignore_index: int, validate: bool
) -> tuple[Tensor, Tensor]:
    results = _results(logits, target_ids)
    targets, vocabulary = _indices(target_ids), logits.shape[-1]
    if validate and not kernels.is_capturing(logits):
        wide = targets.long()
        wrong = (wide.clamp(0, vocabulary - 1) != wide) & (wide != ignore_index)
        if wrong.any():
            raise UsageError(
                f"target_ids holds {int(wide[wrong][0])}, which is neither in 0 to "
                f"{vocabulary - 1} nor the ignore_index {ignore_index}"
            )
    _run((logits, targets, *results), ignore_index)
    return results


def _run_backward(
    logits: Tensor, target_ids: Tensor, summaries: Tensor, ignore_index: int, upstream: Tensor
) -> Tensor:
    gradient = logits.new_empty(logits.shape)
    _run((logits, _indices(target_ids), upstream, summaries, gradient), ignore_index)
    return gradient


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    logits, target_ids, ctx.ignore_index, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(logits, target_ids, output[1])


def _gradient(ctx: Any, upstream: Tensor, _: None) -> tuple[Any, ...]:
    return _backward(*ctx.saved_tensors, ctx.ignore_index, upstream), None, None, None


_forward = define(
    "batch_invariant_logp(Tensor logits, Tensor target_ids, SymInt ignore_index, bool validate)"
    " -> (Tensor, Tensor)",
    _run_forward,
    _results,
)
_backward = define(
    "_batch_invariant_logp_backward(Tensor logits, Tensor target_ids, Tensor summaries,"
    " SymInt ignore_index, Tensor upstream) -> Tensor",
    _run_backward,
    lambda logits, *_: logits.new_empty(logits.shape),
)
with_gradient(_forward, _keep, _gradient)
