"""The two times that a run reports: `startup_seconds` and `seconds`."""

import itertools
import os
import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path

import psutil
import torch

_runs_begun = itertools.count()

Mark = float | torch.cuda.Event


def startup_origin() -> float:
    """When start-up began, by `time.perf_counter`: with the process for its first run, else now."""
    return time.perf_counter() - (0.0 if next(_runs_begun) else _process_age())


def _process_age() -> float:
    # psutil adds Linux's boot time, which is in whole seconds, so its answer is up to 1 s off.
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        return time.time() - psutil.Process().create_time()


class Clock:
    """Wall time spent training. A mark dates queued GPU work without waiting for it."""

    def __init__(self, device: torch.device, seconds: float = 0.0) -> None:
        self.seconds = seconds  # at the latest `settle`
        self.queues = device.type == "cuda"
        self._device = device
        self._origin = 0.0

    def start(self) -> None:
        """Go on from `seconds`."""
        self._wait()
        self._origin = time.perf_counter() - self.seconds

    def mark(self) -> Mark:
        if not self.queues:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def settle(self, marks: list[Mark]) -> list[float]:
        """Wait for the device, and give the seconds at which it passed each mark."""
        last = self.mark()
        self._wait()
        self.seconds = time.perf_counter() - self._origin
        return [self.seconds - _between(mark, last) for mark in marks]

    def _wait(self) -> None:
        if self.queues:
            torch.cuda.synchronize(self._device)


def _between(earlier: Mark, later: Mark) -> float:
    if isinstance(earlier, float) and isinstance(later, float):
        return later - earlier
    assert isinstance(earlier, torch.cuda.Event) and isinstance(later, torch.cuda.Event)
    return float(earlier.elapsed_time(later)) / 1000


_SAMPLE_EVERY = 16  # iterations: an event between two graphs costs a GPU a few microseconds


class PhaseTimer:
    def __init__(self, device: torch.device, queued: bool) -> None:
        """`queued` says that the phases only queue work on a GPU."""
        self.seconds: dict[str, float] = {}
        self._device, self._queued = device, queued
        self._samples: list[dict[str, tuple[torch.cuda.Event, torch.cuda.Event]]] = []
        self._unsettled = 0

    def run(self, phases: Mapping[str, Callable[[], object]]) -> None:
        if not self._queued:
            for name, phase in phases.items():
                began = time.perf_counter()
                phase()
                if self._device.type == "cuda":
                    torch.cuda.synchronize(self._device)
                self._add(name, time.perf_counter() - began)
            return
        sampled = self._unsettled % _SAMPLE_EVERY == 0
        events = [_now()] if sampled else []
        for phase in phases.values():
            phase()
            events += [_now()] if sampled else []
        if sampled:
            self._samples.append(dict(zip(phases, pairwise(events), strict=True)))
        self._unsettled += 1

    def settle(self) -> None:
        """Bring `seconds` up to date, once the device has caught up."""
        for sample in self._samples:
            for name, (start, end) in sample.items():
                self._add(
                    name, start.elapsed_time(end) / 1e3 * self._unsettled / len(self._samples)
                )
        self._samples, self._unsettled = [], 0

    def _add(self, name: str, seconds: float) -> None:
        self.seconds[name] = self.seconds.get(name, 0.0) + seconds


def _now() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
