"""The structs that the fused kernels take, on either device. Every member is eight bytes wide."""

import struct
from collections.abc import Mapping

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Buffers


def pack(*members: Array | int | None) -> bytes:
    """Numbers, and pointers to contiguous arrays. Structs nest by joining their bytes."""
    words = []
    for member in members:
        if member is None or isinstance(member, int):
            words.append((member or 0) % 2**64)
        else:
            assert arrays.is_contiguous(member)
            words.append(arrays.address(member))
    return struct.pack(f"{len(words)}Q", *words)


def rows(*members: Array) -> bytes:
    """A `Rows` for each: its rows lie at any distance, each in one piece."""
    assert all(map(arrays.has_dense_rows, members))
    return pack(*[word for x in members for word in (arrays.address(x), arrays.stride(x))])


def view(buffers: Buffers) -> bytes:
    """Its struct in csrc/schema.h."""
    return pack(*vars(buffers).values())


def check_on_cpu(
    buffers: Buffers, sizes: Mapping[str, int], *leading: int, strided: bool = False
) -> None:
    """Hold the arrays to their table, as the CPU kernels trust what they are given.

    `leading` axes come before each field's own. `strided` arrays go to the kernel as `rows`.
    """
    is_dense = arrays.has_dense_rows if strided else arrays.is_contiguous
    for name, array in buffers.arrays().items():
        field = buffers.table[name]
        wanted = field.dtype.name, (*leading, *field.shape(sizes)), "cpu"
        found = arrays.dtype_name(array), tuple(array.shape), arrays.device_of(array)
        if found != wanted or not is_dense(array):
            form = "{} of shape {} on {}".format
            gaps = "" if is_dense(array) else ", with gaps"
            raise ValueError(f"{name} must be dense {form(*wanted)}, not {form(*found)}{gaps}")
