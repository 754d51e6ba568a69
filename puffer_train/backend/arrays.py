"""The few things that the trainer does to an array, wherever it lies.

It is a NumPy array on the CPU, and a `GpuArray` on a GPU. A GPU that the kernels cannot run on has
torch's tensors instead, and a tensor may stand in for an array anywhere.
"""

import functools
import math
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from puffer_train.backend import cuda, driver, gpu_array
from puffer_train.backend.gpu_array import GpuArray
from puffer_train.core.device import CPU, Device

if TYPE_CHECKING:
    from torch import Tensor

Array: TypeAlias = Any
_MOST_QUEUED_BYTES = 1 << 16


def is_tensor(array: Array) -> bool:
    return not isinstance(array, np.ndarray | np.generic | GpuArray)


def tensor(array: Array) -> "Tensor":
    """The same memory as torch sees it. This imports torch."""
    if isinstance(array, np.ndarray):
        import torch

        return torch.from_numpy(array)
    found: Tensor = array.tensor if isinstance(array, GpuArray) else array
    return found


def namespace(array: Array) -> Any:
    """NumPy or torch, for a definition that is written in what the two have in common."""
    if not is_tensor(array):
        return np
    import torch

    return torch


def device_of(array: Array) -> Device:
    return CPU if isinstance(array, np.ndarray) else Device(array.device)


def dtype_name(array: Array) -> str:
    return _name_of(array.dtype)


@functools.cache
def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def size(array: Array) -> int:
    return math.prod(array.shape)


def address(array: Array) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())


def is_contiguous(array: Array) -> bool:
    return bool(
        array.flags.c_contiguous if isinstance(array, np.ndarray) else array.is_contiguous()
    )


def stride(array: Array, axis: int = 0) -> int:
    """In elements."""
    return int(array.stride(axis) if is_tensor(array) else array.strides[axis] // array.itemsize)


def has_dense_rows(array: Array) -> bool:
    return bool(array.ndim == 1 or array.shape[1] <= 1 or not len(array) or stride(array, 1) == 1)


def full(shape: tuple[int, ...], dtype: str, device: Device, value: float = 0) -> Array:
    if device.type == "cpu":
        return np.full(shape, value, dtype) if value else np.zeros(shape, dtype)
    if cuda.serves(device):
        array = GpuArray.empty(shape, np.dtype(dtype), device)
        _set_memory(array, value)
        return array
    import torch

    return torch.full(shape, value, dtype=getattr(torch, dtype), device=device)


def placed(values: Array, device: Device) -> Array:
    """A copy on the device, made now even if launches are being recorded."""
    array = full(tuple(values.shape), dtype_name(values), device)
    # Waiting costs a turn on a GPU that other processes share.
    queued = isinstance(array, GpuArray) and isinstance(values, np.ndarray)
    queued = queued and array.nbytes <= _MOST_QUEUED_BYTES
    with cuda.off_the_record():
        copy(array, array.keep(values.copy()) if queued else values, wait=not queued)
    return array


def clone(array: Array) -> Array:
    return array.detach().clone() if is_tensor(array) else placed(array, device_of(array))


def on_host(array: Array) -> np.ndarray:
    """The array itself if it lies on the CPU, and else a copy, which waits for the GPU."""
    if isinstance(array, GpuArray):
        copy(found := np.empty(array.shape, array.dtype), array)
        return found
    return array.detach().cpu().numpy() if is_tensor(array) else array


def staging_for(array: Array) -> np.ndarray:
    """A copy on the host, in the memory that is the quickest to exchange with the array."""
    if not isinstance(array, GpuArray):
        return on_host(array)
    copy(staging := gpu_array.pinned(array.shape, array.dtype, array.device), array)
    return staging


def fill(array: Array, value: float) -> None:
    if cuda.is_recording():
        assert is_contiguous(array) and array.itemsize == 4
        word, device = int(np.array(value, array.dtype).view(np.uint32)), device_of(array)
        count = size(array)
        cuda.module("rollout.cu").launch_over(count, "fill_words", device, array, word, count)
    elif isinstance(array, GpuArray):
        _set_memory(array, value)
    else:
        array[...] = value


def _set_memory(array: GpuArray, value: float) -> None:
    assert array.is_contiguous()
    pattern = np.array(value, array.dtype).tobytes()
    width = 1 if len(set(pattern)) == 1 else array.itemsize
    if width == 8:
        _copy_on_gpu(array, np.full(array.shape, value, array.dtype), wait=True)
    elif array.nbytes:
        word, count = int.from_bytes(pattern[:width], "little"), array.nbytes // width
        with driver.entered(array.device.index) as stream:
            driver.call(f"cuMemsetD{8 * width}Async", array.data_ptr(), word, count, stream)


def copy(target: Array, source: Array, *, wait: bool = True) -> None:
    """Of one shape. Between a GPU and the host it is done on return, unless `wait` is false."""
    # Torch's own copy would pass by a graph that the driver is capturing.
    if cuda.is_recording() or (driver.capturing.stream and any(map(is_tensor, (target, source)))):
        if size(target):
            copy_rows(target, source, device_of(target))
    elif isinstance(target, np.ndarray) and isinstance(source, np.ndarray):
        target[...] = source
    elif is_tensor(target) or is_tensor(source):
        tensor(target).detach().copy_(tensor(source).detach())
    else:
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        if target.nbytes:
            _copy_on_gpu(target, source, wait)


def _copy_on_gpu(target: Array, source: Array, wait: bool) -> None:
    within = isinstance(target, GpuArray) and isinstance(source, GpuArray)
    device = (target if isinstance(target, GpuArray) else source).device
    if isinstance(source, np.ndarray) and not is_contiguous(source):
        source = source.copy()
    if is_contiguous(target) and is_contiguous(source):
        with driver.entered(device.index) as stream:
            driver.call("cuMemcpyAsync", address(target), address(source), target.nbytes, stream)
            if wait and not within:
                driver.call("cuStreamSynchronize", stream, doing="waiting for the GPU")
    else:
        assert within and target.ndim <= 2 and has_dense_rows(target) and has_dense_rows(source)
        copy_rows(target, source, device)


def copy_rows(target: Array, source: Array, device: Device, only: Array | None = None) -> None:
    """As a kernel: rows that lie at any distance, or `only` those whose flag is set."""
    unit = 4 if target.itemsize % 4 == 0 else 1
    per_element = target.itemsize // unit
    width = size(target) // len(target) * per_element
    sides = [x for array in (target, source) for x in (array, stride(array) * per_element)]
    kernel, arguments = f"copy_rows_of_{unit}", (*sides, only, len(target), width)
    cuda.module("rollout.cu").launch_over(len(target) * width, kernel, device, *arguments)


def take_rows(target: Array, source: Array, chosen: Array) -> None:
    """Of two or three axes. `target` is contiguous, and may be the narrower in the last."""
    if not cuda.serves(device := device_of(target)):
        target[...] = source[chosen, ..., : target.shape[-1]]
    elif count := size(target):
        lines = math.prod(target.shape[1:-1])
        sizes = stride(source, source.ndim - 2), chosen, lines, target.shape[-1], count
        kernel = f"take_rows_of_{target.itemsize}"
        cuda.module("rollout.cu").launch_over(count, kernel, device, target, source, *sizes)


def advance(counter: Array, steps: int) -> None:
    """Add to a (1,) int64, without waiting for the device."""
    if isinstance(counter, GpuArray) or cuda.is_recording():
        cuda.module("rollout.cu").launch("advance", device_of(counter), 1, 1, counter, steps)
    else:
        counter += steps
