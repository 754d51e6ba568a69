"""The structs that the fused kernels take, on either device. Every member is eight bytes wide."""

import functools
import struct
from collections.abc import Mapping

import torch
from torch import Tensor

from puffer_train.backend.buffers import Buffers, dtype_of


def pack(*members: Tensor | int | None) -> bytes:
    """Numbers, and pointers to contiguous tensors. Structs nest by joining their bytes."""
    words = []
    for member in members:
        if member is None or isinstance(member, int):
            words.append((member or 0) % 2**64)
        else:
            assert member.is_contiguous()
            words.append(member.data_ptr())
    return struct.pack(f"{len(words)}Q", *words)


def rows(*tensors: Tensor) -> bytes:
    """A `Rows` for each: its rows lie at any distance, each in one piece."""
    assert all(map(_has_dense_rows, tensors))
    return pack(*[word for tensor in tensors for word in (tensor.data_ptr(), tensor.stride(0))])


def view(buffers: Buffers) -> bytes:
    """Its struct in csrc/schema.h."""
    assert all(x is None or x.is_contiguous() for x in vars(buffers).values())
    return unchecked_view(buffers)


def unchecked_view(buffers: Buffers) -> bytes:
    """For tensors that `check_on_cpu` has just passed."""
    words = [0 if x is None else x.data_ptr() for x in vars(buffers).values()]
    return struct.pack(f"{len(words)}Q", *words)


def check_on_cpu(
    buffers: Buffers, sizes: Mapping[str, int], *leading: int, strided: bool = False
) -> None:
    """Hold the tensors to their table, as the CPU kernels trust what they are given.

    `leading` axes come before each field's own. `strided` tensors go to the kernel as `rows`.
    """
    kind: type = type(buffers)
    for name, shape, dtype in _forms(kind, tuple(sizes.items()), leading):
        if (tensor := getattr(buffers, name)) is None:
            continue
        dense = _has_dense_rows(tensor) if strided else tensor.is_contiguous()
        if not (dense and tensor.shape == shape and tensor.dtype is dtype and tensor.is_cpu):
            raise ValueError(
                f"{name} must be a dense {dtype} tensor of shape {shape} on the CPU, not "
                f"{tensor.dtype} {tuple(tensor.shape)} (strides {tensor.stride()}) on "
                f"{tensor.device}"
            )


@functools.lru_cache
def _forms(
    kind: type[Buffers], sizes: tuple[tuple[str, int], ...], leading: tuple[int, ...]
) -> list[tuple[str, tuple[int, ...], torch.dtype]]:
    fields, known = kind.table.items(), dict(sizes)
    return [(name, (*leading, *field.shape(known)), dtype_of(field)) for name, field in fields]


def _has_dense_rows(tensor: Tensor) -> bool:
    return tensor.dim() == 1 or tensor.shape[1] <= 1 or tensor.stride(1) == 1
