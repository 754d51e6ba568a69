"""The CPU extension: its kernels, their instruction set and their threads.

A kernel's pointer takes a tensor, a contiguous array, a ctypes object, an address or None. Nothing
checks what it points to: that is the caller's job. This module does not import torch.
"""

import importlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from puffer_train.backend.quotas import default_threads as default_threads
from puffer_train.core import lazy_torch
from puffer_train.core.errors import UsageError

Kernel = Callable[..., Any]

# In the order of `enum class Isa` in csrc/cpu/kernel.h.
ISAS = ("baseline", "avx2", "avx512")

_forced_isa: str | None = None
_asked_threads = 0


@cache
def _extension() -> ModuleType | str:
    """The module, or why there is none."""
    try:
        module = importlib.import_module("puffer_train._native")
    except ImportError as error:
        record = Path(__file__).parent.with_name("_native_failure.txt")
        lines = record.read_text().splitlines() if record.exists() else [str(error)]
        cause = next((line for line in lines if "error:" in line), lines[0])
        return (
            f"the CPU extension is not built ({cause}). "
            "Install GCC or Clang and Python's headers (python3-dev), then install "
            "puffer-train again"
        )
    if not any(map(module.kernels_for, range(len(ISAS)))):
        return (
            "the CPU extension was built for another processor. Run scripts/puffer on this "
            "machine, or `pip install .`, which builds it for all"
        )
    return module


def unavailable() -> str | None:
    """Why the kernels cannot run, if they cannot."""
    extension = _extension()
    return extension if isinstance(extension, str) else None


def _module() -> ModuleType:
    extension = _extension()
    if isinstance(extension, str):
        raise UsageError(extension)
    return extension


def supported_isas() -> tuple[str, ...]:
    """The instruction sets that this processor has and that were built, the fastest last."""
    return tuple(name for name in ISAS[: _module().best_isa() + 1] if _kernels(name))


@cache
def _chosen_isa() -> str:
    supported = supported_isas()
    chosen = os.environ.get("PUFFER_CPU_ISA") or supported[-1]
    if chosen not in supported:
        raise UsageError(
            f"PUFFER_CPU_ISA is '{chosen}', but this processor and this build have only "
            f"{', '.join(supported)}. Name one of those, or unset it."
        )
    return chosen


def isa() -> str:
    """The instruction set in use: `PUFFER_CPU_ISA`, else the fastest."""
    return _forced_isa or _chosen_isa()


@contextmanager
def using_isa(name: str) -> Iterator[None]:
    """Make `kernel` give the kernels of one of `supported_isas()`."""
    global _forced_isa
    before, _forced_isa = _forced_isa, name
    try:
        yield
    finally:
        _forced_isa = before


@cache
def _kernels(name: str) -> dict[str, Kernel]:
    kernels: dict[str, Kernel] = _module().kernels_for(ISAS.index(name))
    return kernels


class _Threads(threading.local):
    """What the kernels that a Python thread calls were last told."""

    count = 0
    shared = False  # they are torch's
    apart = False  # inside `apart_from_torch`

    def give(self, count: int, shared: bool) -> None:
        self.count, self.shared = count, shared
        own_pool = not shared or os.environ.get("PUFFER_CPU_POOL") == "own"
        _kernels(isa())["set_threads"](count, not own_pool)


_threads = _Threads()


def kernel(name: str, instruction_set: str | None = None) -> Kernel:
    """The function that `PT_KERNEL` registered under this name, by default that of `isa()`.

    Once torch is loaded, it runs on torch's threads.
    """
    torch = lazy_torch.loaded()
    if torch is not None and not _threads.apart:
        if (count := torch.get_num_threads()) != _threads.count or not _threads.shared:
            _threads.give(count, shared=True)
    elif not _threads.count:
        _threads.give(default_threads(), shared=False)
    return _kernels(instruction_set or isa())[name]


def kernel_on(threads: int, name: str) -> Kernel:
    """For a thread other than the trainer's, which gives it so many of the kernels' own pool."""
    _threads.give(threads, shared=False)
    return _kernels(isa())[name]


def set_threads(count: int | None) -> int:
    """Give torch and the kernels this many threads, or `default_threads()`. Returns the count."""
    global _asked_threads
    _asked_threads = count = count or default_threads()
    lazy_torch.when_imported(_tell_torch)
    if not lazy_torch.loaded() and unavailable() is None:
        _threads.give(count, shared=False)
    return count


def _tell_torch() -> None:
    lazy_torch.loaded().set_num_threads(_asked_threads)


@contextmanager
def one_thread() -> Iterator[None]:
    torch = lazy_torch.loaded()
    before = torch.get_num_threads() if torch else _asked_threads or default_threads()
    try:
        if before != 1:
            set_threads(1)
        yield
    finally:
        if before != 1:
            set_threads(before)


@contextmanager
def apart_from_torch() -> Iterator[None]:
    """Hold torch to one thread, and give the kernels a pool of their own of the size it had.

    This is for periods in which torch does little. OpenMP's threads spin until every one of them
    has had a turn, which is ruinous when another program wants a core; the pool's do not.
    """
    count, was_apart = thread_count(), _threads.apart
    set_openmp_threads = kernel("set_openmp_threads")
    try:
        _threads.apart = True
        _threads.give(count, shared=False)
        set_openmp_threads(1)
        yield
    finally:
        _threads.apart = was_apart
        set_openmp_threads(1 if was_apart else count)


def thread_count() -> int:
    return int(kernel("thread_count")())
