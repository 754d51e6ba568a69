"""Compiles CUDA kernels side by side, loads them, and launches them on the current stream."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from puffer_train.backend import driver, nvrtc
from puffer_train.backend.driver import Card as Card
from puffer_train.backend.quotas import usable_cores
from puffer_train.core import lazy_torch, paths
from puffer_train.core.device import Device
from puffer_train.core.errors import RunError, UsageError

OLDEST_ARCHITECTURE = 80
WARP = 32
_PLAIN_SHARED_BYTES = 48 * 1024  # a kernel must ask for more than this
_MOST_SHARED_BYTES = 8  # of CUfunction_attribute
_EARLY = (ctypes.c_uint64 * 9)(6, 1)  # a CUlaunchAttribute: programmatic stream serialization
_EARLY_IN_GRAPHS = (12, 3)  # the first driver that captures it
Shape = int | Sequence[int]
AnyDevice = Any  # a Device, or torch's own


def card(device: AnyDevice) -> Card:
    return driver.card(_index(device))


def _index(device: AnyDevice) -> int:
    return int(lazy_torch.loaded().cuda.current_device() if device.index is None else device.index)


def unavailable(device: AnyDevice) -> str | None:
    """Why the CUDA kernels cannot run on this device, if they cannot."""
    if device.type != "cuda":
        return f"there are no GPU kernels for {device.type}"
    if lazy_torch.build().hip:
        return "the kernels need an NVIDIA GPU, and this is a ROCm build of PyTorch"
    if (architecture := card(device).architecture) < OLDEST_ARCHITECTURE:
        return (
            "the kernels need a GPU of compute capability 8.0 or newer, and this one has "
            f"{architecture / 10}"
        )
    if reason := nvrtc.unavailable():
        # The bindings look for the NVRTC of their own major version, and torch brings its own.
        major = (lazy_torch.build().cuda or "13").split(".")[0]
        return f"{reason}; `pip install 'cuda-bindings=={major}.*'` mends that"
    return None


def starts_early(card: Card) -> bool:
    return card.architecture >= 90


def serves(device: Device) -> bool:
    """Whether the trainer's own arithmetic runs as kernels there. Else its definition does."""
    return unavailable(device) is None


class Launch(NamedTuple):
    module: "Module"
    name: str
    sizes: tuple[int, ...]  # of the grid, then of a block
    shared_bytes: int
    arguments: bytes  # each padded to whole words


class _Mode(threading.local):
    rehearsing = False
    recorded: list[Launch] | None = None


_mode = _Mode()


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Within it a launch is only listed."""
    _mode.recorded = launches = list[Launch]()
    try:
        yield launches
    finally:
        _mode.recorded = None


@contextlib.contextmanager
def off_the_record() -> Iterator[None]:
    recorded, _mode.recorded = _mode.recorded, None
    try:
        yield
    finally:
        _mode.recorded = recorded


def is_recording() -> bool:
    return _mode.recorded is not None


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Within it a launch only sets its kernel compiling, so that several compile at once."""
    before, _mode.rehearsing = _mode.rehearsing, True
    try:
        yield
    finally:
        _mode.rehearsing = before


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, usable_cores()), "puffer-nvrtc")


