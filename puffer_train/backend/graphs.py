"""Turns a function's GPU work into a CUDA graph."""

import contextlib
import ctypes
import functools
import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from puffer_train.backend import arrays, driver
from puffer_train.backend.arrays import Array
from puffer_train.core.device import Device

_NON_BLOCKING = _THREAD_LOCAL = 1  # of CUstream_flags and CUstreamCaptureMode
_UNTIMED = 2  # of CUevent_flags
Record = Callable[[Callable[[], object], Device], Callable[[], None]]


class Replayed:
    """Runs one function again and again: if `enabled`, as a graph once it has run."""

    def __init__(self, device: Device, capturable: bool, *, uses_torch: bool) -> None:
        self.enabled = capturable and device.type == "cuda"
        self._device, self._uses_torch = device, uses_torch
        self._replay: Callable[[], None] | None = None
        self._record: Record | None = None

    @property
    def captured(self) -> bool:
        return self._replay is not None

    def join(self, record: Record) -> None:
        """From now on `run` only asks for the work, as a `Lockstep` records it."""
        self._record, self._replay = record, None

    def run(self, function: Callable[[], object]) -> None:
        if self._record and self._replay is None:
            self.capture(function)
        (self._replay or function)()
        if self.enabled and self._replay is None:
            self._replay = self._captured(function, warm=True)

    def capture(self, function: Callable[[], object]) -> None:
        """Pay for the first run now. The caller puts back what two runs change."""
        if self._record:
            self._replay = self._record(function, self._device)
        elif self.enabled:
            self._replay = self._captured(function, warm=False)
            self._replay()  # the first replay uploads it

    def forget(self) -> None:
        self._replay = None

    def _captured(self, function: Callable[[], object], warm: bool) -> Callable[[], None]:
        if self._uses_torch:
            return capture(function, None if warm else [])
        if not warm:
            function()
        return _graph_of(function, self._device)


def _graph_of(function: Callable[[], object], device: Device) -> Callable[[], None]:
    """Replays a function that has run before, and now only launches kernels, copies and fills."""
    index, graph = device.index, ctypes.c_uint64()
    with driver.entered(index), _no_garbage_collection():
        stream = driver.result("cuStreamCreate", _NON_BLOCKING)
        driver.call("cuStreamBeginCapture_v2", stream, _THREAD_LOCAL)
        driver.capturing.stream = stream
        try:
            function()
        finally:
            driver.capturing.stream = 0
            driver.call("cuStreamEndCapture", stream, ctypes.byref(graph))
            driver.call("cuStreamDestroy_v2", stream)
        handle = driver.result("cuGraphInstantiateWithFlags", graph, 0)
        driver.call("cuGraphDestroy", graph)
    replay = driver.repeatable(index, "cuGraphLaunch", [handle], doing="replaying a graph")
    driver.release_with(replay, "cuGraphExecDestroy", handle, index)
    return replay


def side_by_side(device: Device, one: Callable[[], object], other: Callable[[], object]) -> None:
    """Two branches of the graph that is being captured, and otherwise one call after the other.

    Neither may write what the other touches, and `other` only launches kernels, copies and fills.
    """
    if device.type != "cuda" or not driver.is_capturing(device.index):
        one()
        other()
        return
    with driver.entered(device.index) as trunk:
        before = driver.capturing.stream
        branch = _branch_stream(device.index, threading.get_ident())
        _wait(branch, trunk)
        try:
            one()
            driver.capturing.stream = branch
            other()
        finally:
            driver.capturing.stream = before
            _wait(trunk, branch)


@functools.cache
def _branch_stream(index: int, thread: int) -> int:
    """One for each thread, as several may be capturing."""
    return driver.result("cuStreamCreate", _NON_BLOCKING)


def _wait(stream: int, awaited: int) -> None:
    event = driver.result("cuEventCreate", _UNTIMED)
    driver.call("cuEventRecord", event, awaited)
    driver.call("cuStreamWaitEvent", stream, event, 0)
    driver.call("cuEventDestroy_v2", event)


def capture(
    function: Callable[[], object],
    preserved: Iterable[Array] | None = None,
    generators: Iterable[Any] = (),
) -> Callable[[], None]:
    """A callable that repeats `function`'s work on the current device, torch's own included.

    Capturing runs nothing, and `function` must have run before, so that its libraries are set up.
    Given `preserved`, it is run here once for that, and those arrays are then put back.
    """
    import torch

    ambient, stream = torch.cuda.current_stream(), _torch_stream(torch.cuda.current_device())
    graph = torch.cuda.CUDAGraph()
    for generator in generators:  # beside torch's default one
        graph.register_generator_state(generator)
    stream.wait_stream(ambient)
    with torch.cuda.stream(stream):
        if preserved is not None:
            with preserving(preserved):
                function()
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache: that
        # takes longer than a short run does.
        with _no_garbage_collection():
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
    ambient.wait_stream(stream)
    return graph.replay


@contextlib.contextmanager
def preserving(kept: Iterable[Array]) -> Iterator[None]:
    """Put the arrays' values back afterwards."""
    saved = [(array, arrays.clone(array)) for array in kept]
    try:
        yield
    finally:
        for array, before in saved:
            arrays.copy(array, before)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    # Freeing memory or an old graph in the middle of a capture spoils the capture.
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@functools.cache
def _torch_stream(index: int) -> Any:
    import torch

    # One for good, as cuBLAS keeps a workspace for every stream that it has seen.
    return torch.cuda.Stream(index)
