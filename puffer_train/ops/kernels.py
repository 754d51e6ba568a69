"""Handing tensors to a CPU or CUDA kernel, as the struct that csrc/ops/array.h describes."""

import struct
from collections.abc import Sequence
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from puffer_train.backend import cpu, cuda

# `enum class Type`; 0 stands for None.
TYPES = {
    torch.float32: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
    torch.float64: 4,
    torch.int32: 5,
    torch.int64: 6,
    torch.bool: 7,
}
CUDA_NAMES = {torch.float32: "float", torch.bfloat16: "bf16", torch.float16: "f16"}
WARP = 32
EARLY = True  # of a kernel that awaits the last one itself

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)


def uses_cuda(tensor: Tensor) -> bool:
    return tensor.is_cuda


def can_read(tensor: Tensor) -> bool:
    """The host cannot read a value on the meta device, or while a CUDA graph is recorded."""
    if not tensor.is_cuda:
        return not tensor.is_meta
    with torch.cuda.device(tensor.device):
        return not torch.cuda.is_current_stream_capturing()


def parts_of(count: int, size: int) -> int:
    return (count + size - 1) // size


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def dense_rows(tensor: MaybeTensor) -> MaybeTensor:
    """With its last dimension contiguous; a copy only if it is not."""
    return tensor if tensor is None or tensor.stride(-1) == 1 else tensor.contiguous()


def blank(tensor: Tensor) -> Tensor:
    """Contiguous, unlike `torch.empty_like`."""
    return tensor.new_empty(tensor.shape)


def vector_width(wanted: int, width: int, tensors: Sequence[Tensor | None]) -> int:
    """The most elements, up to a power of two `wanted`, that every row can be accessed by."""
    offsets = wanted | width
    for tensor in tensors:
        if tensor is not None:
            offsets |= tensor.data_ptr() // tensor.element_size()
            for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False):
                offsets |= stride if size > 1 else 0
    return offsets & -offsets


@cache
def _format(integers: int, reals: int) -> struct.Struct:
    return struct.Struct("q" * integers + "f4x" * reals)


class Call:
    """One kernel's arguments. It keeps the tensors alive; the first gives the device."""

    __slots__ = ("arrays", "packed")

    def __init__(
        self, arrays: Sequence[Tensor | None], integers: Sequence[int], reals: Sequence[float] = ()
    ) -> None:
        fields: list[int] = []
        for array in arrays:
            if array is None:
                fields += (0, 0, 0, 0, 0)
            else:
                fields += (array.data_ptr(), TYPES[array.dtype], *array.stride(), 0, 0, 0)[:5]
        self.arrays = arrays
        self.packed = _format(len(fields) + len(integers), len(reals)).pack(
            *fields, *integers, *reals
        )

    @property
    def types(self) -> str:
        """For `PT_TYPES`, with which a CUDA kernel knows each array's type when it is compiled."""
        return "t" + "".join([str(0 if a is None else TYPES[a.dtype]) for a in self.arrays])

    def on_cpu(self, kernel: str) -> None:
        cpu.kernel(kernel)(self.packed)

    def on_cuda(
        self, kernel: str, blocks: int, threads: int, early: bool = False, /, **constants: int | str
    ) -> None:
        """`kernel` is the name of its file too."""
        first = self.arrays[0]
        assert first is not None
        if blocks:
            module = cuda.module(f"{kernel}.cu", **constants)
            module.launch(kernel, first.device, blocks, threads, self.packed, early=early)


def sum_rows(partials: Tensor, dtype: torch.dtype) -> Tensor:
    """The (width,) sum of (parts, width) float32, whose bits do not depend on any thread count."""
    parts, width = partials.shape
    total = partials.new_empty(width, dtype=dtype)
    call = Call((partials, total), (parts, width))
    if uses_cuda(partials):
        call.on_cuda("sum_rows", parts_of(width, 4), 4 * WARP)
    else:
        call.on_cpu("sum_rows")
    return total
