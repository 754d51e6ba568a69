"""The layout of a policy's head, as the sampler and the loss need it."""

import ctypes
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from puffer_train.core.errors import UsageError
from puffer_train.ops.checks import FLAGS, INDICES, LOGITS, expect
from puffer_train.ops.kernels import WARP, parts_of, power_of_two_above

ACTIONS = (torch.float32, torch.float64, *INDICES)
_MOST_ACTIONS = 2**24  # an index passes through float32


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