class Module:
    """The kernels of one file. It is compiled for a device when it is first launched there."""

    def __init__(self, source: nvrtc.Source) -> None:
        self.source = source
        self._compiling: dict[int, Future[bytes]] = {}
        self._loaded: dict[int, int] = {}
        self._functions: dict[tuple[int, str], int] = {}

    def launch(
        self,
        name: str,
        device: AnyDevice,
        grid: Shape,
        block: Shape,
        *arguments: object,
        shared_bytes: int = 0,
        early: bool = False,
    ) -> None:
        """Pass an array as a pointer, None as null, an int as i64 and a float as float.

        Bytes and ctypes objects go by value. An empty grid launches nothing. An `early` kernel may
        start before the last one has ended: see `await_last_kernel` in csrc/cuda/ptx.h.
        """
        sizes = (*_three(grid), *_three(block))
        if 0 in sizes:
            return
        values = [_by_value(argument) for argument in arguments]
        if _mode.recorded is not None:
            words = b"".join(bytes(x) + bytes(-ctypes.sizeof(x) % 8) for x in values)
            _mode.recorded.append(Launch(self, name, sizes, shared_bytes, words))
            return
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        self._launch(name, device, sizes, shared_bytes, ctypes.addressof(pointers), early)

    def launch_over(
        self, count: int, name: str, device: AnyDevice, *arguments: object, early: bool = False
    ) -> None:
        """With at least `count` threads, in whole warps."""
        self.launch(name, device, *_over(count), *arguments, early=early)

    def prepared_over(
        self, count: int, name: str, device: AnyDevice, *arguments: object
    ) -> Callable[[], None]:
        """A `launch_over` to be made often. A ctypes object goes as it stands at each of them."""
        grid, block = _over(count)
        values = [_by_value(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        launch = self._repeatable(
            name, device, (grid, 1, 1, block, 1, 1), ctypes.addressof(pointers)
        )
        vars(launch)["kept"] = arguments, values, pointers  # it has only their addresses
        return launch

    @functools.cached_property
    def in_lockstep(self) -> "Module":
        """The same kernels, for several runs at once."""
        return module(self.source.file, **dict(self.source.constants), PT_LOCKSTEP=True)

    def compile(self, device: AnyDevice, *, wait: bool) -> None:
        if not self._loaded and (reason := unavailable(device)):
            raise UsageError(f"{self.source.file} cannot run, as {reason}. Use --device cpu.")
        index = _index(device)
        if index not in self._loaded and index not in self._compiling:
            architecture = card(device).architecture
            self._compiling[index] = _compilers().submit(nvrtc.compiled, self.source, architecture)
        if wait and index in self._compiling:
            self._compiling[index].result()

    def _launch(
        self,
        name: str,
        device: AnyDevice,
        sizes: Sequence[int],
        shared: int,
        arguments: int,
        early: bool,
    ) -> None:
        self.compile(device, wait=False)
        if _mode.rehearsing:
            return
        index = _index(device)
        with driver.entered(index) as stream:
            function = self._function(name, index)
            if shared > _PLAIN_SHARED_BYTES // 2:  # its static shared memory counts too
                limit = (_MOST_SHARED_BYTES, shared)
                driver.call("cuFuncSetAttribute", function, *limit, doing=f"sizing {name}")
            doing = f"launching {name}"
            if early and starts_early(card(device)) and driver.version() >= _EARLY_IN_GRAPHS:
                config = struct.pack("7IQQQ", *sizes, shared, stream, ctypes.addressof(_EARLY), 1)
                driver.call("cuLaunchKernelEx", config, function, arguments, 0, doing=doing)
            else:
                launch = (function, *sizes, shared, stream, arguments, 0)
                driver.call("cuLaunchKernel", *launch, doing=doing)

    def _repeatable(
        self, name: str, device: AnyDevice, sizes: Sequence[int], arguments: int
    ) -> Callable[[], None]:
        self.compile(device, wait=True)
        with driver.entered(index := _index(device)):
            before = self._function(name, index), *sizes, 0
        return driver.repeatable(
            index, "cuLaunchKernel", before, (arguments, 0), doing=f"launching {name}"
        )

    def _function(self, name: str, index: int) -> int:
        if index not in self._loaded:
            self._loaded[index] = self._load(self._compiling.pop(index).result())
        if (index, name) not in self._functions:
            wanted = (self._loaded[index], name.encode())
            found = driver.result("cuModuleGetFunction", *wanted, doing=f"finding {name}")
            self._functions[index, name] = found
        return self._functions[index, name]

    def _load(self, code: bytes) -> int:
        try:
            return driver.result("cuModuleLoadData", code, doing=f"loading {self.source.file}")
        except driver.CudaError as error:
            if not any(word in error.name for word in ("IMAGE", "PTX", "BINARY")):
                raise
            raise RunError(
                "{} The driver, which runs CUDA {}.{}, may be older than NVRTC: update it. ".format(
                    error, *driver.version()
                )
                + f"If NVRTC has been replaced since, delete {paths.cache_dir()}."
            ) from None


def module(file: str, **constants: object) -> Module:
    """A file of csrc/cuda, with each constant defined as a macro."""
    return _module(nvrtc.Source.of(file, constants))


_module = functools.cache(Module)


def _over(count: int) -> tuple[int, int]:
    block = min(-(-count // WARP), 4) * WARP
    return count and -(-count // block), block


def _three(shape: Shape) -> tuple[int, ...]:
    return (shape, 1, 1) if isinstance(shape, int) else (*shape, 1, 1)[:3]


def _by_value(argument: Any) -> Any:
    if argument is None:
        return ctypes.c_void_p()
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    if isinstance(argument, bytes | bytearray):
        return (ctypes.c_char * len(argument)).from_buffer_copy(argument)
    if isinstance(argument, np.ndarray):  # under an emulator
        return ctypes.c_void_p(argument.ctypes.data)
    return ctypes.c_void_p(argument.data_ptr()) if hasattr(argument, "data_ptr") else argument
