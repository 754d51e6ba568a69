"""NVIDIA's driver: its calls, its errors, and each GPU's context and current stream.

It is called through ctypes, which loads at once and lets other threads run meanwhile.
"""

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from puffer_train.core import lazy_torch
from puffer_train.core.errors import RunError

_OUT_OF_MEMORY, NO_DEVICE = 2, 100
_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES = 16, 75, 76, 97  # of CUdevice_attribute
_ACTIVE = 1  # of CUstreamCaptureStatus


class CudaError(RunError):
    def __init__(self, status: int, doing: str) -> None:
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(name))
        self.status, self.name = status, (name.value or b"error %d" % status).decode()
        super().__init__(f"CUDA failed while {doing}: {self.name}.")


class Card(NamedTuple):
    """What kernels are sized by."""

    architecture: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_bytes: int  # the most that one block can have


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(function: str, *arguments: Any, doing: str | None = None) -> None:
    """An int goes as a whole word, which serves for a pointer, a size or a flag alike."""
    if status := getattr(_library(), function)(*_words(arguments)):
        raise _failure(status, doing or f"calling {function}")


def _words(arguments: Iterable[Any]) -> list[Any]:
    return [ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments]


def _failure(status: int, doing: str) -> Exception:
    if status == _OUT_OF_MEMORY:
        return MemoryError(f"it ran out while {doing}")
    return CudaError(status, doing)


def result(function: str, *arguments: Any, doing: str | None = None) -> int:
    """The handle or number that the function leaves in its first argument."""
    found = ctypes.c_uint64()
    call(function, ctypes.byref(found), *arguments, doing=doing)
    return found.value


def version() -> tuple[int, int]:
    """The newest CUDA that it runs. Raises OSError if there is no driver."""
    major, rest = divmod(result("cuDriverGetVersion"), 1000)
    return major, rest // 10


@functools.cache
def count() -> int:
    """Of the GPUs that this process may use."""
    call("cuInit", 0, doing="starting the driver")
    return result("cuDeviceGetCount")


@functools.cache
def card(index: int) -> Card:
    attributes = (_MAJOR, _MINOR, _MULTIPROCESSORS, _SHARED_BYTES)
    major, minor, *sizes = (result("cuDeviceGetAttribute", x, _handle(index)) for x in attributes)
    return Card(10 * major + minor, *sizes)


def uuid(index: int) -> bytes:
    found = ctypes.create_string_buffer(16)
    call("cuDeviceGetUuid_v2", found, _handle(index))
    return found.raw


def free_and_total_bytes(index: int) -> tuple[int, int]:
    total = ctypes.c_uint64()
    with entered(index):
        return result("cuMemGetInfo_v2", ctypes.byref(total)), total.value


def _handle(index: int) -> int:
    count()
    return result("cuDeviceGet", index, doing=f"finding cuda:{index}")


@functools.cache
def context(index: int) -> int:
    """The one that torch and every other library use too."""
    try:
        return result("cuDevicePrimaryCtxRetain", _handle(index), doing=f"opening cuda:{index}")
    except MemoryError as error:
        raise RunError(
            f"cuda:{index} is out of memory before the run has begun, so other programs hold it "
            "all. See nvidia-smi, and stop one of them, or choose another --device."
        ) from error


@contextlib.contextmanager
def entered(index: int) -> Iterator[int]:
    """Make the GPU current in this thread, and give the stream that work goes to."""
    call("cuCtxPushCurrent_v2", context(index))
    try:
        yield _stream(index)
    finally:
        _library().cuCtxPopCurrent_v2(None)


def repeatable(
    index: int, function: str, before: Iterable[Any], after: Iterable[Any] = (), *, doing: str
) -> Callable[[], None]:
    """As `call(function, *before, stream, *after)` within `entered`, but converted only once."""
    own, first, last = ctypes.c_uint64(context(index)), _words(before), _words(after)
    push, pop = _library().cuCtxPushCurrent_v2, _library().cuCtxPopCurrent_v2
    work = getattr(_library(), function)

    def repeat() -> None:
        if not (status := push(own)):
            try:
                status = work(*first, ctypes.c_uint64(_stream(index)), *last)
            finally:
                pop(None)
        if status:
            raise _failure(status, doing)

    return repeat


class _Capturing(threading.local):
    stream = 0


capturing = _Capturing()


def _stream(index: int) -> int:
    """The one that is being captured, else torch's current one, which at first is 0."""
    if capturing.stream or not (torch := lazy_torch.on_gpu()):
        return capturing.stream
    return int(torch._C._cuda_getCurrentRawStream(index))  # the public way builds an object


def is_capturing(index: int) -> bool:
    """Whether work goes into a graph, be it torch's or the driver's."""
    status = ctypes.c_int()
    with entered(index) as stream:
        if stream:  # the default stream never does
            call("cuStreamIsCapturing", stream, ctypes.byref(status))
    return status.value == _ACTIVE


def release_with(owner: object, function: str, handle: int, index: int) -> None:
    """Call `function` on the handle once its owner has gone, unless the process is ending."""
    weakref.finalize(owner, _release, function, handle, index, os.getpid()).atexit = False


def _release(function: str, handle: int, index: int, process: int) -> None:
    if process == os.getpid():  # a forked child has no context
        with contextlib.suppress(CudaError), entered(index):  # a GPU's fault is told elsewhere
            call(function, handle)
