"""The best of many trials is partly luck, so the leaders are judged on fresh seeds alone."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from puffer_train.sweep.goal import Goal
from puffer_train.sweep.records import History, Options, Run

RANDOM_TRIALS = 10  # before the sampler goes by results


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
            return (0, seconds)
        means = (statistics.fmean(map(of, runs)) for of in (goal.merit, goal.steadiness))
        return (1, *(-mean for mean in means), seconds)
