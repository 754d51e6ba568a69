"""Choosing the device that a run uses."""

import contextlib
import re
from collections.abc import Iterator

import torch

from puffer_train.backend import cuda
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note


def choose_device(
    name: str | torch.device, local_rank: int | None = None, *, native_game: bool = False
) -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N`. Under torchrun each process has its own GPU.

    PyTorch can stand in for every kernel but a `native_game`'s.
    """
    device = _named_device(str(name), local_rank)
    if native_game and device.type == "cuda" and (reason := cuda.unavailable(device)):
        if name != "auto":
            raise UsageError(
                f"A native game cannot run on {device}, as {reason}. Pass --device cpu."
            )
        note(f"Running the game on the CPU, which is slower, as {reason}.")
        return torch.device("cpu")
    return device


def _named_device(name: str, local_rank: int | None) -> torch.device:
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name)
    if match is None:
        raise UsageError(f"Unknown device {name!r}. Choose auto, cpu, cuda or cuda:N.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        reason = (
            "this build of PyTorch has no CUDA support"
            if torch.version.cuda is None
            else "PyTorch finds no GPU (see nvidia-smi and CUDA_VISIBLE_DEVICES)"
        )
        raise UsageError(f"Cannot use device {name}: {reason}. Pass --device cpu.")
    if match[1] is None and local_rank is None:
        return torch.device("cuda", torch.cuda.current_device())
    index, count = int(match[1] or 0) + (local_rank or 0), torch.cuda.device_count()
    if index >= count:
        fix = "Choose one of them" if local_rank is None else "Start fewer processes"
        raise UsageError(
            f"There is no device cuda:{index}: this machine has cuda:0 to cuda:{count - 1}. "
            f"{fix}, or pass --device cpu."
        )
    return torch.device("cuda", index)


def selected(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make a GPU the current one, as streams and graphs go by that."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def own_defaults() -> Iterator[None]:
    """New tensors are float32 on the CPU, whatever defaults an environment has given torch."""
    with contextlib.ExitStack() as stack:
        if (dtype := torch.get_default_dtype()) is not torch.float32:
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield
