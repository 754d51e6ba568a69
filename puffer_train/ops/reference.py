"""Each operator's definition in plain PyTorch, for any float type on any device."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from puffer_train.core.errors import UsageError

__all__ = [
    "advantages",
    "batch_invariant_logp",
    "fused_ppo_loss",
    "fused_scan",
    "gated_delta_scan",
    "gated_delta_update",
    "log_coeffs_and_values",
    "logcumsumexp",
    "mingru_gate",
    "mingru_scan",
    "ppo_loss",
    "rmsnorm",
    "sample_actions",
    "sample_logits",
]

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
IMPOSSIBLE = -1e30  # the log-probability of an illegal action: finite, so that p · log p is 0
_WORD = 0xFFFFFFFF
_ACTION_STREAM = 0x616374696F6E7321  # as in csrc/sampling.h


def widened(x: Tensor) -> Tensor:
    """In the type that arithmetic is done in: float32, or float64 if it is that already."""
    return x if x.dtype == torch.float64 else x.float()


def candidate(hidden: Tensor) -> Tensor:
    return torch.where(hidden >= 0, hidden + 0.5, hidden.sigmoid())


def mingru_gate(
    state: Tensor, combined: Tensor, reset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One step: `state` (B, H), `combined` (B, 3H), `reset` (B,). Gives (out, state)."""
    hidden, gate, proj = widened(combined).chunk(3, dim=-1)
    if reset is not None:
        state = torch.where(reset[:, None], 0.0, state)
    state = state + gate.sigmoid() * (candidate(hidden) - state)
    return (proj.sigmoid() * state).to(combined.dtype), state


