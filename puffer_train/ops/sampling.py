"""The layout of a policy's head, and drawing actions from it."""

import ctypes
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from puffer_train.core.errors import UsageError
from puffer_train.ops import kernels, reference
from puffer_train.ops.checks import (
    FLAGS,
    INDICES,
    LOGITS,
    expect,
    expect_scalar,
    expect_writable,
    leading,
)
from puffer_train.ops.kernels import WARP, Call, dense_rows, parts_of, power_of_two_above
from puffer_train.ops.library import define, or_reference

ACTIONS = (torch.float32, torch.float64, *INDICES)
_MOST_ACTIONS = 2**24  # an index passes through float32

THREADS = 128
# The GPU's last block advances the offset, and learns that it is the last from a counter. Each
# offset has its own, so that samplers on different streams do not meet.
_TICKETS = 16384  # kTickets in csrc/cuda/sampling.cu
_tickets: dict[int, int] = {}


def is_wide(heads: Sequence[int]) -> bool:
    """Whether a team spreads over each row. Otherwise a thread or a lane has a row to itself."""
    return any(size > 32 for size in heads)


def present(masks: Tensor | None) -> Tensor | None:
    """A mask with no columns stands for none."""
    return None if masks is None or masks.shape[-1:] == (0,) else masks


def check_heads(
    head: Tensor,
    actions: Tensor,
    heads: Sequence[int],
    log_std: Tensor | None,
    masks: Tensor | None,
) -> None:
    *rows, size = head.shape
    logits, device = sum(heads), head.device
    if size == 0 or not all(0 < count <= _MOST_ACTIONS for count in heads):
        raise UsageError(f"heads must each have 1 to 2**24 logits, not {list(heads)}")
    continuous = size - logits
    if continuous < 0 or (continuous and log_std is None):
        raise UsageError(
            f"heads {list(heads)} take {logits} logits, but head has {size} columns. "
            "Any beyond the logits are means, and need log_std."
        )
    expect("log_std", log_std, (continuous,), LOGITS, device)
    expect("masks", masks, (*rows, logits), FLAGS, device)
    width = len(heads) + continuous
    shape = (*rows,) if width == 1 and actions.dim() == len(rows) else (*rows, width)
    expect("actions", actions, shape, ACTIONS[:2] if continuous else ACTIONS, device)


class Heads:
    """What the kernels are told about one layout."""

    def __init__(self, sizes: tuple[int, ...], head_size: int) -> None:
        self._sizes = (ctypes.c_int * len(sizes))(*sizes)
        self.wide = is_wide(sizes)
        self.continuous = head_size - sum(sizes)
        # `struct ActionCounts`
        self.counts = (ctypes.addressof(self._sizes), len(sizes), sum(sizes), self.continuous)
        self.constants: dict[str, int | str] = {
            "PT_LAYOUT": ",".join(map(str, (self.continuous, *sizes))),
            # Loads that each thread of a wide head has in flight; 0 for narrow ones.
            "PT_BATCH": min(power_of_two_above(parts_of(max(sizes), WARP)), 16) if self.wide else 0,
        }


describe_heads = cache(Heads)


@or_reference(reference.sample_logits)
def sample_logits(
    logits: Tensor,
    value: Tensor,
    actions: Tensor,
    logprobs: Tensor,
    value_out: Tensor,
    seed: int,
    offset: Tensor,
    *,
    first_row: int = 0,
) -> None:
    """Draw an action from each row of `logits` (B, A), into `actions` (B,).

    Also writes its log-probability and a copy of `value`, and adds 1 to the int64 `offset`. A draw
    depends on `seed`, `first_row` + the row, and `offset` alone.
    """
    heads = [leading("logits", logits, "B, A", LOGITS)[1]]
    outputs = (actions, logprobs, value_out)
    _sample(logits, value, *outputs, _signed(seed), offset, heads, None, None, first_row, False)


@or_reference(reference.sample_actions)
def sample_actions(
    head: Tensor,
    value: Tensor,
    actions: Tensor,
    logprobs: Tensor,
    value_out: Tensor,
    seed: int,
    offset: Tensor,
    *,
    heads: Sequence[int],
    log_std: Tensor | None = None,
    masks: Tensor | None = None,
    first_row: int = 0,
    greedy: bool = False,
) -> None:
    """`sample_logits` for several heads, masks and Gaussian values.

    A row of `head` is the logits of heads of the sizes `heads`, then C means. A row of `actions` is
    an index for each head, then C values. `masks` is true for each legal logit.
    """
    outputs, layout = (actions, logprobs, value_out), (heads, log_std, present(masks))
    _sample(head, value, *outputs, _signed(seed), offset, *layout, first_row, greedy)


def _signed(seed: int) -> int:
    return seed - 2**64 if seed >= 2**63 else seed


@define(mutates="actions logprobs value_out offset")
def _sample(
    head: Tensor,
    value: Tensor,
    actions: Tensor,
    logprobs: Tensor,
    value_out: Tensor,
    seed: int,
    offset: Tensor,
    heads: Sequence[int],
    log_std: Tensor | None,
    masks: Tensor | None,
    first_row: int,
    greedy: bool,
) -> None:
    rows, device = leading("head", head, "B, A", LOGITS)[0], head.device
    check_heads(head, actions, heads, log_std, masks)
    for name, column in (("value", value), ("logprobs", logprobs), ("value_out", value_out)):
        expect(name, column, (rows, 1) if column.dim() == 2 else (rows,), LOGITS, device)
    expect_writable("actions", actions)
    expect_writable("logprobs", logprobs)
    expect_writable("value_out", value_out)
    expect_scalar("offset", offset, (torch.int64,), device)
    if first_row < 0:
        raise UsageError(f"first_row must be 0 or more, not {first_row}")
    if head.is_meta:
        return
    outputs = (actions, logprobs, value_out)
    layout, on_gpu = describe_heads(tuple(heads), head.shape[1]), kernels.uses_cuda(head)
    if layout.wide:
        head, masks = dense_rows(head), dense_rows(masks)
    ticket = _tickets.setdefault(offset.data_ptr(), len(_tickets)) % _TICKETS if on_gpu else 0
    call = Call(
        (head, value, log_std, masks, *outputs, offset),
        (*layout.counts, rows, seed, first_row, greedy, ticket),
    )
    if on_gpu:
        blocks = max(1, parts_of(rows * WARP if layout.wide else rows, THREADS))
        call.on_cuda("sampling", blocks, THREADS, PT_TYPES=call.types, **layout.constants)
    else:
        call.on_cpu("sample_wide" if layout.wide else "sample_narrow")
    torch.autograd.graph.increment_version((*outputs, offset))
