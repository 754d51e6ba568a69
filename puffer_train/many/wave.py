"""Trains as many runs together as share their launches and fit in memory."""

import contextlib
import gc
from collections.abc import Callable, Generator, Sequence
from typing import Protocol

from puffer_train.backend import driver
from puffer_train.backend.devices import by_driver, selected
from puffer_train.backend.lockstep import Lockstep
from puffer_train.core.device import Device
from puffer_train.core.stopping import StopRequest
from puffer_train.trainer import Company, Trainer

_SPARE = 1 / 16  # of a GPU's memory, for graphs and evaluations


class Entrant(Protocol):
    def open(self, company: Company) -> Trainer: ...

    def end(self, trainer: Trainer | None, error: Exception | None) -> None:
        """The trainer is still open. There is none if it could not be made."""


def is_out_of_memory(error: BaseException | None) -> bool:
    return error is not None and isinstance(error.__cause__, MemoryError)


def train_wave(
    entrants: Sequence[Entrant],
    stop: StopRequest,
    local_rank: int | None = None,
    on_first: Callable[[Trainer, bool], None] = lambda trainer, shares: None,
) -> int:
    """How many of the first were taken. One's failure is its own, and the others go on."""
    lockstep = Lockstep()
    company = Company(lockstep if len(entrants) > 1 else None, stop, local_rank)
    running: list[tuple[Entrant, Trainer, Generator[None, None, None]]] = []
    taken = 0
    gc.collect()  # a Trainer has cycles, and the last wave's hold memory
    with contextlib.ExitStack() as stack:
        stack.enter_context(stop.listening())
        while taken < len(entrants) and not stop.received:
            entrant = entrants[taken]
            try:
                trainer = stack.enter_context(entrant.open(company))
            except Exception as error:
                if running and is_out_of_memory(error):
                    break
                taken += 1
                entrant.end(None, error)
                continue
            taken += 1
            shares, device = company.shares_launches(trainer), Device(trainer.summary().device)
            if not running:
                stack.enter_context(selected(device))
                on_first(trainer, shares)
            phases = stack.enter_context(contextlib.closing(company.phases(trainer)))
            running.append((entrant, trainer, phases))
            if not shares or _is_full(device):
                break
        stack.enter_context(stop.listening())  # again, as an environment may have set handlers
        while running:
            running[:] = [run for run in running if _advance(*run)]
            lockstep.launch()
    return taken


def _advance(entrant: Entrant, trainer: Trainer, phases: Generator[None, None, None]) -> bool:
    try:
        next(phases)
    except StopIteration:
        entrant.end(trainer, None)
    except Exception as error:
        entrant.end(trainer, error)
    else:
        return True
    return False


def _is_full(device: Device) -> bool:
    if not by_driver(device):
        return False
    free, total = driver.free_and_total_bytes(device.index)
    return free < _SPARE * total
