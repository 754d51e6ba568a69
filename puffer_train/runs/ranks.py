"""The processes of one run under torchrun: their shares, and the decisions they take together."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.backend.group import Group
from puffer_train.core.device import Device
from puffer_train.core.errors import PufferError, RunError, UsageError
from puffer_train.core.schema import PER_AGENT

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """By default, one process alone. Decisions travel over gloo, so they never wait for a GPU."""

    rank: int = 0
    size: int = 1
    local_rank: int | None = None  # None outside torchrun

    @classmethod
    def join(cls) -> "Ranks":
        """The group that torchrun started, if it started this process."""
        if not {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys():
            return cls()
        if not _dist().is_initialized():
            _dist().init_process_group("gloo")
            leave_at_exit()
        return cls(_dist().get_rank(), _dist().get_world_size(), int(os.environ["LOCAL_RANK"]))

    def gradient_group(self, device: Device) -> Group:
        if self.local_rank is None:
            return Group()
        return Group(_group("nccl" if device.type == "cuda" else "gloo"))

    def agents_each(self, total_agents: int) -> int:
        if total_agents % self.size:
            raise UsageError(
                f"vec.total_agents = {total_agents} cannot be shared equally by {self.size} "
                f"processes. Use {-(-total_agents // self.size) * self.size}."
            )
        return total_agents // self.size

    def largest(self, number: int) -> int:
        """Its largest value in any process."""
        if self.size == 1:
            return number
        value = arrays.tensor(np.array(int(number)))
        _dist().all_reduce(value, _dist().ReduceOp.MAX, group=_group("gloo"))
        return int(value)

    def by_first(self, work: Callable[[], T]) -> T:
        """Do `work` in rank 0. Every process gets its result, or the message that it ends with."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except PufferError as error:
                kind = UsageError if isinstance(error, UsageError) else RunError
                outcome[1] = kind(str(error))
        _dist().broadcast_object_list(outcome, src=0, group=_group("gloo"))
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def from_all(self, own: T) -> list[T]:
        found = [own] * self.size
        if self.size > 1:
            _dist().all_gather_object(found, own, group=_group("gloo"))
        return found

    def gather(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """In rank 0, the state that one process with all the agents would have."""
        whole = dict(tensors)
        for name, array in tensors.items():
            if self.size == 1 or not name.startswith(PER_AGENT):
                continue
            own = arrays.on_host(array)
            parts = np.empty((self.size if self.rank == 0 else 0, *own.shape), own.dtype)
            if own.size:  # as bytes, since gloo knows few types
                sent, *places = (arrays.tensor(part.view(np.uint8)) for part in (own, *parts))
                _dist().gather(sent, places or None, dst=0, group=_group("gloo"))
            whole[name] = np.concatenate([*parts] or [own])
        return whole

    def share_of(self, per_agent: Mapping[str, Array]) -> dict[str, Array]:
        return {
            name: np.array_split(np.atleast_1d(array), self.size)[self.rank]
            for name, array in per_agent.items()
        }

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Name the cause when a collective fails because another process has gone."""
        try:
            yield
        except RuntimeError as error:
            if self.size == 1 or isinstance(error, PufferError):
                raise
            if not (isinstance(error, _dist().DistError) or "gloo" in str(error)):
                raise
            raise RunError(
                f"Process {self.rank} lost contact with another process of the run, and stops. "
                f"The last checkpoint is whole. ({str(error).splitlines()[0]})"
            ) from error


def _dist() -> Any:
    import torch.distributed

    return torch.distributed


@functools.cache
def _group(backend: str) -> Any:
    return (
        _dist().group.WORLD
        if _dist().get_backend() == backend
        else _dist().new_group(backend=backend)
    )


def leave_at_exit() -> None:
    # Finalizers run newest first, so trainers free their graphs before NCCL waits for them.
    weakref.finalize(_dist(), _leave)


def _leave() -> None:
    # A group's threads end only with its last reference. One that still frees a tensor while Python
    # shuts down aborts the process.
    _group.cache_clear()
    if _dist().is_initialized():
        _dist().destroy_process_group()
