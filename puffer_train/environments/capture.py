"""What it takes to put somebody else's steps in a CUDA graph, which repeats only their kernels."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from puffer_train.backend import graphs
from puffer_train.core.spaces import SpaceError

DEPTH = 5  # of the attributes and items that are searched for state
_PLAIN = (bool, int, float, np.generic, np.ndarray)


def state_of(thing: Any, path: str = "self", depth: int = DEPTH) -> dict[str, Any]:
    """Its tensors, generators and numbers, by how Python would spell them."""
    if isinstance(thing, (Tensor, torch.Generator, *_PLAIN)):
        return {path: thing}
    if not depth or isinstance(thing, type | ModuleType):
        return {}
    if isinstance(thing, Mapping):
        parts = {f"{path}[{key!r}]": part for key, part in thing.items()}
    elif isinstance(thing, list | tuple):
        parts = {f"{path}[{index}]": part for index, part in enumerate(thing)}
    else:
        parts = {f"{path}.{key}": part for key, part in getattr(thing, "__dict__", {}).items()}
    found: dict[str, Any] = {}
    for name, part in parts.items():
        found |= state_of(part, name, depth - 1)
    return found


def numbers_on_host(thing: Any) -> dict[str, bytes]:
    """The part of its state that a graph cannot change."""
    found = {}
    for path, value in state_of(thing).items():
        if isinstance(value, torch.Generator) and value.device.type == "cpu":
            value = value.get_state()
        if isinstance(value, Tensor) and value.device.type == "cpu":
            value = value.detach().flatten().clone().view(torch.uint8).numpy()
        if isinstance(value, _PLAIN):
            found[path] = np.asarray(value).tobytes()
    return found


@contextmanager
def carried_over(holders: Callable[[], Any]) -> Iterator[None]:
    """A graph reads `x = x + 1` from the old tensor every time. So that gets the new value."""
    before = state_of(holders())
    yield
    pairs = []
    for path, new in state_of(holders()).items():
        old = before.get(path)
        if isinstance(old, Tensor) and isinstance(new, Tensor) and old.data_ptr() != new.data_ptr():
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise SpaceError(f"{path.partition(']')[2]} changes its shape or type")
            pairs.append((old.detach(), new.detach().clone()))  # it may be another's old one
    for old, new in pairs:
        # Along an expanded axis there is one number to write.
        once = tuple(slice(None if stride else 1) for stride in old.stride())
        old[once].copy_(new[once])


def captured(steps: Callable[[], None], holders: Callable[[], Any]) -> Callable[[], None]:
    """`holders` gives a list of all that keep state from one call of `steps` to the next."""
    state = state_of(holders())

    def whole() -> None:
        with carried_over(holders):
            steps()

    own = {x for x in state.values() if isinstance(x, torch.Generator) and x.device.type == "cuda"}
    replay = graphs.capture(whole, generators=own)
    return lambda kept=state: replay()  # type: ignore[misc]  # the graph reads the old tensors


@contextmanager
def never_waiting(advice: str) -> Iterator[None]:
    """Whatever waits for the GPU raises, as it would spoil a capture."""
    before = torch.cuda.get_sync_debug_mode()
    _set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        problem = "the step waits for the GPU, which a graph cannot (as in .item() or x[mask])"
        raise RuntimeError(f"{problem}. {advice}").with_traceback(error.__traceback__) from None
    finally:
        _set_sync_debug_mode(before)


def _set_sync_debug_mode(mode: int | str) -> None:
    with warnings.catch_warnings(action="ignore"):  # that it is a prototype
        torch.cuda.set_sync_debug_mode(mode)
