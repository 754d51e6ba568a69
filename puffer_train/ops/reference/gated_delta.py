"""The gated delta rule."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import softplus

from puffer_train.ops.reference.layers import widened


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
