"""Advantages by GAE or V-trace, and the PPO loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from puffer_train.ops import kernels, reference
from puffer_train.ops.checks import (
    FLAGS,
    FLOAT32,
    FLOATS,
    INDICES,
    LOGITS,
    expect,
    expect_scalar,
    leading,
)
from puffer_train.ops.kernels import WARP, Call, blank, dense_rows, parts_of
from puffer_train.ops.library import define, or_reference
from puffer_train.ops.sampling import check_heads, describe_heads, is_wide, present

_SETTINGS = ("gamma", "gae_lambda", "rho_clip", "c_clip")
_ROWS_PER_BLOCK = 4

THREADS = 256
FINISH_THREADS = 768
_CPU_ROWS_PER_PART = 512
_STATISTICS = 6


@or_reference(reference.advantages)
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
    return _advantages(rewards, values, next_values, ended, ratios, numbers, *tensors)


@define()
def _advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    ended: Tensor,
    ratios: Tensor | None,
    numbers: Sequence[float],
    gamma: Tensor | None,
    gae_lambda: Tensor | None,
    rho_clip: Tensor | None,
    c_clip: Tensor | None,
) -> Tensor:
    settings = (gamma, gae_lambda, rho_clip, c_clip)
    shape, device = leading("rewards", rewards, "B, T", FLOATS), rewards.device
    expect("values", values, shape, FLOATS, device)
    expect("next_values", next_values, shape, FLOATS, device)
    expect("ended", ended, shape, FLAGS, device)
    expect("ratios", ratios, shape, FLOATS, device)
    for name, setting in zip(_SETTINGS, settings, strict=True):
        expect_scalar(name, setting, (*FLOATS, torch.float64), device)
    out = rewards.new_empty(shape, dtype=torch.float32)
    if out.is_meta:
        return out
    rows = [dense_rows(x) for x in (rewards, values, next_values, ended, ratios)]
    call = Call((*rows, out, *settings), out.shape, numbers)
    if kernels.uses_cuda(out):
        blocks = parts_of(out.shape[0], _ROWS_PER_BLOCK)
        call.on_cuda("advantages", blocks, _ROWS_PER_BLOCK * WARP, PT_TYPES=call.types)
    else:
        call.on_cpu("advantages")
    return out


@or_reference(reference.fused_ppo_loss)
def fused_ppo_loss(
    logits: Tensor,
    newvalue: Tensor,
    actions: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    prio: Tensor,
    values: Tensor,
    returns: Tensor,
    adv_mean: Tensor,
    adv_std: Tensor,
    clip_coef: float,
    vf_clip_coef: float,
    vf_coef: float,
    ent_coef: float,
) -> Tensor:
    """PPO's clipped loss, as a float32 scalar whose gradient reaches `logits` and `newvalue`.

    `logits` is (B, T, A), `prio` (B,), `adv_mean` and `adv_std` have one element, the rest (B, T).
    """
    heads = [leading("logits", logits, "B, T, A", LOGITS)[2]]
    rows = (logits, newvalue, actions, old_logprobs, advantages, prio, values, returns)
    numbers = [float(clip_coef), float(vf_clip_coef), float(vf_coef), float(ent_coef)]
    return _ppo_loss(*rows, adv_mean, adv_std, *(None,) * 5, heads, numbers)[0]


@or_reference(reference.ppo_loss)
def ppo_loss(
    head: Tensor,
    newvalue: Tensor,
    actions: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    prio: Tensor,
    values: Tensor,
    returns: Tensor,
    advantage_moments: Tensor,
    coefficients: Tensor,
    *,
    heads: Sequence[int],
    log_std: Tensor | None = None,
    masks: Tensor | None = None,
    valid: Tensor | None = None,
    valid_count: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`fused_ppo_loss` for the actions of `sample_actions`. Gives (loss, statistics, ratios).

    `advantage_moments` is the mean and the deviation, and `coefficients` is `clip_coef`,
    `vf_clip_coef`, `vf_coef` and `ent_coef`. Sums over the `valid` rows are divided by
    `valid_count`, which defaults to their number. The statistics are such means of the policy
    loss, value loss, entropy, approximate KL, clipping and |log ratio|.
    """
    expect("advantage_moments", advantage_moments, (2,), LOGITS, head.device)
    if valid is not None and valid_count is None:
        valid_count = valid.count_nonzero().clamp(min=1)
    rows = (head, newvalue, actions, old_logprobs, advantages, prio, values, returns)
    optional = (coefficients, log_std, present(masks), valid, valid_count)
    return _ppo_loss(*rows, *advantage_moments.unbind(), *optional, heads, [0.0] * 4)


