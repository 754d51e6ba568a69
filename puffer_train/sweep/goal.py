"""What makes one run better than another."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from puffer_train.config import Config
from puffer_train.sweep.records import Run

_TIE_BREAK = 1e-9


@dataclass(frozen=True)
class Goal:
    metric: str
    sign: int  # 1 where a higher score is better
    target: float | None

    @classmethod
    def of(cls, config: Config) -> "Goal":
        sweep = config.sweep
        return cls(sweep.metric, 1 if sweep.goal == "maximize" else -1, sweep.target)

    def __str__(self) -> str:
        if self.target is None:
            return f"the {'highest' if self.sign > 0 else 'lowest'} {self.metric}"
        return f"the least time to {self.metric} {self.target:g}"

    def merit(self, run: Run) -> float:
        """A scored run's score, signed so that more is better."""
        assert run.score is not None
        return self.sign * run.score

    def steadiness(self, run: Run) -> float:
        """The signed metric over all of training. It tells apart runs that end at the ceiling."""
        seen = [self.sign * value for value in run.curve if value is not None]
        return statistics.fmean(seen) if seen else self.merit(run)

    def reached(self, run: Run) -> bool:
        if self.target is None or run.score is None:
            return False
        return self.merit(run) >= self.sign * self.target

    def objective(self, run: Run) -> float:
        """What the sampler maximises. It goes by rank, so the two scales need only be in order."""
        if self.target is None:
            return self.merit(run) + _TIE_BREAK * self.steadiness(run)
        return 1 / run.seconds if self.reached(run) else self.merit(run) - self.sign * self.target

    def front(self, scored: Iterable[Run]) -> list[Run]:
        """The runs that no faster one matches, fastest first."""
        front: list[Run] = []
        for run in sorted(scored, key=lambda run: (run.seconds, -self.merit(run))):
            if not front or self.merit(run) > self.merit(front[-1]):
                front.append(run)
        return front
