"""Choosing the device that a run uses, opening it, and waiting for it."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

from puffer_train.backend import driver
from puffer_train.core import lazy_torch
from puffer_train.core.device import CPU, Device
from puffer_train.core.errors import PufferError, UsageError
from puffer_train.core.notes import note

_NAMES = re.compile(r"auto|cpu|cuda(?::(\d+))?")


class _NoGpuError(Exception):
    """`surprising` on a machine that seems to have one."""

    def __init__(self, reason: str, *, surprising: bool) -> None:
        super().__init__(reason)
        self.surprising = surprising


def open_meanwhile(name: str | None, local_rank: int | None = None) -> None:
    """Start the driver on a thread, and open the GPU that `name` will come to, if it is known yet.

    Both take as long as the trainer's imports do. A failure is met again by `choose_device`.
    """

    def open_it() -> None:
        with contextlib.suppress(_NoGpuError, PufferError):
            if lazy_torch.build().cuda and count_gpus() and name:
                own = os.environ.get("LOCAL_RANK")
                driver.context(_gpu(name, int(own) if own else local_rank).index)

    if name is None or (name != "cpu" and _NAMES.fullmatch(name)):
        threading.Thread(target=open_it, name="puffer-driver").start()


def seems_a_gpu(name: str) -> bool:
    """Whether `choose_device` is likely to give one. It is told without starting the driver."""
    if name != "auto":
        return name != "cpu"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not lazy_torch.build().cuda:
        return False
    try:
        return bool(driver.version())
    except (OSError, driver.CudaError):
        return False


def choose_device(name: Any, local_rank: int | None = None, *, native_game: bool = False) -> Device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N`. Under torchrun each process has its own GPU.

    PyTorch can stand in for every kernel but a `native_game`'s.
    """
    name = str(name)
    if not _NAMES.fullmatch(name):
        raise UsageError(f"Unknown device {name!r}. Choose auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return CPU
    try:
        device = _gpu(name, local_rank)
    except _NoGpuError as error:
        if name != "auto":
            raise UsageError(f"Cannot use device {name}: {error}. Or pass --device cpu.") from None
        if error.surprising:
            note(f"Running on the CPU, which is slower, as {error}.")
        return CPU
    from puffer_train.backend import cuda  # which loads NumPy, as `open_meanwhile` must not

    if native_game and (reason := cuda.unavailable(device)):
        if name != "auto":
            raise UsageError(
                f"A native game cannot run on {device}, as {reason}. Pass --device cpu."
            )
        note(f"Running the game on the CPU, which is slower, as {reason}.")
        return CPU
    return device


def _gpu(name: str, local_rank: int | None) -> Device:
    count, named = count_gpus(), name.partition(":")[2]
    if not named and local_rank is None:
        torch = lazy_torch.on_gpu()
        return Device(f"cuda:{torch.cuda.current_device() if torch else 0}")
    index = int(named or 0) + (local_rank or 0)
    if index >= count:
        fix = "Choose one of them" if local_rank is None else "Start fewer processes"
        raise UsageError(
            f"There is no device cuda:{index}: this machine has cuda:0 to cuda:{count - 1}. "
            f"{fix}, or pass --device cpu."
        )
    return Device(f"cuda:{index}")


def count_gpus() -> int:
    build = lazy_torch.build()
    if build.hip:
        import torch

        if not torch.cuda.is_available():
            raise _NoGpuError("PyTorch finds no GPU. See rocm-smi", surprising=False)
        return torch.cuda.device_count()
    try:
        major, minor = driver.version()
    except (OSError, driver.CudaError) as error:
        reason = f"NVIDIA's driver did not load ({error}). Install it until nvidia-smi works"
        raise _NoGpuError(reason, surprising=False) from None
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if build.cuda is None:
        reason = "this build of PyTorch has no CUDA support. Install one that has"
        raise _NoGpuError(reason, surprising=not hidden)
    if major < int(build.cuda.partition(".")[0]):
        raise _NoGpuError(
            f"NVIDIA's driver is too old: it runs CUDA {major}.{minor}, and PyTorch's libraries "
            f"are for {build.cuda}. Update the driver, or install a PyTorch for CUDA {major}",
            surprising=not hidden,
        )
    try:
        return driver.count()
    except (driver.CudaError, MemoryError) as error:
        absent = getattr(error, "status", None) == driver.NO_DEVICE
        problem = "finds no GPU" if absent else f"does not start ({getattr(error, 'name', error)})"
        reason = f"NVIDIA's driver {problem}. See nvidia-smi and CUDA_VISIBLE_DEVICES"
        raise _NoGpuError(reason, surprising=not absent) from None


def by_driver(device: Device) -> bool:
    """Whether it is a GPU that NVIDIA's driver runs. Any other is left to torch."""
    return device.type == "cuda" and not lazy_torch.build().hip


@contextlib.contextmanager
def selected(device: Device) -> Iterator[None]:
    """Make a GPU the current one, as torch's streams and graphs go by that."""
    with contextlib.ExitStack() as stack:
        if by_driver(device):
            stack.enter_context(driver.entered(device.index))
        if device.type == "cuda" and (torch := lazy_torch.on_gpu() or _torch_for(device)):
            stack.enter_context(torch.cuda.device(device))
        yield


def _torch_for(device: Device) -> Any:
    return None if by_driver(device) else lazy_torch.loaded()


def synchronize(device: Device, *, stream_only: bool = False) -> None:
    """Wait for all that is queued on the device."""
    if by_driver(device):
        with driver.entered(device.index) as stream:
            wait = ("cuStreamSynchronize", stream) if stream_only else ("cuCtxSynchronize",)
            driver.call(*wait, doing="waiting for the GPU")
    elif device.type == "cuda":
        lazy_torch.loaded().cuda.synchronize(device)


@contextlib.contextmanager
def own_defaults() -> Iterator[None]:
    """New tensors are float32 on the CPU, whatever defaults an environment has given torch."""
    with contextlib.ExitStack() as stack:
        if torch := lazy_torch.loaded():
            if (dtype := torch.get_default_dtype()) is not torch.float32:
                stack.callback(torch.set_default_dtype, dtype)
                torch.set_default_dtype(torch.float32)
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
        yield
