"""What the displays remember of a run: its latest figures, its curve and its pace."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from puffer_train.report.base import RunInfo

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
_MAX_POINTS = 2048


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
        # A report in which no episode ended leaves the episodes' figures as they were.
        self.latest: dict[str, float] = {}
        self.curves: dict[str, list[tuple[float, float]]] = {
            "episode_return": [],
            "reward_per_step": [],
        }
        self._recent: deque[tuple[float, float]] = deque(maxlen=10)

    def add(self, metrics: Mapping[str, Any]) -> None:
        numbers = numbers_in(metrics)
        self.latest = self.latest | numbers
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
        """The metric to draw: the return, unless no episode has ended."""
        return "episode_return" if self.curves["episode_return"] else "reward_per_step"

    def figures(self) -> dict[str, float]:
        """The environment's own figures, then the episodes'."""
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
