"""Drawing actions, from the same random numbers as the kernels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from puffer_train.ops.reference.layers import widened

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
IMPOSSIBLE = -1e30  # the log-probability of an illegal action: finite, so that p · log p is 0

_WORD = 0xFFFFFFFF
_ACTION_STREAM = 0x616374696F6E7321  # as in csrc/sampling.h


def philox(key: int, counter_low: Tensor, counter_high: Tensor) -> Tensor:
    """Philox4x32-10 of int64 counters: (..., 4) words of 32 bits, held in int64."""
    k0, k1 = key & _WORD, (key >> 32) & _WORD
    c0, c1 = counter_low & _WORD, counter_low >> 32
    c2, c3 = counter_high & _WORD, counter_high >> 32
    for _ in range(10):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1 = ((second >> 32) ^ c1 ^ k0) & _WORD, second
        c2, c3 = ((first >> 32) ^ c3 ^ k1) & _WORD, first
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return torch.stack([c0, c1, c2, c3], dim=-1) & _WORD


def row_uniforms(seed: int, first_row: int, rows: int, offset: Tensor, count: int) -> Tensor:
    """(rows, at least `count`) float32 numbers in [0, 1)."""
    row = torch.arange(first_row, first_row + rows, device=offset.device)
    block = torch.arange((count + 3) // 4, device=offset.device)
    words = philox(seed ^ _ACTION_STREAM, row[:, None] + (block << 44), offset.reshape(1, 1))
    return (words.flatten(1) >> 8).float() * 2.0**-24


def log_softmaxes(logits: Tensor, heads: Sequence[int], masks: Tensor | None) -> list[Tensor]:
    """Each categorical head's log-probabilities. An empty mask stands for no mask."""
    if not heads:
        return []
    if masks is not None and masks.shape[-1]:
        logits = logits.masked_fill(~masks, -math.inf)
    return [part.log_softmax(-1).clamp(min=IMPOSSIBLE) for part in logits.split(list(heads), -1)]


def gaussian_logprob(deviations: Tensor, log_std: Tensor) -> Tensor:
    return (-0.5 * deviations.square() - log_std - HALF_LOG_TWO_PI).sum(-1)


def _inverse_cdf(logprobs: Tensor, uniform: Tensor) -> Tensor:
    """The last possible action whose interval starts at or before the point."""
    probabilities = logprobs.exp()
    ends = probabilities.cumsum(-1)
    starts = torch.nn.functional.pad(ends[:, :-1], (1, 0))
    reached = (starts <= uniform[:, None] * ends[:, -1:]) & (probabilities > 0)
    return (reached * torch.arange(logprobs.shape[-1], device=logprobs.device)).amax(-1)


@torch.no_grad()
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
    """Draw a row of `actions` (B, len(heads) + C) from each of `head` (B, sum(heads) + C)."""
    rows, count = head.shape[0], len(heads)
    actions = actions[:, None] if actions.dim() == 1 else actions
    logits, means = widened(head).tensor_split([sum(heads)], dim=-1)
    continuous = means.shape[-1]
    if not greedy:
        uniforms = row_uniforms(seed, first_row, rows, offset, count + 2 * continuous)
        uniforms = uniforms.to(logits.dtype)
    total = logits.new_zeros(rows)
    for number, part in enumerate(log_softmaxes(logits.nan_to_num(), heads, masks)):
        index = part.argmax(-1) if greedy else _inverse_cdf(part, uniforms[:, number])
        actions[:, number] = index
        total += part.gather(-1, index[:, None])[:, 0]
    if continuous:
        assert log_std is not None, "continuous actions need log_std"
        noise = torch.zeros_like(means)
        if not greedy:
            pairs = uniforms[:, count : count + 2 * continuous]
            noise = (-2 * (1 - pairs[:, ::2]).log()).sqrt() * (2 * math.pi * pairs[:, 1::2]).cos()
        actions[:, count:] = means + log_std.exp() * noise
        total += gaussian_logprob(noise, log_std)
    logprobs.copy_(total.reshape(logprobs.shape))
    value_out.copy_(value.reshape(value_out.shape))
    offset.add_(1)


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
    """Draw `actions` (B,) from `logits` (B, A)."""
    outputs, heads = (actions, logprobs, value_out), (logits.shape[-1],)
    sample_actions(logits, value, *outputs, seed, offset, heads=heads, first_row=first_row)
