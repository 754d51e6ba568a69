"""Turns a function's GPU work into a CUDA graph."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor


class Replayed:
    """Runs one function again and again: if `enabled`, as a graph once it has run."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._replay: Callable[[], None] | None = None

    def run(self, function: Callable[[], object]) -> None:
        (self._replay or function)()
        if self.enabled and self._replay is None:
            self._replay = capture(function)

    def capture(self, function: Callable[[], object]) -> None:
        """Pay for the first run now. The caller puts back what two runs change."""
        if self.enabled:
            self._replay = capture(function, [])
            self._replay()  # the first replay uploads it

    def forget(self) -> None:
        self._replay = None


def capture(
    function: Callable[[], object], preserved: Iterable[Tensor] | None = None
) -> Callable[[], None]:
    """A callable that repeats `function`'s work on the current device.

    Capturing runs nothing, and `function` must have run before, so that its libraries are set up.
    Given `preserved`, it is run here once for that, and those tensors are then put back.
    """
    ambient, stream = torch.cuda.current_stream(), _capture_stream(torch.cuda.current_device())
    graph = torch.cuda.CUDAGraph()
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
def preserving(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Put the tensors' values back afterwards."""
    saved = [(tensor.detach(), tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, before in saved:
            tensor.copy_(before)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    # Destroying an old graph in the middle of a capture spoils the capture.
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@functools.cache
def _capture_stream(index: int) -> torch.cuda.Stream:
    # One for good, as cuBLAS keeps a workspace for every stream that it has seen.
    return torch.cuda.Stream(index)
