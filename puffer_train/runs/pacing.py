"""Plays iterations in stretches: a fast run seldom waits, and a slow one reports promptly."""

import math
import signal
import time
from typing import Any

import torch
from torch import Tensor

from puffer_train.core.errors import RunError
from puffer_train.learn.metrics import merge_metrics
from puffer_train.learn.training import Training
from puffer_train.backend.clock import Clock, Mark
from puffer_train.runs.ranks import Ranks
from puffer_train.runs.restoring import copy_into
from puffer_train.runs.signals import PATIENCE_SECONDS, Abandoned, StopRequest

Report = dict[str, Any]

STRETCH_SECONDS = 0.25  # of work between two looks at the metrics
_LOSSES = ("policy_loss", "value_loss", "entropy")


def reports_at(iteration: int) -> bool:
    """Each of the first 64 iterations, then 32 for each doubling, and at least one in 256."""
    gap = 1 << min(max(iteration.bit_length() - 6, 0), 8)
    return iteration % gap == 0


class Pacer:
    def __init__(
        self, training: Training, clock: Clock, ranks: Ranks, native: bool, within: float
    ) -> None:
        """`within` limits a stretch's seconds further."""
        self._stretch_seconds = min(within, STRETCH_SECONDS)
        self.training, self.clock, self.ranks, self.native = training, clock, ranks, native
        self.stop = StopRequest()
        self.whole = True  # false while the state is that of no iteration, or has diverged
        self.stopped_by: signal.Signals | None = None
        self._iteration_seconds = math.inf
        self._stretch = 1
        self._unreported: list[Report] = []  # one for each iteration since the last report
        self._reports: list[Report] = []
        self._before: dict[str, Tensor] = {}

    @property
    def finished(self) -> bool:
        return self.training.iteration >= self.training.total_iterations

    def agree(self, wish: bool) -> bool:
        """Settle with the other processes whether to stop, the next stretch, and anyone's wish."""
        received = int(self.stop.received or 0)
        received, length, wished = self.ranks.largest(received, -self._fitting(), wish)
        self.stopped_by = signal.Signals(received) if received else None
        self._stretch = -length
        return bool(wished)

    def go_on(self) -> None:
        """Forget the signal that has been answered."""
        if self.stopped_by:
            self.stopped_by = self.stop.received = None

    def play(self, *, until_report: bool) -> None:
        """Queue a stretch of iterations, then wait once and read their metrics."""
        training, first = self.training, self.training.iteration
        began = time.perf_counter()
        marks: dict[int, Mark] = {}
        read: list[Report] = []
        try:
            while training.iteration < first + self._stretch and self._iterate(read):
                if reports_at(training.iteration) or self.finished:
                    marks[training.iteration] = self.clock.mark()
                # Several processes must all play the stretch that they agreed on.
                enough = self.stop.received or time.perf_counter() - began > STRETCH_SECONDS
                if self.finished or (marks and until_report) or (enough and self.ranks.size == 1):
                    break
                if self._iteration_seconds == math.inf and self.ranks.size == 1:
                    self.clock.settle([])  # the very first iteration shows how many more will fit
                    self._iteration_seconds = time.perf_counter() - began
                    self._stretch = self._fitting()
        finally:
            if self.whole:
                self._read(first, marks, read)
        if played := training.iteration - first:
            self._iteration_seconds = (time.perf_counter() - began) / played

    def take_reports(self, *, last: bool = False) -> list[Report]:
        """With `last`, also that of a run which stops between two that were due."""
        if last and self._unreported and self.whole:
            self._report(self.training.iteration, self.clock.seconds)
        reports, self._reports = self._reports, []
        return reports

    def _fitting(self) -> int:
        fitting = int(self._stretch_seconds / self._iteration_seconds)
        return max(1, min(fitting, self.training.ring_size))

    def _read(self, first: int, marks: dict[int, Mark], read: list[Report]) -> None:
        seconds = dict(zip(marks, self.clock.settle(list(marks.values())), strict=True))
        self.whole = False  # until the metrics show no fault
        read += self.training.read_metrics()
        for iteration, metrics in enumerate(read[: self.training.iteration - first], first + 1):
            self._check_finite(metrics, iteration)
            self._unreported.append(metrics)
            if iteration in seconds:
                self._report(iteration, seconds[iteration])
        self.whole = True

    def _iterate(self, read: list[Report]) -> bool:
        """False if the iteration was abandoned for a signal."""
        training, iteration = self.training, self.training.iteration
        # A copy of the state is cheap beside an iteration that is slow or runs the user's Python.
        slow = not self.clock.queues and self._iteration_seconds > PATIENCE_SECONDS / 2
        undoable = (slow or not self.native) and self.ranks.size == 1
        if undoable:
            self._remember()
        self.whole = False
        try:
            self.stop.may_abandon = undoable
            try:
                training.iterate()
            finally:
                self.stop.may_abandon = False
        except (Exception, Abandoned) as error:
            if undoable:
                read += training.read_metrics()
                copy_into(training.state_tensors(), self._before)
                training.restore(iteration)
                self.whole = True
            if not isinstance(error, Abandoned):
                raise
            return False
        self.whole = True
        return True

    @torch.no_grad()
    def _remember(self) -> None:
        self._before = {name: live.clone() for name, live in self.training.state_tensors().items()}

    def _check_finite(self, metrics: Report, iteration: int) -> None:
        for name in _LOSSES:
            if not math.isfinite(metrics[name]):
                step = iteration * self.training.steps_per_iteration
                raise RunError(
                    f"Training diverged: {name} is {metrics[name]} at step {step:,}. Lower "
                    "train.learning_rate, or look for huge rewards and observations."
                )

    def _report(self, iteration: int, seconds: float) -> None:
        step = iteration * self.training.steps_per_iteration
        report = {"step": step, "seconds": seconds, "sps": step / seconds}
        report |= merge_metrics(self._unreported)
        report |= {
            f"{phase}_seconds": spent for phase, spent in self.training.phase_seconds.items()
        }
        self._unreported = []
        # The plus makes a plain float of a mean that carries its count.
        self._reports.append({k: +v if math.isfinite(v) else None for k, v in report.items()})
