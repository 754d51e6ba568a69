"""From each iteration's sums to a run's reports."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from puffer_train.backend.clock import Clock, Mark, PhaseTimer
from puffer_train.core.errors import RunError, UsageError
from puffer_train.core.hooks import Hook, Report, RunState
from puffer_train.core.results import Evaluation, Summary
from puffer_train.core.schema import TOTALS
from puffer_train.learn.learner import Learner
from puffer_train.learn.ring import MEANS

Metrics = dict[str, float]

_LOSSES = ("policy_loss", "value_loss", "entropy")
_EVALUATIONS = ("eval_", "best_eval_", "reached_target")  # how their metrics' names begin
_RESULTS = (*Summary.__annotations__, *Evaluation.__annotations__)
_OURS = {*MEANS, *TOTALS, *_RESULTS, "step", "to_dict", "cut_off"}
_OURS |= {"selfplay_rating", "selfplay_score", "selfplay_opponents"}
_OURS.remove("reached_target")  # an environment's own keeps the name, unless the run has a target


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

    def __init__(
        self,
        learner: Learner,
        clock: Clock,
        timer: PhaseTimer,
        gauges: Callable[[], Mapping[str, float]] = dict,
    ) -> None:
        """`gauges` gives the metrics that the host knows as soon as an iteration is queued."""
        self._learner, self._clock, self._timer = learner, clock, timer
        self._unread = 0  # iterations
        self._marks: dict[int, Mark] = {}
        self._unreported: list[Metrics] = []  # one for each iteration since the last report
        self._reports: list[Report] = []
        self._promised: Report = {}  # what every report holds, if only as None
        self._logged: Metrics = {}  # by the user, for the next report
        self._gauges, self._readings = gauges, dict[int, Mapping[str, float]]()

    def promise(self, name: str) -> None:
        self._promised[name] = None

    def log(self, run: RunState, name: str, value: Any) -> None:
        """The user's own metric."""
        own = self._learner.environment.metric_names
        if not (isinstance(name, str) and name):
            raise UsageError(f"A metric's name is text, not {name!r:.80}.")
        if metric_key(name) != name or name.startswith(_EVALUATIONS) or name in own:
            raise UsageError(f"{name!r} is a name that the run reports under. Choose another.")
        try:
            if isinstance(value, str | bytes):
                raise TypeError
            number = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise UsageError(f"{name} must be one number, not {value!r:.80}.") from None
        self._logged[name] = number
        if math.isfinite(number):  # for the summary, should no report follow
            run.latest = run.latest | {name: number}

    def amend(self, run: RunState, metrics: Report, **phases: float) -> None:
        """Add to the newest report, with the seconds that it took to find them."""
        for phase, seconds in phases.items():
            metrics = metrics | {f"{phase}_seconds": self._timer.add(phase, seconds)}
        self._reports[-1] |= metrics
        run.latest = run.latest | metrics

    def after_update(self, run: RunState) -> None:
        self._learner.ring.record_python_totals()
        self._unread += 1
        if reports_at(run.iteration) or run.finished or run.wants_report:
            run.wants_report = False
            self._marks[run.iteration] = self._clock.mark()
            self._readings[run.iteration] = self._gauges()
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
                self._report(step, seconds[iteration], self._readings.pop(iteration))
        run.whole = True

    def take_reports(self, run: RunState, *, last: bool) -> list[Report]:
        """With `last`, also that of a run which stops between two that were due."""
        if last and self._unreported and run.whole:
            self._report(run.step, self._clock.seconds, self._gauges())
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
            key = metric_key(name, own)
            is_taken = bool(self._promised) and key.startswith(_EVALUATIONS)
            means[f"env_{key}" if is_taken else key] = _Mean.of(total, own_count)
        return means | {"episodes": round(count)}

    def _report(self, step: int, seconds: float, readings: Mapping[str, float]) -> None:
        report = {"step": step, "seconds": seconds, "sps": step / seconds}
        report |= merge_metrics(self._unreported) | dict(readings)
        report |= {f"{phase}_seconds": spent for phase, spent in self._timer.seconds.items()}
        report |= self._logged
        self._unreported, self._logged = [], {}
        # The plus makes a plain float of a mean that carries its count.
        plain = {k: +v if math.isfinite(v) else None for k, v in report.items()}
        self._reports.append(plain | self._promised)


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
