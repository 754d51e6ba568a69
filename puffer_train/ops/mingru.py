"""MinGRU: one step, and a scan over many, on the cells of csrc/ops/scan.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from puffer_train.core.errors import UsageError
from puffer_train.ops import kernels
from puffer_train.ops.kernels import Call, dense_rows, parts_of
from puffer_train.ops.library import (
    FLAGS,
    FLOAT32,
    FLOATS,
    define,
    expect,
    leading,
    or_reference,
    with_gradient,
)

CHUNK = 8  # kScanChunk

# Channels for each GPU thread. A scan needs many threads; a single step has enough for wide loads.
SCAN_VECTOR = 2
STEP_VECTOR = 4
THREADS = 128

Parts = Sequence[Tensor | None]

_CELL = "MinGruCell"


def new_saved(like: Tensor, shape: Sequence[int], states: int = 1) -> Tensor:
    """Room for the states that the backward pass of a (B, T, H) scan starts its chunks from."""
    batch, steps, width = shape
    later_chunks = torch.sym_max(steps - 1, 0) // CHUNK
    return like.new_empty((batch, later_chunks, states, width), dtype=torch.float32)


def run_scan(
    cell: str,
    shape: Sequence[int],
    inputs: tuple[Tensor, Tensor | None],
    outputs: tuple[Tensor, Tensor | None],
    *,
    state: Tensor | None = None,
    reset: Tensor | None = None,
    final_state: Tensor | None = None,
    saved: Tensor | None = None,
    gradients: Parts = (None, None, None),
) -> None:
    """Forward; or backward, into the `gradients` of the inputs and the state, if there are any.

    `outputs` and `final_state` are then their own gradients. A single step may leave T out.
    """
    read = (*inputs, *outputs, state, final_state)
    *streams, state, final_state = [None if x is None else dense_rows(x) for x in read]
    call = Call((*streams, state, reset, final_state, saved, *gradients), shape)
    backward = gradients[0] is not None
    if not kernels.uses_cuda(inputs[0]):
        call.on_cpu(f"{cell}_backward" if backward else f"{cell}_forward")
        return
    batch, steps, width = shape
    single = steps == 1
    wanted = STEP_VECTOR if single else SCAN_VECTOR
    vector = kernels.vector_width(wanted, width, (*streams, state, final_state))
    call.on_cuda(
        "scan",
        parts_of(batch * width // vector, THREADS),
        THREADS,
        PT_CELL=cell,
        PT_BACKWARD=int(backward),
        PT_FLOAT=kernels.CUDA_NAMES[inputs[0].dtype],
        PT_VECTOR=vector,
        PT_SINGLE_STEP=int(single),
        # Addressing is a large part of one short step, and a model has few widths.
        PT_WIDTH=width if single and state is not None else 0,
        PT_WHOLE_CHUNKS=int(single or steps % CHUNK == 0),
    )


@or_reference
def mingru_gate(
    state: Tensor, combined: Tensor, reset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One step. Gives `out` (B, H) and the next state.

    `state` is (B, H) float32, and `combined` (B, 3H): hidden, gate and proj. `reset` (B,) zeroes
    the state before the step.
    """
    out, state = _gate(state, combined, reset)
    return out, state


@or_reference
def mingru_scan(
    combined: Tensor, state: Tensor, reset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """T steps of `mingru_gate`: `combined` is (B, T, 3H) and `reset` (B, T).

    Gives `out` (B, T, H) and the last state. No gradient crosses a reset.
    """
    out, state, _ = _scan(combined, state, reset)
    return out, state


def _results(
    combined: Tensor, state: Tensor, reset: Tensor | None, shape: str
) -> tuple[Tensor, Tensor]:
    *rows, tripled = leading("combined", combined, shape, FLOATS)
    if tripled % 3:
        raise UsageError(f"combined must end in three equal parts, but its last size is {tripled}")
    width, device = tripled // 3, combined.device
    expect("state", state, (rows[0], width), FLOAT32, device)
    expect("reset", reset, tuple(rows), FLAGS, device)
    return combined.new_empty((*rows, width)), state.new_empty((rows[0], width))


def _gate_results(state: Tensor, combined: Tensor, reset: Tensor | None) -> tuple[Tensor, Tensor]:
    return _results(combined, state, reset, "B, 3H")


def _run_gate(state: Tensor, combined: Tensor, reset: Tensor | None) -> tuple[Tensor, Tensor]:
    out, final = _gate_results(state, combined, reset)
    batch, width = out.shape
    shape = (batch, 1, width)
    run_scan(
        _CELL, shape, (combined, None), (out, None), state=state, reset=reset, final_state=final
    )
    return out, final


def _scan_results(combined: Tensor, state: Tensor, reset: Tensor | None) -> tuple[Tensor, ...]:
    out, final = _results(combined, state, reset, "B, T, 3H")
    return out, final, new_saved(out, out.shape)


def _run_scan(combined: Tensor, state: Tensor, reset: Tensor | None) -> tuple[Tensor, ...]:
    out, final, saved = _scan_results(combined, state, reset)
    run_scan(
        _CELL,
        out.shape,
        (combined, None),
        (out, None),
        state=state,
        reset=reset,
        final_state=final,
        saved=saved,
    )
    return out, final, saved


def _gradients(combined: Tensor, state: Tensor, *_: Tensor | None) -> tuple[Tensor, Tensor]:
    return combined.new_empty(combined.shape), state.new_empty(state.shape)


def _run_backward(
    combined: Tensor,
    state: Tensor,
    reset: Tensor | None,
    saved: Tensor | None,
    out_gradient: Tensor | None,
    final_gradient: Tensor | None,
) -> tuple[Tensor, Tensor]:
    combined_gradient, state_gradient = _gradients(combined, state)
    batch, width = state.shape
    if out_gradient is None:
        out_gradient = combined.new_zeros((*combined.shape[:-1], width))
    run_scan(
        _CELL,
        (batch, combined.shape[1] if combined.dim() == 3 else 1, width),
        (combined, None),
        (out_gradient, None),
        state=state,
        reset=reset,
        final_state=final_gradient,
        saved=saved,
        gradients=(combined_gradient, None, state_gradient),
    )
    return combined_gradient, state_gradient


def _keep_gate(ctx: Any, inputs: Any, output: Any) -> None:
    state, combined, reset = inputs
    ctx.save_for_backward(combined, state, reset, None)


def _gate_backward(ctx: Any, out: Tensor | None, final: Tensor | None) -> tuple[Any, ...]:
    combined, state = _backward(*ctx.saved_tensors, out, final)
    return state, combined, None


def _keep_scan(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(*inputs, output[2])


def _scan_backward(ctx: Any, out: Tensor | None, final: Tensor | None, _: None) -> tuple[Any, ...]:
    return *_backward(*ctx.saved_tensors, out, final), None


_gate = define(
    "mingru_gate(Tensor state, Tensor combined, Tensor? reset) -> (Tensor, Tensor)",
    _run_gate,
    _gate_results,
)
_scan = define(
    "mingru_scan(Tensor combined, Tensor state, Tensor? reset) -> (Tensor, Tensor, Tensor)",
    _run_scan,
    _scan_results,
)
_backward = define(
    "_mingru_backward(Tensor combined, Tensor state, Tensor? reset, Tensor? saved,"
    " Tensor? out_gradient, Tensor? final_gradient) -> (Tensor, Tensor)",
    _run_backward,
    _gradients,
)
with_gradient(_gate, _keep_gate, _gate_backward)
with_gradient(_scan, _keep_scan, _scan_backward)
