"""The times that a run reports, measured without making the host wait for a GPU."""

import contextlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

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
        self.wait()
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
        self.wait()
        self.seconds = time.perf_counter() - self._origin
        return [self.seconds - _between(mark, last) for mark in marks]

    def wait(self) -> None:
        if self.queues:
            torch.cuda.synchronize(self._device)


def _between(earlier: Mark, later: Mark) -> float:
    if isinstance(earlier, float) and isinstance(later, float):
        return later - earlier
    assert isinstance(earlier, torch.cuda.Event) and isinstance(later, torch.cuda.Event)
    return float(earlier.elapsed_time(later)) / 1000


_SAMPLE_EVERY = 16  # iterations: an event between two graphs costs a GPU a few microseconds


class PhaseTimer:
    """Where the time goes."""

    def __init__(self, device: torch.device, queued: bool) -> None:
        """`queued` says that the phases only queue work on a GPU."""
        self.seconds: dict[str, float] = {}
        self._device, self._queued = device, queued
        self._samples: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {}
        self._calls = Counter[str]()  # since the last `settle`

    def go_on_from(self, report: Mapping[str, Any]) -> None:
        for name, value in report.items():
            if name.endswith("_seconds") and not name.startswith("env_"):
                self.seconds[name.removesuffix("_seconds")] = value or 0.0

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        if self._queued:
            start = None if self._calls[name] % _SAMPLE_EVERY else _now()
            yield
            self._calls[name] += 1
            if start is not None:
                self._samples.setdefault(name, []).append((start, _now()))
        else:
            began = time.perf_counter()
            yield
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            self._add(name, time.perf_counter() - began)

    def settle(self) -> None:
        """Bring `seconds` up to date, once the device has caught up."""
        for name, samples in self._samples.items():
            mean = sum(start.elapsed_time(end) for start, end in samples) / 1e3 / len(samples)
            self._add(name, mean * self._calls[name])
        self._samples, self._calls = {}, Counter()

    def _add(self, name: str, seconds: float) -> None:
        self.seconds[name] = self.seconds.get(name, 0.0) + seconds


def _now() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
