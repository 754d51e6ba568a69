"""Memory on a GPU, which kernels read and write, and which torch can see without a copy."""

import ctypes
import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from puffer_train.backend import driver
from puffer_train.core import lazy_torch
from puffer_train.core.device import Device

if TYPE_CHECKING:
    from torch import Tensor


class Allocation:
    """Freed with its last view. Freeing waits for the GPU, so no queued kernel outlives it."""

    def __init__(self, size: int, device: Device) -> None:
        self.size, self.device = max(size, 8), device
        self.source: np.ndarray | None = None
        with driver.entered(device.index):
            try:
                self.address = self._allocate()
            except MemoryError:
                if not (torch := lazy_torch.on_gpu()):
                    raise
                torch.cuda.empty_cache()  # torch keeps what its tensors have freed
                self.address = self._allocate()
        driver.release_with(self, "cuMemFree_v2", self.address, device.index)

    def _allocate(self) -> int:
        return driver.result("cuMemAlloc_v2", self.size, doing=f"taking {self.size:,} bytes")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "shape": (self.size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }


class GpuArray:
    """As much of a NumPy array as describes memory: a shape, strides, and views by slicing."""

    def __init__(
        self,
        allocation: Allocation,
        dtype: np.dtype,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None = None,
        offset: int = 0,
    ) -> None:
        """`strides` and `offset` are in bytes."""
        self._allocation, self._offset = allocation, offset
        self.dtype, self.shape, self.device = dtype, shape, allocation.device
        self.strides = _dense_strides(shape, dtype.itemsize) if strides is None else strides
        self._is_whole = strides is None
        self.ndim, self.itemsize = len(shape), dtype.itemsize
        self.nbytes = math.prod(shape) * dtype.itemsize

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: np.dtype, device: Device) -> "GpuArray":
        return cls(Allocation(math.prod(shape) * dtype.itemsize, device), dtype, shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"GpuArray({self.dtype}, {self.shape}, {self.device})"

    def data_ptr(self) -> int:
        return self._allocation.address + self._offset

    def keep(self, source: np.ndarray) -> np.ndarray:
        """What it is filled from lives as long as its memory, so nobody need wait for that copy."""
        self._allocation.source = source
        return source

    def is_contiguous(self) -> bool:
        if self._is_whole:
            return True
        dense = zip(
            self.shape, self.strides, _dense_strides(self.shape, self.itemsize), strict=True
        )
        return not self.nbytes or all(size == 1 or own == usual for size, own, usual in dense)

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "GpuArray":
        chosen = index if isinstance(index, tuple) else (index,)
        chosen += (slice(None),) * (self.ndim - len(chosen))
        shape, strides, offset = [], [], self._offset
        for part, size, stride in zip(chosen, self.shape, self.strides, strict=True):
            taken = range(size)[part]
            offset += stride * (taken if isinstance(taken, int) else taken.start)
            if isinstance(taken, range):
                shape.append(len(taken))
                strides.append(stride * taken.step)
        return GpuArray(self._allocation, self.dtype, tuple(shape), tuple(strides), offset)

    def reshape(self, shape: tuple[int, ...]) -> "GpuArray":
        assert self.is_contiguous() and math.prod(shape) == math.prod(self.shape)
        return GpuArray(self._allocation, self.dtype, tuple(shape), None, self._offset)

    @cached_property
    def tensor(self) -> "Tensor":
        """The same memory, which the tensor keeps alive."""
        import torch

        dtype = getattr(torch, self.dtype.name)
        if not self.nbytes:
            return torch.empty(self.shape, dtype=dtype, device=self.device)
        whole = torch.as_tensor(self._allocation, device=self.device).view(dtype)
        strides = [stride // self.itemsize for stride in self.strides]
        return whole.as_strided(self.shape, strides, self._offset // self.itemsize)


def _dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def pinned(shape: tuple[int, ...], dtype: np.dtype, device: Device) -> np.ndarray:
    """Host memory that a GPU copies to and from on its own, so that a graph can hold the copy."""
    size = max(math.prod(shape) * dtype.itemsize, 1)
    with driver.entered(device.index):
        address = driver.result("cuMemAllocHost_v2", size, doing=f"pinning {size:,} bytes")
    memory: Any = (ctypes.c_char * size).from_address(address)
    driver.release_with(memory, "cuMemFreeHost", address, device.index)
    return np.ndarray(shape, dtype, memory)
