"""From each iteration's sums to a run's reports."""

import math
from collections.abc import Collection, Sequence

from puffer_train.backend.clock import Clock, Mark, PhaseTimer
from puffer_train.core.errors import RunError
from puffer_train.core.hooks import Hook, Report, RunState
from puffer_train.core.results import Evaluation, Summary
from puffer_train.core.schema import TOTALS
from puffer_train.learn.learner import Learner
from puffer_train.learn.ring import MEANS

Metrics = dict[str, float]

_LOSSES = ("policy_loss", "value_loss", "entropy")
_RESULTS = (*Summary.__annotations__, *Evaluation.__annotations__)
_OURS = {*MEANS, *TOTALS, *_RESULTS, "step", "to_dict", "cut_off"}


def metric_key(name: str, all_names: Collection[str] = ()) -> str:
    """What an environment's own metric is reported as: never as ours, or as another of its own."""
    if name not in _OURS and not name.endswith("_seconds"):
        return name
    key = f"env_{name}"
    while key in all_names and not key.endswith("_seconds"):  # which gets a prefix of its own
        key = f"env_{key}"
    return key


def reports_at(iteration: int) -> bool:
    """Each of the first 64 iterations, then 32 for each doubling, and at least one in 256."""
    gap = 1 << min(max(iteration.bit_length() - 6, 0), 8)
    return iteration % gap == 0


class MetricsReader(Hook):
    """Dates the iterations that report as they are queued, and reads them at the next sync."""

    def __init__(self, learner: Learner, clock: Clock, timer: PhaseTimer) -> None:
        self._learner, self._clock, self._timer = learner, clock, timer
        self._unread = 0  # iterations
        self._marks: dict[int, Mark] = {}
        self._unreported: list[Metrics] = []  # one for each iteration since the last report
        self._reports: list[Report] = []

    def after_update(self, run: RunState) -> None:
        self._learner.ring.record_python_totals()
        self._unread += 1
        if reports_at(run.iteration) or run.finished:
            self._marks[run.iteration] = self._clock.mark()
            run.wants_sync |= run.pauses_at_reports

    def read(self, run: RunState) -> None:
        """Wait for the device. Raises if training has diverged, or the environment has a fault."""
        learner, marks = self._learner, self._marks
        iterations = range(run.iteration - self._unread, run.iteration)
        self._unread, self._marks, run.whole = 0, {}, False
        seconds = dict(zip(marks, self._clock.settle(list(marks.values())), strict=True))
        self._timer.settle()
        own = [self._episodes(sums) | means for means, sums in learner.ring.read(iterations)]
        learner.environment.raise_fault()
        merged = map(merge_metrics, zip(*learner.group.gather(own), strict=True))
        for iteration, metrics in enumerate(merged, iterations.start + 1):
            step = iteration * run.steps_per_iteration
            _check_finite(metrics, step)
            self._unreported.append(metrics)
            if iteration in seconds:
                self._report(step, seconds[iteration])
        run.whole = True

    def take_reports(self, run: RunState, *, last: bool) -> list[Report]:
        """With `last`, also that of a run which stops between two that were due."""
        if last and self._unreported and run.whole:
            self._report(run.step, self._clock.seconds)
        reports, self._reports = self._reports, []
        for report in reports:
            run.latest |= {k: v for k, v in report.items() if v is not None or k not in run.latest}
        return reports

    def _episodes(self, sums: list[float]) -> Metrics:
        totals = dict(zip(TOTALS, sums, strict=False))
        count = totals["episodes"]
        means: Metrics = {
            name: totals[name] / count if count else math.nan
            for name in ("episode_return", "episode_length")
        }
        own = self._learner.environment.metric_sums(sums)
        for name, (total, own_count) in own.items():
            means[metric_key(name, own)] = _Mean.of(total, own_count)
        return means | {"episodes": round(count)}

    def _report(self, step: int, seconds: float) -> None:
        report = {"step": step, "seconds": seconds, "sps": step / seconds}
        report |= merge_metrics(self._unreported)
        report |= {f"{phase}_seconds": spent for phase, spent in self._timer.seconds.items()}
        self._unreported = []
        # The plus makes a plain float of a mean that carries its count.
        self._reports.append({k: +v if math.isfinite(v) else None for k, v in report.items()})


def _check_finite(metrics: Metrics, step: int) -> None:
    for name in _LOSSES:
        if not math.isfinite(metrics[name]):
            raise RunError(
                f"Training diverged: {name} is {metrics[name]} at step {step:,}. Lower "
                "train.learning_rate, or look for huge rewards and observations."
            )


class _Mean(float):
    """Remembers how many episodes gave it, so that it can be merged with others."""

    count: float

    @classmethod
    def of(cls, total: float, count: float) -> "_Mean":
        mean = cls(total / count if count else math.nan)
        mean.count = count
        return mean


def merge_metrics(parts: Sequence[Metrics]) -> Metrics:
    """One report of several iterations or processes. With no episode, their means are NaN."""
    if len(parts) == 1:
        return parts[0]
    merged: Metrics = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        if name == "episodes":
            merged[name] = sum(part[name] for part in parts)
        elif name == "learning_rate":
            merged[name] = parts[-1][name]
        elif name in MEANS:
            merged[name] = sum(part[name] for part in parts) / len(parts)
        else:
            pairs = [
                (p[name], getattr(p[name], "count", p["episodes"])) for p in parts if name in p
            ]
            total = sum(x * count for x, count in pairs if count)
            merged[name] = _Mean.of(total, sum(count for _, count in pairs))
    return merged
