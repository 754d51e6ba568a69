"""Advantages by GAE or V-trace, and the PPO loss."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puffer_train.ops import kernels
from puffer_train.ops.kernels import WARP, Call, dense_rows, parts_of
from puffer_train.ops.library import (
    FLAGS,
    FLOAT32,
    FLOATS,
    INDICES,
    LOGITS,
    define,
    expect,
    expect_scalar,
    leading,
    or_reference,
    with_gradient,
    without_gradient,
)
from puffer_train.ops.sampling import check_heads, describe_heads, is_wide, present

_SETTINGS = ("gamma", "gae_lambda", "rho_clip", "c_clip")
_ROWS_PER_BLOCK = 4

THREADS = 256
FINISH_THREADS = 768
_CPU_ROWS_PER_PART = 512
_STATISTICS = 6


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


def _advantages_result(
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


def _run_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    ended: Tensor,
    ratios: Tensor | None,
    numbers: Sequence[float],
    *settings: Tensor | None,
) -> Tensor:
    inputs = (rewards, values, next_values, ended, ratios)
    out = _advantages_result(*inputs, numbers, *settings)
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
    _run_advantages,
    _advantages_result,
)
without_gradient(_advantages)


@or_reference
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
    loss: Tensor = _forward(*rows, adv_mean, adv_std, *(None,) * 5, heads, numbers)[0]
    return loss


@or_reference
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
    results = _forward(*rows, *advantage_moments.unbind(), *optional, heads, [0.0] * 4)
    return results[0], results[1], results[2]


class _Inputs(NamedTuple):
    """The operator's arguments; the tensors are in the order of `struct PpoArguments`."""

    head: Tensor
    newvalue: Tensor
    actions: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    prio: Tensor
    values: Tensor
    returns: Tensor
    adv_mean: Tensor
    adv_std: Tensor
    coefficients: Tensor | None
    log_std: Tensor | None
    masks: Tensor | None
    valid: Tensor | None
    valid_count: Tensor | None
    heads: Sequence[int]
    numbers: Sequence[float]


def _results(*arguments: Any) -> tuple[Tensor, ...]:
    """The loss, the statistics, the ratios, and the softmaxes that wide heads save."""
    given = _Inputs(*arguments)
    batch, steps, _ = leading("head", given.head, "B, T, A", LOGITS)
    shape, device = (batch, steps), given.head.device
    check_heads(given.head, given.actions, given.heads, given.log_std, given.masks)
    for name in ("newvalue", "old_logprobs", "advantages", "values", "returns"):
        expect(name, getattr(given, name), shape, LOGITS, device)
    expect("prio", given.prio, (batch,), LOGITS, device)
    expect_scalar("adv_mean", given.adv_mean, LOGITS, device)
    expect_scalar("adv_std", given.adv_std, LOGITS, device)
    expect("coefficients", given.coefficients, (4,), FLOAT32, device)
    expect("valid", given.valid, shape, FLAGS, device)
    expect_scalar("valid_count", given.valid_count, (torch.float32, *INDICES), device)
    saved = (batch * steps, len(given.heads) if is_wide(given.heads) else 0, 4)
    shapes = ((), (_STATISTICS,), shape, saved)
    return tuple([given.head.new_empty(size, dtype=torch.float32) for size in shapes])


def _run(given: _Inputs, softmaxes: Tensor, results: Sequence[Tensor | None]) -> Tensor:
    """`results` are the struct's last five arrays. Gives the partial sums."""
    batch, steps, size = given.head.shape
    rows, layout = batch * steps, describe_heads(tuple(given.heads), size)
    on_gpu, backward = kernels.uses_cuda(given.head), results[-1] is not None
    if layout.wide:
        masks = None if given.masks is None else dense_rows(given.masks)
        given, parts = given._replace(head=dense_rows(given.head), masks=masks), rows
    else:
        parts = parts_of(rows, WARP if on_gpu else _CPU_ROWS_PER_PART)
    partials = softmaxes.new_empty((parts, layout.continuous if backward else _STATISTICS))
    call = Call(
        (*given[:-2], softmaxes, partials, *results),
        (*layout.counts, rows, steps, parts),
        given.numbers,
    )
    if on_gpu:
        blocks, types = parts_of(parts * WARP, THREADS), call.types
        call.on_cuda(
            "ppo_loss",
            blocks,
            THREADS,
            PT_BACKWARD=int(backward),
            PT_TYPES=types,
            **layout.constants,
        )
        if not backward:
            call.on_cuda("ppo_finish", 1, FINISH_THREADS)
    else:
        if rows:
            kind = "wide" if layout.wide else "narrow"
            call.on_cpu(f"ppo_{kind}_{'backward' if backward else 'forward'}")
        if not backward:
            call.on_cpu("ppo_finish")
    return partials


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    results = loss, statistics, ratios, softmaxes = _results(*arguments)
    _run(_Inputs(*arguments), softmaxes, (ratios, loss, statistics, None, None))
    return results


def _gradients(upstream: Tensor, softmaxes: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    given = _Inputs(*arguments)
    log_std = upstream.new_empty(0) if given.log_std is None else given.log_std
    return tuple([x.new_empty(x.shape) for x in (given.head, given.newvalue, log_std)])


def _run_backward(upstream: Tensor, softmaxes: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    head, value, log_std = _gradients(upstream, softmaxes, *arguments)
    partials = _run(_Inputs(*arguments), softmaxes, (None, upstream, None, head, value))
    return head, value, kernels.sum_rows(partials, log_std.dtype) if log_std.numel() else log_std


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(output[3], *inputs[:-2])
    ctx.constants, ctx.has_log_std = inputs[-2:], _Inputs(*inputs).log_std is not None


def _gradient(ctx: Any, upstream: Tensor, *_: None) -> tuple[Any, ...]:
    head, value, log_std = _backward(upstream, *ctx.saved_tensors, *ctx.constants)
    found = {"head": head, "newvalue": value, "log_std": log_std if ctx.has_log_std else None}
    return tuple(found.get(name) for name in _Inputs._fields)


_ARGUMENTS = (
    "Tensor head, Tensor newvalue, Tensor actions, Tensor old_logprobs, Tensor advantages,"
    " Tensor prio, Tensor values, Tensor returns, Tensor adv_mean, Tensor adv_std,"
    " Tensor? coefficients, Tensor? log_std, Tensor? masks, Tensor? valid, Tensor? valid_count,"
    " SymInt[] heads, float[] numbers"
)
_forward = define(
    f"ppo_loss({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)", _run_forward, _results
)
_backward = define(
    f"_ppo_loss_backward(Tensor upstream, Tensor saved, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _run_backward,
    _gradients,
)
with_gradient(_forward, _keep, _gradient)
