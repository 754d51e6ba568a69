"""The times that a run reports, measured without making the host wait for a GPU."""

import contextlib
import ctypes
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from puffer_train.backend import devices, driver
from puffer_train.core import lazy_torch
from puffer_train.core.device import Device

_runs_begun = itertools.count()


class Event:
    """A place in a GPU's queue, which the GPU dates when it comes to it."""

    def __init__(self, device: Device) -> None:
        self._by_torch = None
        if not devices.by_driver(device):
            self._by_torch = lazy_torch.loaded().cuda.Event(enable_timing=True)
            self._by_torch.record()
            return
        with driver.entered(device.index) as stream:
            self._handle = driver.result("cuEventCreate", 0)
            driver.release_with(self, "cuEventDestroy_v2", self._handle, device.index)
            driver.call("cuEventRecord", self._handle, stream)

    def wait(self) -> None:
        """Until the GPU has come to it, whatever has been queued since."""
        if self._by_torch:
            self._by_torch.synchronize()
        else:
            driver.call("cuEventSynchronize", self._handle, doing="waiting for the GPU")

    def __sub__(self, earlier: "Event") -> float:
        """In seconds, once both have been passed."""
        if earlier._by_torch:
            return float(earlier._by_torch.elapsed_time(self._by_torch)) / 1000
        between = ctypes.c_float()
        driver.call("cuEventElapsedTime", ctypes.byref(between), earlier._handle, self._handle)
        return between.value / 1000


Events = Callable[[Device], Event]
Mark = Any  # a time on the host, or an event: subtracting one from another gives seconds


def startup_origin() -> float:
    """When start-up began, by `time.perf_counter`: with the process for its first run, else now."""
    return time.perf_counter() - (0.0 if next(_runs_begun) else _process_age())


def _process_age() -> float:
    # psutil adds Linux's boot time, which is in whole seconds, so its answer is up to 1 s off.
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        import psutil

        return time.time() - psutil.Process().create_time()


class Clock:
    """Wall time spent training. A mark dates queued GPU work without waiting for it."""

    def __init__(self, device: Device, seconds: float = 0.0, event: Events = Event) -> None:
        self._event = event
        self.seconds = seconds  # at the latest `settle`
        self.queues = device.type == "cuda"
        self._device = device
        self._origin = self.paused_seconds = 0.0

    def start(self) -> None:
        """Go on from `seconds`."""
        self.wait()
        self._origin = time.perf_counter() - self.seconds

    def now(self) -> float:
        return time.perf_counter() - self._origin

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            away = time.perf_counter() - began
            self._origin += away
            self.paused_seconds += away

    def mark(self) -> Mark:
        return self._event(self._device) if self.queues else time.perf_counter()

    def settle(self, marks: list[Mark]) -> list[float]:
        """Wait for the device, and give the seconds at which it passed each mark."""
        last: Mark = Event(self._device) if self.queues else time.perf_counter()
        self.wait()
        self.seconds = self.now()
        return [self.seconds - (last - mark) for mark in marks]

    def wait(self) -> None:
        devices.synchronize(self._device)


_SAMPLE_EVERY = 16  # iterations: an event between two graphs costs a GPU a few microseconds


class PhaseTimer:
    """Where the time goes."""

    def __init__(self, device: Device, queued: bool, event: Events = Event) -> None:
        """`queued` says that the phases only queue work on a GPU."""
        self.seconds: dict[str, float] = {}
        self._device, self._queued, self._event = device, queued, event
        self._samples: dict[str, list[tuple[Event, Event]]] = {}
        self._calls = Counter[str]()  # since the last `settle`

    def go_on_from(self, report: Mapping[str, Any]) -> None:
        for name, value in report.items():
            if name.endswith("_seconds") and not name.startswith("env_"):
                self.seconds[name.removesuffix("_seconds")] = value or 0.0

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        if self._queued:
            start = None if self._calls[name] % _SAMPLE_EVERY else self._event(self._device)
            yield
            self._calls[name] += 1
            if start is not None:
                self._samples.setdefault(name, []).append((start, self._event(self._device)))
        else:
            began = time.perf_counter()
            yield
            devices.synchronize(self._device)
            self.add(name, time.perf_counter() - began)

    def settle(self) -> None:
        """Bring `seconds` up to date, once the device has caught up."""
        for name, samples in self._samples.items():
            mean = sum(end - start for start, end in samples) / len(samples)
            self.add(name, mean * self._calls[name])
        self._samples, self._calls = {}, Counter()

    def add(self, name: str, seconds: float) -> float:
        self.seconds[name] = self.seconds.get(name, 0.0) + seconds
        return self.seconds[name]
