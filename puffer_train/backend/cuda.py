"""Loads CUDA kernels and launches them on torch's current stream."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from puffer_train.backend import nvrtc
from puffer_train.core.errors import RunError, UsageError

OLDEST_ARCHITECTURE = 80
_PLAIN_SHARED_BYTES = 48 * 1024  # a kernel must ask for more than this
Shape = int | Sequence[int]


@dataclass(frozen=True)
class Card:
    """What kernels are sized by."""

    architecture: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_bytes: int  # the most that one block can have


@functools.cache
def card(device: torch.device) -> Card:
    found: Any = torch.cuda.get_device_properties(device)
    architecture = 10 * found.major + found.minor
    return Card(architecture, found.multi_processor_count, found.shared_memory_per_block_optin)


def unavailable(device: torch.device) -> str | None:
    """Why the CUDA kernels cannot run on this device, if they cannot."""
    if device.type != "cuda":
        return f"there are no GPU kernels for {device.type}"
    if torch.version.hip:
        return "the kernels need an NVIDIA GPU, and this is a ROCm build of PyTorch"
    if (architecture := card(device).architecture) < OLDEST_ARCHITECTURE:
        return (
            "the kernels need a GPU of compute capability 8.0 or newer, and this one has "
            f"{architecture / 10}"
        )
    if reason := nvrtc.unavailable():
        # The bindings look for the NVRTC of their own major version, and torch brings its own.
        major = (torch.version.cuda or "13").split(".")[0]
        return f"{reason}; `pip install 'cuda-bindings=={major}.*'` mends that"
    return None


class Module:
    """The kernels of one file. It is compiled for a device when it is first launched there."""

    def __init__(self, source: nvrtc.Source) -> None:
        self.source = source
        self._loaded: dict[int, Any] = {}
        self._functions: dict[tuple[int, str], Any] = {}

    def launch(
        self,
        name: str,
        device: torch.device,
        grid: Shape,
        block: Shape,
        *arguments: object,
        shared_bytes: int = 0,
    ) -> None:
        """Pass a tensor as a pointer, None as null, an int as i64 and a float as float.

        Bytes and ctypes objects go by value. An empty grid launches nothing.
        """
        sizes = (*_three(grid), *_three(block))
        if 0 in sizes:
            return
        values = [_by_value(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        self._launch(name, device, sizes, shared_bytes, ctypes.addressof(pointers))

    def _launch(
        self, name: str, device: torch.device, sizes: Sequence[int], shared: int, arguments: int
    ) -> None:
        if not self._loaded and (reason := unavailable(device)):
            raise UsageError(f"{self.source.file} cannot run, as {reason}. Use --device cpu.")
        driver = _driver()
        index = torch.cuda.current_device() if device.index is None else device.index
        stream = torch.cuda.current_stream(index).cuda_stream
        with _context(index):
            function = self._function(name, index)
            if shared > _PLAIN_SHARED_BYTES // 2:  # its static shared memory counts too
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _checked(driver.cuFuncSetAttribute(function, limit, shared), f"sizing {name}")
            launched = driver.cuLaunchKernel(function, *sizes, shared, stream, arguments, 0)
            _checked(launched, f"launching {name}")

    def _function(self, name: str, index: int) -> Any:
        if (index, name) not in self._functions:
            driver = _driver()
            if index not in self._loaded:
                code = nvrtc.compiled(self.source, card(torch.device("cuda", index)).architecture)
                loaded = driver.cuModuleLoadData(code)
                self._loaded[index] = _checked(loaded, f"loading {self.source.file}")
            found = driver.cuModuleGetFunction(self._loaded[index], name.encode())
            self._functions[index, name] = _checked(found, f"finding {name}")
        return self._functions[index, name]


def module(file: str, **constants: object) -> Module:
    """A file of csrc/cuda, with each constant defined as a macro."""
    return _module(nvrtc.Source.of(file, constants))


_module = functools.cache(Module)


def _three(shape: Shape) -> tuple[int, ...]:
    return (shape, 1, 1) if isinstance(shape, int) else (*shape, 1, 1)[:3]


def _by_value(argument: object) -> Any:
    if argument is None:
        return ctypes.c_void_p()
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    if isinstance(argument, bytes | bytearray):
        return (ctypes.c_char * len(argument)).from_buffer_copy(argument)
    return argument


@contextlib.contextmanager
def _context(index: int) -> Iterator[None]:
    # Another device may be current, or none at all on one of autograd's threads.
    _checked(_driver().cuCtxPushCurrent(_primary_context(index)), "entering the device")
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent()


@functools.cache
def _primary_context(index: int) -> Any:
    handle = _checked(_driver().cuDeviceGet(index), "finding the device")
    return _checked(_driver().cuDevicePrimaryCtxRetain(handle), "opening the device")


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(result: tuple[Any, ...], doing: str) -> Any:
    if int(result[0]):
        raise RunError(f"CUDA failed while {doing}: {result[0].name}.")
    return result[-1]
