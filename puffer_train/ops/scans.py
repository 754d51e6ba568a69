"""Running a cell of csrc/ops/scan.h along time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from puffer_train.ops import kernels
from puffer_train.ops.kernels import Call, dense_rows, parts_of

CHUNK = 8  # kScanChunk

# Channels for each GPU thread. A scan needs many threads; a single step has enough for wide loads.
SCAN_VECTOR = 2
STEP_VECTOR = 4
THREADS = 128

Parts = Sequence[Tensor | None]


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
