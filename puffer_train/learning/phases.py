"""Where the time goes, measured without making the host wait for a GPU."""

import time
from collections.abc import Callable, Mapping
from itertools import pairwise

import torch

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