def mingru_scan(
    combined: Tensor, state: Tensor, reset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """T steps: `combined` (B, T, 3H), `state` (B, H), `reset` (B, T). Gives (out, state)."""
    hidden, gate, proj = widened(combined).chunk(3, dim=-1)
    steps = zip(candidate(hidden).unbind(1), gate.sigmoid().unbind(1), strict=True)
    states = []
    for step, (target, update) in enumerate(steps):
        if reset is not None:
            state = torch.where(reset[:, step, None], 0.0, state)
        state = state + update * (target - state)
        states.append(state)
    history = torch.stack(states, dim=1) if states else hidden
    return (proj.sigmoid() * history).to(combined.dtype), state


def rmsnorm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """`x` over the root of its mean square along the last dimension, times `weight`."""
    wide = widened(x)
    normed = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (normed if weight is None else normed * weight).to(x.dtype)


def log_coeffs_and_values(gate: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """log(1 - sigmoid(gate)), and log sigmoid(gate) + log candidate."""
    dtype, gate, hidden = gate.dtype, widened(gate), widened(hidden)
    log_candidate = torch.where(hidden >= 0, (hidden.clamp(min=0) + 0.5).log(), logsigmoid(hidden))
    return logsigmoid(-gate).to(dtype), (logsigmoid(gate) + log_candidate).to(dtype)


def fused_scan(log_coeffs: Tensor, log_values: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """h = exp(log_coeff) * h + exp(log_value) along T of (B, T, H); `state` is (B, 1, H)."""
    coeffs, values = widened(log_coeffs).exp(), widened(log_values).exp()
    states = [widened(state[:, 0])]
    for coeff, value in zip(coeffs.unbind(1), values.unbind(1), strict=True):
        states.append(coeff * states[-1] + value)
    out = torch.stack(states[1:], dim=1) if len(states) > 1 else values
    return out.to(log_coeffs.dtype), states[-1][:, None].to(state.dtype)


def logcumsumexp(x: Tensor) -> Tensor:
    """Along T of (B, T, H)."""
    return widened(x).logcumsumexp(1).to(x.dtype)


def batch_invariant_logp(
    logits: Tensor, target_ids: Tensor, ignore_index: int = -100, validate: bool = True
) -> Tensor:
    """The log-probability of each row's target, 0 where it is ignored and NaN if out of range."""
    targets = target_ids.long()
    ignored, columns = targets == ignore_index, targets.clamp(0, logits.shape[-1] - 1)
    wrong = (columns != targets) & ~ignored
    if validate and wrong.any():
        raise UsageError(f"target_ids must be ignore_index, or in 0 to {logits.shape[-1] - 1}")
    chosen = widened(logits).log_softmax(-1).gather(-1, columns[..., None])[..., 0]
    return chosen.masked_fill(ignored, 0.0).masked_fill(wrong, torch.nan)


def _steps(
    inputs: tuple[Tensor, ...],
    state: Tensor,
    reset: Tensor | None,
    scale: float | None,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    use_qk_l2norm: bool = True,
) -> tuple[Tensor, Tensor]:
    a_log, dt_bias, q, k, v, a, b = map(widened, inputs)
    if use_qk_l2norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2)[..., None] for x in (q, k))
    decay = (-a_log.exp() * softplus(a + dt_bias, softplus_beta, softplus_threshold)).exp()
    along_time = (q, k, v[..., None, :], decay[..., None, None], b.sigmoid()[..., None, None])
    outs = []
    for step, (query, key, value, kept, beta) in enumerate(
        zip(*(x.unbind(1) for x in along_time), strict=True)
    ):
        if reset is not None:
            state = torch.where(reset[:, step, None, None, None], 0.0, state)
        state = state * kept
        state = state + key * (beta * (value - (state * key).sum(-2, keepdim=True)))
        outs.append((state * query).sum(-2))
    return (torch.stack(outs, dim=1) if outs else v).to(inputs[4].dtype), state


def gated_delta_scan(
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor,
    reset: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """T steps from `state` (B, HV, K, V), which `reset` (B, T) zeroes. Gives (out, state)."""
    return _steps((A_log, dt_bias, q, k, v, a, b), state, reset, scale)


@torch.no_grad()
def gated_delta_update(
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor,
    indices: Tensor,
    scale: float | None = None,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    use_qk_l2norm: bool = True,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """T steps for each sequence, from and into its slot of `state` (slots, HV, K, V)."""
    options = (scale, softplus_beta, softplus_threshold, use_qk_l2norm)
    if cu_seqlens is not None:
        out = torch.empty_like(v)
        for number, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
            part = [x[:, start:end] for x in (q, k, v, a, b)]
            arguments = (A_log, dt_bias, *part, state, indices[number, None], *options)
            out[:, start:end] = gated_delta_update(*arguments)  # type: ignore[arg-type]
        return out
    stored, slots = (indices >= 0)[:, None, None, None], indices.long().clamp(min=0)
    before = state[slots]
    out, after = _steps((A_log, dt_bias, q, k, v, a, b), before.where(stored, 0.0), None, *options)
    if len(slots):
        # Leaving rows out would wait for a GPU, so a negative index repeats another row's store.
        rows = torch.arange(len(slots), device=slots.device).where(indices >= 0, indices.argmax())
        state[slots[rows]] = after.where(stored, before)[rows]
    return out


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


@torch.no_grad()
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
    """GAE on (B, T), or V-trace when given `ratios`. The result is a target: it has no gradient."""
    result = widened(rewards) + gamma * widened(next_values) - values
    carry = (~ended).to(result.dtype) * gamma * gae_lambda
    if ratios is not None:
        result *= widened(ratios).clamp(max=rho_clip)
        carry *= widened(ratios).clamp(max=c_clip)
    for step in reversed(range(result.shape[1] - 1)):
        result[:, step].addcmul_(carry[:, step], result[:, step + 1])
    return result


def logprob_and_entropy(
    head: Tensor,
    actions: Tensor,
    heads: Sequence[int],
    log_std: Tensor | None = None,
    masks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Of rows of `actions` under the distributions that the rows of `head` describe."""
    logits, means = widened(head).tensor_split([sum(heads)], dim=-1)
    logprob = entropy = logits.new_zeros(head.shape[:-1])
    for number, part in enumerate(log_softmaxes(logits, heads, masks)):
        logprob = logprob + part.gather(-1, actions[..., number, None].long())[..., 0]
        entropy = entropy - (part.exp() * part).sum(-1)
    if means.shape[-1]:
        assert log_std is not None, "continuous actions need log_std"
        deviations = (actions[..., len(heads) :] - means) * (-log_std).exp()
        logprob = logprob + gaussian_logprob(deviations, log_std)
        entropy = entropy + (log_std + HALF_LOG_TWO_PI + 0.5).sum()
    return logprob, entropy


def ppo_loss(
    head: Tensor,
    newvalue: Tensor,
    actions: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    prio: Tensor,
    values: Tensor,
    returns: Tensor,
    advantage_moments: Tensor | Sequence[Tensor],
    coefficients: Tensor | Sequence[float],
    *,
    heads: Sequence[int],
    log_std: Tensor | None = None,
    masks: Tensor | None = None,
    valid: Tensor | None = None,
    valid_count: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, six statistics and the (B, T) probability ratios, for any kind of action.

    `coefficients` are `clip_coef`, `vf_clip_coef`, `vf_coef` and `ent_coef`. The statistics are
    means of the policy loss, value loss, entropy, approximate KL, clipping and |log ratio|.
    """
    clip, value_clip, vf_coef, ent_coef = (coefficients[index] for index in range(4))
    actions = actions[..., None] if actions.dim() == 2 else actions
    logprob, entropy = logprob_and_entropy(head, actions, heads, log_std, masks)
    log_ratio = logprob - old_logprobs
    if valid is not None:
        log_ratio = torch.where(valid, log_ratio, 0.0)
    ratio = log_ratio.exp()
    centred = widened(advantages) - advantage_moments[0]
    weighted = prio[:, None] * centred / (widened(advantage_moments[1]) + 1e-8)
    clipped_ratio = ratio.clamp(1 - clip, 1 + clip)  # type: ignore[arg-type]
    policy_loss = torch.maximum(-weighted * ratio, -weighted * clipped_ratio)

    newvalue = widened(newvalue)
    clipped = values + (newvalue - values).clamp(-value_clip, value_clip)  # type: ignore[arg-type]
    value_loss = 0.5 * torch.maximum((newvalue - returns).square(), (clipped - returns).square())

    with torch.no_grad():
        approx_kl = ratio - 1 - log_ratio
        watched = [
            approx_kl,
            ((ratio - 1).abs() > clip).to(ratio.dtype),
            log_ratio.abs(),
        ]
    terms = torch.stack([policy_loss, value_loss, entropy, *watched])
    count: Tensor | int = max(1, ratio.numel())
    if valid is not None:
        terms, count = torch.where(valid, terms, 0.0), valid.sum().clamp(min=1)
    means = terms.sum((1, 2)) / (count if valid_count is None else valid_count)
    return (
        means[0] + vf_coef * means[1] - ent_coef * means[2],
        means.detach(),
        ratio.detach(),
    )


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
    """The loss alone, for one categorical head: `logits` (B, T, A) and `actions` (B, T)."""
    rows = (logits, newvalue, actions, old_logprobs, advantages, prio, values, returns)
    coefficients = (clip_coef, vf_clip_coef, vf_coef, ent_coef)
    return ppo_loss(*rows, (adv_mean, adv_std), coefficients, heads=(logits.shape[-1],))[0]
