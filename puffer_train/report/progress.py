"""A run's progress: what the displays keep of it, and the plainest of them."""

import contextlib
import itertools
import math
import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from puffer_train.report.base import RunInfo
from puffer_train.report.text import count, duration, printable, rounded, short_name

LEARNING = (
    "policy_loss",
    "value_loss",
    "entropy",
    "approx_kl",
    "clip_fraction",
    "learning_rate",
    "replay_error",
    "value_mean",
)
_EPISODES = ("episode_length", "reward_per_step")
_TRAINERS_OWN = {"step", "seconds", "sps", "iteration", "episodes", "episode_return", *LEARNING}
_TRAINERS_OWN |= {
    "selfplay_rating",
    "eval_return",
    "eval_step",
    "best_eval_return",
    "best_eval_step",
}
_MAX_POINTS = 2048
_PERIOD = 30.0  # seconds, at most, between plain lines


def numbers_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {
        key: value
        for key, value in metrics.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


class Progress:
    """One thread adds and another reads, so `latest` is replaced and never changed."""

    def __init__(self, info: RunInfo) -> None:
        self.info = info
        # A report in which no episode ended leaves the episodes' metrics as they were.
        self.latest: dict[str, float] = {}
        self.curves: dict[str, list[tuple[float, float]]] = {
            "episode_return": [],
            "reward_per_step": [],
            "selfplay_rating": [],
        }
        self.reached_target = False
        self._recent: deque[tuple[float, float]] = deque(maxlen=10)

    def add(self, metrics: Mapping[str, Any]) -> None:
        numbers = numbers_in(metrics)
        self.latest = self.latest | numbers
        target, score = self.info.config.get("eval.target"), numbers.get("eval_return")
        self.reached_target = None not in (target, score) and score >= target  # type: ignore[operator]
        self._recent.append((self.step, self.seconds))
        for key, curve in self.curves.items():
            if key in numbers:
                curve.append((self.step, numbers[key]))
            if len(curve) > _MAX_POINTS:
                del curve[1::2]

    @property
    def step(self) -> float:
        return self.latest.get("step", self.info.first_step)

    @property
    def seconds(self) -> float:
        return self.latest.get("seconds", 0.0)

    @property
    def fraction(self) -> float:
        return min(1.0, self.step / max(1, self.info.total_steps))

    @property
    def outcome(self) -> str:
        if self.reached_target:
            return "reached its target"
        return "done" if self.fraction == 1 else "stopped"

    @property
    def steps_per_second(self) -> float | None:
        """Over the last few reports."""
        recent = list(self._recent)
        if len(recent) < 2 or recent[-1][1] <= recent[0][1] or self.fraction == 1:
            return self.latest.get("sps")
        return (recent[-1][0] - recent[0][0]) / (recent[-1][1] - recent[0][1])

    @property
    def seconds_left(self) -> float | None:
        pace = self.steps_per_second
        return max(0, self.info.total_steps - self.step) / pace if pace else None

    @property
    def headline(self) -> str:
        """The metric to draw: a pool's rating, or else the return, unless no episode has ended."""
        known = (key for key in ("selfplay_rating", "episode_return") if self.curves[key])
        return next(known, "reward_per_step")

    def environment_metrics(self) -> dict[str, float]:
        """The environment's own, then the episodes'."""
        latest = self.latest
        own = [key for key in self.info.figure_names if key in latest]
        later = [key for key in latest if key not in _TRAINERS_OWN and not _is_phase(key)]
        return {key: latest[key] for key in (*own, *_EPISODES, *later) if key in latest}

    def phases(self) -> dict[str, float]:
        """Each phase's share of the time so far."""
        spent = {k.removesuffix("_seconds"): v for k, v in self.latest.items() if _is_phase(k)}
        total = sum(spent.values())
        return {name: seconds / total for name, seconds in spent.items()} if total else {}


def _is_phase(key: str) -> bool:
    return key.endswith("_seconds") and not key.startswith("env_")


class PlainLines:
    """A line on standard error for every tenth of the run, and more on a long one."""

    def start(self, info: RunInfo) -> None:
        self._progress = Progress(info)
        self._tenth = -1
        self._printed_at = time.monotonic()
        _say(
            f"Training {short_name(info.env_name)} to {count(info.total_steps)} steps: "
            f"{info.engine} engine on {info.device}, {info.precision}, {info.agents} agents, "
            f"{count(info.parameters)} weights" + (f", in {info.run_dir}" if info.run_dir else "")
        )

    def report(self, metrics: Mapping[str, Any]) -> None:
        progress = self._progress
        progress.add(metrics)
        tenth, now = int(progress.fraction * 10), time.monotonic()
        is_due = tenth != self._tenth or now - self._printed_at >= _PERIOD
        if not (is_due or progress.reached_target):
            return
        self._tenth, self._printed_at = tenth, now
        shown = {progress.headline: progress.latest.get(progress.headline)}
        shown |= {key: x for key, x in progress.latest.items() if key == "eval_return"}
        shown |= itertools.islice(progress.environment_metrics().items(), 2)
        shown["entropy"] = progress.latest.get("entropy")
        _say(
            f"{int(progress.fraction * 100):3}%  step {count(progress.step):>5}  "
            f"{count(progress.steps_per_second):>5} steps/s  "
            f"{duration(progress.seconds_left):>5} left  "
            + "  ".join(f"{name} {rounded(value)}" for name, value in shown.items())
        )

    def finish(self, summary: Mapping[str, Any]) -> None:
        pass

    def close(self) -> None:
        pass


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # training goes on when its reader has gone
        print(printable(line) + "\n", end="", file=sys.stderr, flush=True)  # in one write
