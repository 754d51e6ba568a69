"""The gated delta rule: decoding from a pool of states, and a scan to train with."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from puffer_train.core.errors import UsageError
from puffer_train.ops import kernels, reference
from puffer_train.ops.checks import (
    FLAGS,
    FLOAT32,
    FLOATS,
    INDICES,
    expect,
    expect_writable,
    leading,
)
from puffer_train.ops.kernels import WARP, Call, blank, dense_rows, parts_of, power_of_two_above
from puffer_train.ops.library import define, or_reference

CHUNK = 8  # kDeltaChunk
CPU_COLUMNS = 32  # kColumns
ROWS_PER_THREAD = 16  # of the state, on a GPU
THREADS = 128


def _check_inputs(inputs: Sequence[Tensor], state: Tensor, slots: int) -> None:
    a_log, dt_bias, q, k, v, a, b = inputs
    batch, steps, heads, keys = leading("q", q, "B, T, H, K", FLOATS)
    _, _, value_heads, values = leading("v", v, "B, T, HV, V", FLOATS)
    if heads == 0 or keys == 0:
        raise UsageError(f"q must have at least one head and one column, not {tuple(q.shape)}")
    if value_heads % heads:
        raise UsageError(f"v has {value_heads} heads, which is no multiple of the {heads} of q")
    device, gates = q.device, (batch, steps, value_heads)
    expect("k", k, q.shape, FLOATS, device)
    expect("v", v, (*gates, values), FLOATS, device)
    expect("a", a, gates, FLOATS, device)
    expect("b", b, gates, FLOATS, device)
    expect("A_log", a_log, (value_heads,), FLOATS, device)
    expect("dt_bias", dt_bias, (value_heads,), FLOATS, device)
    expect("state", state, (slots, value_heads, keys, values), FLOAT32, device)


def _run(
    inputs: Sequence[Tensor],
    state: Tensor,
    final_state: Tensor | None,
    out: Tensor,
    scale: float | None,
    *,
    options: tuple[float, float, bool] = (1.0, 20.0, True),
    indices: Tensor | None = None,
    starts: Tensor | None = None,
    reset: Tensor | None = None,
    saved: Tensor | None = None,
    gradients: tuple[Tensor, Tensor] | None = None,
) -> Tensor | None:
    """Forward; or backward into the `gradients` of the state and `v`, giving the rest in parts."""
    a_log, dt_bias, q, k, v, a, b = inputs
    q, k, v, state, out = (dense_rows(x) for x in (q, k, v, state, out))
    final_state = dense_rows(final_state)
    batch, steps, heads, keys = q.shape
    slots, value_heads, _, values = state.shape
    sequences = batch if indices is None else indices.shape[0]
    on_gpu, columns = kernels.uses_cuda(q), CPU_COLUMNS
    if on_gpu:
        key_lanes = min(max(power_of_two_above(parts_of(keys, ROWS_PER_THREAD)), 4), WARP)
        wanted = 4 if keys <= ROWS_PER_THREAD * WARP else 1
        vector = kernels.vector_width(wanted, values, (v, state, final_state, out))
        columns = WARP // key_lanes * vector
    tiles, partials = parts_of(values, columns), None
    if gradients:
        partials = state.new_empty((batch, steps, value_heads, tiles, 2 * keys + 3))
    arrays = (a_log, dt_bias, q, k, v, a, b, state, final_state, out, indices, starts, reset, saved)
    call = Call(
        (*arrays, *(gradients or (None, None)), partials),
        (sequences, steps, slots, heads, value_heads, keys, values, options[2]),
        (keys**-0.5 if scale is None else scale, *options[:2]),
    )
    if on_gpu:
        call.on_cuda(
            "gated_delta",
            parts_of(sequences * value_heads * tiles * WARP, THREADS),
            THREADS,
            PT_BACKWARD=int(partials is not None),
            PT_TYPES=call.types,
            PT_KEYS=keys,
            PT_KEY_LANES=key_lanes,
            PT_VECTOR=vector,
            PT_THREADS=THREADS,
        )
    elif sequences:
        call.on_cpu("gated_delta_backward" if gradients else "gated_delta_forward")
    return partials


def _check_indices(indices: Tensor, slots: int, cu_seqlens: Tensor | None, steps: int) -> None:
    used = [index for index in indices.tolist() if index >= 0]
    if used and max(used) >= slots:
        raise UsageError(f"indices holds {max(used)}, but state has {slots} slots")
    if len(set(used)) < len(used):
        raise UsageError("indices names a slot twice; each sequence needs its own")
    if cu_seqlens is not None:
        starts = cu_seqlens.tolist()
        if starts[0] != 0 or starts[-1] != steps or any(x > y for x, y in pairwise(starts)):
            raise UsageError(f"cu_seqlens must start at 0, never fall, and end at T = {steps}")


@or_reference(reference.gated_delta_update)
@define(mutates="state")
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
    """The decode step of Gated DeltaNet. Gives `out`, shaped as `v`, with no gradient.

    `q` and `k` are (B, T, H, K), `v` (B, T, HV, V), `a` and `b` (B, T, HV), `A_log` and `dt_bias`
    (HV,). Sequence i updates slot `indices[i]` of the float32 `state` (slots, HV, K, V) in place;
    a negative index starts from zero and stores nothing. With `cu_seqlens`, B is 1 and T holds the
    sequences end to end.
    """
    inputs = (A_log, dt_bias, q, k, v, a, b)
    _check_inputs(inputs, state, leading("state", state, "slots, HV, K, V", FLOAT32)[0])
    expect_writable("state", state)
    sequences = v.shape[0]
    if cu_seqlens is not None:
        if sequences != 1:
            raise UsageError(f"cu_seqlens needs a batch of 1, but q has {sequences}")
        sequences = indices.numel()
        expect("cu_seqlens", cu_seqlens, (sequences + 1,), INDICES, v.device)
    expect("indices", indices, (sequences,), INDICES, v.device)
    if not softplus_beta > 0:
        raise UsageError(f"softplus_beta must be above 0, not {softplus_beta}")
    out = blank(v)
    if out.is_meta:
        return out
    if kernels.can_read(out):
        _check_indices(indices, state.shape[0], cu_seqlens, out.shape[1])
    pool, options = dense_rows(state), (softplus_beta, softplus_threshold, use_qk_l2norm)
    _run(inputs, pool, pool, out, scale, options=options, indices=indices, starts=cu_seqlens)
    if pool is not state:
        state.copy_(pool)
    torch.autograd.graph.increment_version(state)
    return out


def _scan_backward(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, state, reset, scale, saved, out, final = arguments
    a_log, dt_bias, q, k, v, a, b, _ = gradients = tuple(map(blank, (*inputs, state)))
    if state.is_meta:
        return gradients
    out, whole = v.new_zeros(v.shape) if out is None else out, (gradients[-1], v)
    parts = _run(inputs, state, final, out, scale, reset=reset, saved=saved, gradients=whole)
    assert parts is not None
    heads, keys = q.shape[2:]
    parts = parts[:, :, :, 0] if parts.shape[3] == 1 else parts.sum(3)
    queries_and_keys = parts[..., : 2 * keys]
    if heads != v.shape[2]:
        queries_and_keys = queries_and_keys.unflatten(2, (heads, v.shape[2] // heads)).sum(3)
    of_a, of_b, of_a_log = parts[..., 2 * keys :].unbind(-1)
    found = (of_a_log.sum((0, 1)), of_a.sum((0, 1)), *queries_and_keys.split(keys, -1), of_a, of_b)
    for gradient, part in zip((a_log, dt_bias, q, k, a, b), found, strict=True):
        gradient.copy_(part)
    return gradients


@or_reference(reference.gated_delta_scan)
@define(_scan_backward, of="A_log dt_bias q k v a b state", outputs=2)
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
) -> tuple[Tensor, Tensor, Tensor]:
    """`gated_delta_update` with its defaults, and a gradient for every input. Gives (out, state).

    `state` is (B, HV, K, V) and is left as it is. `reset` (B, T) zeroes it before a step.
    """
    inputs = (A_log, dt_bias, q, k, v, a, b)
    batch, steps, _, keys = leading("q", q, "B, T, H, K", FLOATS)
    _check_inputs(inputs, state, batch)
    expect("reset", reset, (batch, steps), FLAGS, state.device)
    later_chunks = torch.sym_max(steps - 1, 0) // CHUNK
    saved = state.new_empty((batch, later_chunks, v.shape[2] * keys, v.shape[3]))
    out, final = blank(v), blank(state)
    if not out.is_meta:
        _run(inputs, state, final, out, scale, reset=reset, saved=saved)
    return out, final, saved
