"""Which runs are better: the goal, the leaders to run again, and the trials to prune."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from puffer_train.config import Config
from puffer_train.report.text import duration, rounded
from puffer_train.sweep.records import History, Options, Run

_TIE_BREAK = 1e-9
RANDOM_TRIALS = 10  # before the sampler goes by results
QUARTERS = 4
_FEWEST = 5  # trials to compare with
_MARGIN = 0.1
_SLACK = 2  # the fastest trials may owe their places to luck, so slower ones are still wanted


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
        if self.reached(run):
            return 1 / run.seconds + _TIE_BREAK * math.asinh(self.steadiness(run))
        return self.merit(run) - self.sign * self.target

    def front(self, scored: Iterable[Run]) -> list[Run]:
        """The runs that no faster one matches, fastest first."""
        front: list[Run] = []
        for run in sorted(scored, key=lambda run: (run.seconds, -self.merit(run))):
            if not front or self.merit(run) > self.merit(front[-1]):
                front.append(run)
        return front


@dataclass(frozen=True)
class Leader:
    """A trial that was scored again on every fresh seed."""

    trial: Run
    reruns: list[Run]
    reached: bool  # the target, on every one

    @property
    def scores(self) -> list[float]:
        return [run.score for run in self.reruns if run.score is not None]

    @property
    def score(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def seconds(self) -> float:
        return statistics.median(run.seconds for run in self.reruns)


class Standings:
    """The best of many trials is partly luck, so the leaders are judged on fresh seeds alone."""

    def __init__(self, history: History, goal: Goal, options: Options) -> None:
        self._goal, self._options, self._scored = goal, options, history.scored
        self._history = history
        self._reruns: dict[int, dict[int, Run]] = defaultdict(dict)
        for run in history.reruns:
            if run.rerun is not None and run.rerun < options.seeds:
                self._reruns[run.trial][run.rerun] = run

    def ranked(self) -> list[Run]:
        """The scored trials by all their runs so far, best first, without any that has failed."""
        places = [
            (self._place(runs), trial.trial, trial)
            for trial, runs in ((trial, self._ended(trial)) for trial in self._scored)
            if all(run.state == "scored" for run in runs)
        ]
        return [trial for *_, trial in sorted(places)]

    def holds(self, trial: Run) -> bool:
        """Whether it has reached the target in every run so far."""
        return all(map(self._goal.reached, self._ended(trial)))

    def due(self, *, searching: bool) -> Iterator[tuple[Run, int]]:
        """The trials to run again, each with the number of a rerun that nobody has taken."""
        for trial in self._contenders(searching):
            taken = self._reruns[trial.trial]
            yield from ((trial, n) for n in range(self._options.seeds) if n not in taken)

    def leaders(self) -> list[Leader]:
        """Best first."""
        goal, leaders = self._goal, []
        for trial in self._scored:
            reruns = [run for _, run in sorted(self._reruns[trial.trial].items())]
            if sum(run.state == "scored" for run in reruns) == self._options.seeds:
                leaders.append(Leader(trial, reruns, all(map(goal.reached, reruns))))

        return sorted(leaders, key=lambda leader: self._place(leader.reruns))

    def _contenders(self, searching: bool) -> list[Run]:
        """Whichever lead now. One whose luck wears off sinks, and makes way for the next.

        The first is put to the test during the search, or the sampler would chase luck.
        """
        ranked, options = self.ranked(), self._options
        leading = ranked[: 1 if searching else options.leaders]
        if holding := [trial for trial in leading if self.holds(trial)]:
            return holding
        # Among close scores the lead may change after every run, so these reruns are rationed.
        trials, spent = len(self._history.trials), len(self._history.reruns)
        if searching:
            return leading if trials >= RANDOM_TRIALS and spent < trials // 2 else []
        if spent < trials // 2 + options.leaders * options.seeds:
            return leading
        return sorted(ranked, key=lambda trial: -len(self._reruns[trial.trial]))[: options.leaders]

    def _ended(self, trial: Run) -> list[Run]:
        reruns = self._reruns.get(trial.trial, {}).values()
        return [trial, *(run for run in reruns if run.state != "running")]

    def _place(self, runs: list[Run]) -> tuple[float, ...]:
        """Those that always reach the target by their time, then the rest by their score."""
        goal = self._goal
        seconds = statistics.median(run.seconds for run in runs)
        if all(map(goal.reached, runs)):
            return (0, seconds, -statistics.fmean(map(goal.steadiness, runs)))
        means = (statistics.fmean(map(of, runs)) for of in (goal.merit, goal.steadiness))
        return (1, *(-mean for mean in means), seconds)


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