def _run(arguments: Sequence[Any], softmaxes: Tensor, results: Sequence[Tensor | None]) -> Tensor:
    """`results` are the last five arrays of `struct PpoArguments`. Gives the partial sums."""
    head, *others, masks, valid, valid_count, heads, numbers = arguments
    batch, steps, size = head.shape
    rows, layout = batch * steps, describe_heads(tuple(heads), size)
    on_gpu, backward = kernels.uses_cuda(head), results[-1] is not None
    if layout.wide:
        head, masks, parts = dense_rows(head), dense_rows(masks), rows
    else:
        parts = parts_of(rows, WARP if on_gpu else _CPU_ROWS_PER_PART)
    partials = softmaxes.new_empty((parts, layout.continuous if backward else _STATISTICS))
    arrays = (head, *others, masks, valid, valid_count, softmaxes, partials, *results)
    call = Call(arrays, (*layout.counts, rows, steps, parts), numbers)
    if on_gpu:
        blocks, types, own = parts_of(parts * WARP, THREADS), call.types, layout.constants
        call.on_cuda("ppo_loss", blocks, THREADS, PT_BACKWARD=int(backward), PT_TYPES=types, **own)
        if not backward:
            call.on_cuda("ppo_finish", 1, FINISH_THREADS)
    else:
        if rows:
            kind = "wide" if layout.wide else "narrow"
            call.on_cpu(f"ppo_{kind}_{'backward' if backward else 'forward'}")
        if not backward:
            call.on_cpu("ppo_finish")
    return partials


def _backward(*given: Any) -> tuple[Tensor, ...]:
    *arguments, softmaxes, upstream = given
    head, value, *_, log_std, _masks, _valid, _valid_count, _heads, _numbers = arguments
    head, value = blank(head), blank(value)
    log_std = upstream.new_empty(0) if log_std is None else blank(log_std)
    if not head.is_meta:
        partials = _run(arguments, softmaxes, (None, upstream, None, head, value))
        log_std = kernels.sum_rows(partials, log_std.dtype) if log_std.numel() else log_std
    return head, value, log_std


@define(_backward, of="head newvalue log_std")
def _ppo_loss(
    head: Tensor,
    newvalue: Tensor,
    actions: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    prio: Tensor,
    values: Tensor,
    returns: Tensor,
    adv_mean: Tensor,
    adv_std: Tensor,
    coefficients: Tensor | None,
    log_std: Tensor | None,
    masks: Tensor | None,
    valid: Tensor | None,
    valid_count: Tensor | None,
    heads: Sequence[int],
    numbers: Sequence[float],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, the statistics, the ratios, and the softmaxes that wide heads save."""
    batch, steps, _ = leading("head", head, "B, T, A", LOGITS)
    shape, device = (batch, steps), head.device
    check_heads(head, actions, heads, log_std, masks)
    expect("newvalue", newvalue, shape, LOGITS, device)
    expect("old_logprobs", old_logprobs, shape, LOGITS, device)
    expect("advantages", advantages, shape, LOGITS, device)
    expect("values", values, shape, LOGITS, device)
    expect("returns", returns, shape, LOGITS, device)
    expect("prio", prio, (batch,), LOGITS, device)
    expect_scalar("adv_mean", adv_mean, LOGITS, device)
    expect_scalar("adv_std", adv_std, LOGITS, device)
    expect("coefficients", coefficients, (4,), FLOAT32, device)
    expect("valid", valid, shape, FLAGS, device)
    expect_scalar("valid_count", valid_count, (torch.float32, *INDICES), device)
    sizes = ((), (_STATISTICS,), shape, (batch * steps, len(heads) if is_wide(heads) else 0, 4))
    loss, statistics, ratios, softmaxes = [head.new_empty(x, dtype=torch.float32) for x in sizes]
    if not head.is_meta:
        rows = (head, newvalue, actions, old_logprobs, advantages, prio, values, returns)
        others = (adv_mean, adv_std, coefficients, log_std, masks, valid, valid_count)
        _run((*rows, *others, heads, numbers), softmaxes, (ratios, loss, statistics, None, None))
    return loss, statistics, ratios, softmaxes
