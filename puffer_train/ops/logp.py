"""Log-probabilities of given targets among very many, whose bits do not depend on the batch."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from puffer_train.core.errors import UsageError
from puffer_train.ops import kernels, reference
from puffer_train.ops.checks import INDICES, LOGITS, expect, leading
from puffer_train.ops.kernels import WARP, Call, blank, parts_of, power_of_two_above
from puffer_train.ops.library import define, or_reference

# The most threads on a row, and the 16-byte loads that each has in flight.
FORWARD_THREADS, FORWARD_LOADS = 512, 4
BACKWARD_THREADS, BACKWARD_LOADS = 256, 4
_INTEGERS = (*INDICES, torch.int16, torch.int8, torch.uint8)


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
    logits, targets, *others = tensors
    if logits.is_meta:
        return
    backward = len(tensors) == 5
    targets = targets if targets.dtype in INDICES else targets.long()
    for plane in _planes([logits, targets, *others]):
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
        threads = min(max(power_of_two_above(wanted), WARP), most)
        call.on_cuda(
            "logp",
            outer * inner * (parts_of(wanted, threads) if backward else 1),
            threads,
            PT_BACKWARD=int(backward),
            PT_TYPES=call.types,
            PT_THREADS=threads,
            PT_LOADS=loads,
        )


def _backward(*arguments: Any) -> Tensor:
    logits, target_ids, ignore_index, _, summaries, upstream = arguments
    gradient = blank(logits)
    _run((logits, target_ids, upstream, summaries, gradient), ignore_index)
    return gradient


@or_reference(reference.batch_invariant_logp)
@define(_backward, of="logits")
def batch_invariant_logp(
    logits: Tensor, target_ids: Tensor, ignore_index: int = -100, validate: bool = True
) -> tuple[Tensor, Tensor]:
    """The float32 log-probability of each row's target, for `logits` of (..., V).

    A row's result and gradient have the same bits in any batch. Rows whose target is
    `ignore_index` give 0 and no gradient. A target out of range is an error; it gives NaN with
    `validate=False`, which saves waiting for a GPU, and inside a CUDA graph.
    """
    *rows, vocabulary = leading("logits", logits, "..., V", LOGITS)
    if vocabulary == 0:
        raise UsageError("logits must have at least one column, but V is 0")
    expect("target_ids", target_ids, tuple(rows), _INTEGERS, logits.device)
    if validate and kernels.can_read(logits):
        wide = target_ids.long()
        wrong = (wide.clamp(0, vocabulary - 1) != wide) & (wide != ignore_index)
        if wrong.any():
            raise UsageError(
                f"target_ids holds {int(wide[wrong][0])}, which is neither in 0 to "
                f"{vocabulary - 1} nor the ignore_index {ignore_index}"
            )
    result = logits.new_empty(rows, dtype=torch.float32)
    summaries = result.new_empty((*rows, 2))
    _run((logits, target_ids, result, summaries), ignore_index)
    return result, summaries
