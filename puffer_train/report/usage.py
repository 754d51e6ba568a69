"""How much of the machine a run is using."""

import contextlib
import os
import time
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import psutil

from puffer_train.backend import devices, driver
from puffer_train.core.device import Device

_PERIOD = 1.0  # seconds between readings
_CHILDREN_PERIOD = 15.0  # listing children reads every process on the machine


@dataclass(frozen=True)
class Gauge:
    name: str
    fraction: float
    text: str


class Usage:
    """The processor and memory of this process and its workers, and the whole GPU's."""

    def __init__(self, device: str) -> None:
        self._processes = [psutil.Process()]
        affinity = getattr(os, "sched_getaffinity", None)
        self._cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        self._memory = psutil.virtual_memory().total
        self._device = device
        self._gpu: Any = None
        self._gauges: list[Gauge] = []
        self._read_at = self._listed_at = -_CHILDREN_PERIOD
        # A first reading starts psutil's clocks and loads NVML before the run is timed.
        self._host(time.monotonic())
        self._card()

    def read(self) -> list[Gauge]:
        now = time.monotonic()
        if now - self._read_at >= _PERIOD:
            self._read_at = now
            self._gauges = self._host(now) + self._card()
        return self._gauges

    def _host(self, now: float) -> list[Gauge]:
        if now - self._listed_at >= _CHILDREN_PERIOD:
            self._listed_at = now
            known = {process.pid: process for process in self._processes}
            children = self._processes[0].children()
            self._processes[1:] = [known.get(child.pid, child) for child in children]
        busy = resident = 0.0
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                busy += process.cpu_percent() / 100 / self._cores
                resident += process.memory_info().rss
        return [
            Gauge("CPU", busy, f"{min(busy, 1):.0%}"),
            Gauge("RAM", resident / self._memory, _gigabytes(resident)),
        ]

    def _card(self) -> list[Gauge]:
        if not devices.by_driver(Device(self._device)):
            return []
        import pynvml

        try:
            if self._gpu is None:
                pynvml.nvmlInit()
                # By UUID, as NVML has its own order of cards and ignores CUDA_VISIBLE_DEVICES.
                uuid = UUID(bytes=driver.uuid(Device(self._device).index))
                self._gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            busy = pynvml.nvmlDeviceGetUtilizationRates(self._gpu).gpu / 100
            memory = pynvml.nvmlDeviceGetMemoryInfo(self._gpu)
        except pynvml.NVMLError:  # as under MIG, and in some containers
            return [Gauge("GPU", 0, "-")]
        return [
            Gauge("GPU", busy, f"{busy:.0%}"),
            Gauge("VRAM", memory.used / memory.total, _gigabytes(memory.used)),
        ]


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.{1 if size < 99.5e9 else 0}f}GB"
