"""Advantages and the PPO loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from puffer_train.ops.reference.layers import widened
from puffer_train.ops.reference.sampling import (
    HALF_LOG_TWO_PI,
    gaussian_logprob,
    log_softmaxes,
)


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
