"""MinGRU: one step, and a scan over many, on the cells of csrc/ops/scan.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from puffer_train.core.errors import UsageError
from puffer_train.ops import kernels, reference
from puffer_train.ops.checks import FLAGS, FLOAT32, FLOATS, expect, leading
from puffer_train.ops.kernels import Call, blank, dense_rows, parts_of
from puffer_train.ops.library import define, or_reference

CHUNK = 8  # kScanChunk

# Channels for each GPU thread. A scan needs many threads; a single step has enough for wide loads.
SCAN_VECTOR = 2
STEP_VECTOR = 4
THREADS = 128

Pair = tuple[Tensor, Tensor | None]


def new_saved(out: Tensor, states: int = 1) -> Tensor:
    """Room for the states that the backward pass of a (B, T, H) scan starts its chunks from."""
    batch, steps, width = out.shape
    later_chunks = torch.sym_max(steps - 1, 0) // CHUNK
    return out.new_empty((batch, later_chunks, states, width), dtype=torch.float32)


def run_scan(
    cell: str,
    inputs: Pair,
    outputs: Pair,
    state: Tensor | None = None,
    reset: Tensor | None = None,
    final_state: Tensor | None = None,
    saved: Tensor | None = None,
    gradients: Sequence[Tensor | None] = (None, None, None),
) -> None:
    """Forward; or backward, into the `gradients` of the inputs and the state, if there are any.

    `outputs` and `final_state` are then their own gradients. A single step may leave T out.
    """
    if inputs[0].is_meta:
        return
    size = outputs[0].shape
    shape = batch, steps, width = size if len(size) == 3 else (size[0], 1, size[1])
    *streams, state, final_state = map(dense_rows, (*inputs, *outputs, state, final_state))
    call = Call((*streams, state, reset, final_state, saved, *gradients), shape)
    backward = gradients[0] is not None
    if not kernels.uses_cuda(inputs[0]):
        call.on_cpu(f"{cell}_backward" if backward else f"{cell}_forward")
        return
    single = steps == 1
    wanted = STEP_VECTOR if single else SCAN_VECTOR
    vector = kernels.vector_width(wanted, width, (*streams, state, final_state))
    call.on_cuda(
        "scan",
        parts_of(batch * width // vector, THREADS),
        THREADS,
        kernels.EARLY,
        PT_CELL=cell,
        PT_BACKWARD=int(backward),
        PT_FLOAT=kernels.CUDA_NAMES[inputs[0].dtype],
        PT_VECTOR=vector,
        PT_SINGLE_STEP=int(single),
        # Addressing is a large part of one short step, and a model has few widths.
        PT_WIDTH=width if single and state is not None else 0,
        PT_WHOLE_CHUNKS=int(single or steps % CHUNK == 0),
    )


def _results(combined: Tensor, state: Tensor, reset: Tensor | None, shape: str) -> list[Tensor]:
    *rows, tripled = leading("combined", combined, shape, FLOATS)
    if tripled % 3:
        raise UsageError(f"combined must end in three equal parts, but its last size is {tripled}")
    width, device = tripled // 3, combined.device
    expect("state", state, (rows[0], width), FLOAT32, device)
    expect("reset", reset, tuple(rows), FLAGS, device)
    return [combined.new_empty((*rows, width)), blank(state)]


def _scan_backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    combined, state, reset, saved, out, final = arguments
    if out is None:
        out = combined.new_zeros((*combined.shape[:-1], state.shape[1]))
    gradients = blank(combined), None, blank(state)
    run_scan("MinGruCell", (combined, None), (out, None), state, reset, final, saved, gradients)
    return gradients[::2]


def _gate_backward(state: Tensor, combined: Tensor, reset: Any, *upstream: Any) -> Any:
    return _scan_backward(combined, state, reset, None, *upstream)


@or_reference(reference.mingru_gate)
@define(_gate_backward, of="combined state", outputs=2)
def mingru_gate(
    state: Tensor, combined: Tensor, reset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One step. Gives `out` (B, H) and the next state.

    `state` is (B, H) float32, and `combined` (B, 3H): hidden, gate and proj. `reset` (B,) zeroes
    the state before the step.
    """
    out, final = _results(combined, state, reset, "B, 3H")
    run_scan("MinGruCell", (combined, None), (out, None), state, reset, final)
    return out, final


@or_reference(reference.mingru_scan)
@define(_scan_backward, of="combined state", outputs=2)
def mingru_scan(
    combined: Tensor, state: Tensor, reset: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """T steps of `mingru_gate`: `combined` is (B, T, 3H) and `reset` (B, T).

    Gives `out` (B, T, H) and the last state. No gradient crosses a reset.
    """
    out, final = _results(combined, state, reset, "B, T, 3H")
    saved = new_saved(out)
    run_scan("MinGruCell", (combined, None), (out, None), state, reset, final, saved)
    return out, final, saved
