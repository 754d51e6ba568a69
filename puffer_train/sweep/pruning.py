"""When a trial is too poor, or too slow, to be worth finishing."""

import math
import statistics
from dataclasses import dataclass

from puffer_train.report.text import duration, rounded
from puffer_train.sweep.goal import Goal
from puffer_train.sweep.leaders import Standings
from puffer_train.sweep.records import History, Options, Run

QUARTERS = 4
_FEWEST = 5  # trials to compare with
_MARGIN = 0.1
_SLACK = 2  # the fastest trials may owe their places to luck, so slower ones are still wanted


@dataclass(frozen=True)
class PruningLimits:
    """By default there are none."""

    sign: int = 1
    floors: tuple[float, ...] = ()  # of the signed metric, after each quarter but the last
    seconds: float = math.inf

    @classmethod
    def learned_from(cls, history: History, goal: Goal, options: Options) -> "PruningLimits":
        """A floor is below the median and below every one of the best trials at that point.

        So where slow starters end up best, a slow start is not held against a trial.
        """
        standings = Standings(history, goal, options)
        ranked = standings.ranked()
        if len(ranked) < _FEWEST:
            return cls()
        best = ranked[: max(_FEWEST, len(ranked) // 4)]

        def seen(runs: list[Run], quarter: int) -> list[float]:
            values = (run.curve[quarter] for run in runs if len(run.curve) > quarter)
            return [goal.sign * value for value in values if value is not None]

        # Early curves lie close together, and differences that are small beside the whole climb
        # are chance.
        top = goal.merit(ranked[0])
        margin = _MARGIN * max(0, top - statistics.median(seen(history.trials, 0) or [top]))
        floors = []
        for quarter in range(QUARTERS - 1):
            of_best, of_all = seen(best, quarter), seen(history.trials, quarter)
            known = len(of_best) == len(best)
            floor = min(*of_best, statistics.median(of_all)) if known else -math.inf
            floors.append(floor - margin)
        last = ranked[_FEWEST - 1]
        seconds = _SLACK * last.seconds if standings.holds(last) else math.inf
        return cls(goal.sign, tuple(floors), seconds)

    def broken_by(self, curve: list[float | None], seconds: float) -> str | None:
        """Why a trial that has come this far should stop, if it should."""
        if seconds > self.seconds:
            return f"still training after {duration(self.seconds)}"
        if 0 < len(curve) <= len(self.floors):
            value, floor = curve[-1], self.floors[len(curve) - 1]
            if value is not None and self.sign * value < floor:
                share = f"{len(curve) / QUARTERS:.0%}"
                return f"{rounded(value)} after {share}, behind {rounded(self.sign * floor)}"
        return None
