"""The stored study: hands out the next run to whichever process asks, and takes in its result."""

import contextlib
import dataclasses
import hashlib
import json
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import optuna
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import FrozenTrial, TrialState

from puffer_train.core.errors import RunError, UsageError
from puffer_train.sweep.ranking import RANDOM_TRIALS, Goal, Standings
from puffer_train.sweep.records import JOURNAL, History, Options, Question, Run, SweepFolder
from puffer_train.sweep.space import Axis, own_points

_NAME = "sweep"
_LOST = "its process died"


@contextlib.contextmanager
def open_study(folder: SweepFolder, question: Question) -> Iterator["Study"]:
    """Begin a study in `folder`, or take up the one that asks the same question."""
    with contextlib.ExitStack() as stack:
        with folder.writing():
            folder.path.mkdir(parents=True, exist_ok=True)
            with folder.lock:
                stored = folder.question()
                if stored is None or not (folder.is_in_use() or _has_results(folder, stored)):
                    folder.begin(question)
                elif stored.facts() != question.facts():
                    raise UsageError(_differences(folder, stored, question))
                stack.enter_context(folder.as_worker())
        yield Study(folder, question)


def _has_results(folder: SweepFolder, question: Question) -> bool:
    """A study that a mistake stopped at once must not stand in the way of the correction."""
    return bool(Study(folder, question).history().scored)


def _differences(folder: SweepFolder, stored: Question, asked: Question) -> str:
    old, new = stored.facts(), asked.facts()
    changed = [
        f"{key} was {old.get(key, 'not set')} and is {new.get(key, 'not set')}"
        for key in old | new
        if old.get(key, ...) != new.get(key, ...)
    ]
    return (
        f"{folder.path} holds another sweep: {'; '.join(changed[:3])}. To go on with that one, "
        f"pass --config {folder.path}. For a new one, choose another --run-dir."
    )


class Study:
    """Each run, a rerun too, is one of Optuna's trials, so that the sampler learns from all."""

    def __init__(self, folder: SweepFolder, question: Question) -> None:
        self.folder, self.question = folder, question
        self.goal, ranges = Goal.of(question.config), question.config.sweep.ranges
        self._axes = {name: Axis(name, bounds) for name, bounds in ranges.items()}
        self._journal = Journal(folder.path / JOURNAL, folder.lock)
        with self._transaction():
            storage = optuna.storages.JournalStorage(self._journal)
            if _NAME not in optuna.get_all_study_names(storage):  # a failed attempt is logged too
                optuna.create_study(study_name=_NAME, storage=storage, direction="maximize")
            self._optuna = optuna.load_study(study_name=_NAME, storage=storage)

    def history(self) -> History:
        with self._transaction():
            return self._history()

    def claim(self, worker: str, options: Options, most: int = 1) -> tuple[list[Run], History]:
        """The next runs to do. There are none when all is done, or while others' are due."""
        with self._transaction():
            history, runs = self._history(), list[Run]()
            so_far = History([*history.trials], [*history.reruns])
            while len(runs) < most and (run := self._next(worker, options, so_far)):
                (so_far.trials if run.rerun is None else so_far.reruns).append(run)
                runs.append(run)
            return runs, history

    def _next(self, worker: str, options: Options, history: History) -> Run | None:
        in_time = options.deadline is None or time.time() < options.deadline
        wanted = len(history.trials) < options.trials and (in_time or not history.scored)
        searching = wanted or history.count("running") > 0
        for trial, number in Standings(history, self.goal, options).due(searching=searching):
            return self._begin(worker, trial.trial, number, self._points(trial))
        if not wanted:
            return None
        number = 1 + max((trial.trial for trial in history.trials), default=-1)
        points = {} if history.trials else own_points(self.question.config, self._axes)
        return self._begin(worker, number, None, points)

    def finish(self, run: Run) -> None:
        with self._transaction():
            for entry in self._entries(TrialState.RUNNING):
                if (held := _run_of(entry)).worker == run.worker and held.name == run.name:
                    self._tell(entry, run)

    def release(self, worker: str) -> None:
        """Take back what a worker was doing when it had to stop."""
        for run in self.history().runs:
            if run.state == "running" and run.worker == worker:
                self.finish(dataclasses.replace(run, state="stopped"))

    def _begin(self, worker: str, trial: int, rerun: int | None, points: dict[str, float]) -> Run:
        """The sampler chooses the points that are not given."""
        study, seed = self._optuna, self.question.config.base.seed
        if points:
            study.enqueue_trial(points)
        # Seeded by the place in the study, so that no process and no later command repeats a draw.
        study.sampler = optuna.samplers.TPESampler(
            seed=_derived_seed(seed, f"sampler-{len(self._entries())}"),
            n_startup_trials=RANDOM_TRIALS,
            multivariate=True,
            constant_liar=True,
        )
        entry = study.ask({name: axis.distribution for name, axis in self._axes.items()})
        values = {name: axis.value(entry.params[name]) for name, axis in self._axes.items()}
        run = Run(trial, rerun, values=values, worker=worker)
        run.seed = _derived_seed(seed, run.name)
        entry.set_user_attr("run", dataclasses.asdict(run))
        return run

    def _points(self, trial: Run) -> dict[str, float]:
        entries = self._entries(TrialState.COMPLETE)
        return next(entry.params for entry in entries if _run_of(entry).name == trial.name)

    def _entries(self, state: TrialState | None = None) -> list[FrozenTrial]:
        return self._optuna.get_trials(deepcopy=False, states=None if state is None else [state])

    def _history(self) -> History:
        """Also closes what dead processes have left open."""
        history = History([], [])
        for entry in self._entries():
            run = _run_of(entry)
            if not entry.state.is_finished() and not self.folder.is_alive(run.worker):
                if run.state == "running":
                    # A trial may be what killed its process. Its values have run once by the time
                    # of a rerun, which is therefore given a second chance.
                    again = run.rerun is not None and not self._was_lost_before(run)
                    run.state, run.reason = "stopped" if again else "failed", _LOST
                self._tell(entry, run)
            if run.state != "stopped":
                (history.trials if run.rerun is None else history.reruns).append(run)
        return history

    def _was_lost_before(self, run: Run) -> bool:
        earlier = map(_run_of, self._entries(TrialState.FAIL))
        return any(other.name == run.name and other.reason == _LOST for other in earlier)

    def _tell(self, entry: FrozenTrial, run: Run) -> None:
        study = self._optuna
        waiting = entry.state == TrialState.WAITING
        live = study.ask() if waiting else optuna.Trial(study, entry._trial_id)
        live.set_user_attr("run", dataclasses.asdict(run))
        if run.state == "scored":
            study.tell(live, self.goal.objective(run))
        elif run.state == "stopped" or run.reason == _LOST:
            study.tell(live, state=TrialState.FAIL)
        else:
            # The sampler ignores trials that FAIL, and would keep coming back to their values.
            # Pruned ones count as poor, and the earlier the poorer.
            if run.state == "pruned" and run.curve and run.curve[-1] is not None:
                live.report(self.goal.sign * run.curve[-1], len(run.curve))
            study.tell(live, state=TrialState.PRUNED)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings(), self._journal.transaction():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield


def _derived_seed(seed: int, purpose: str) -> int:
    """Unrelated to the small seeds that people type, so that those stay fresh for best.ini."""
    digest = hashlib.sha256(f"{seed} {purpose}".encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 1


def _run_of(entry: FrozenTrial) -> Run:
    """There is no record if the process died while claiming the run."""
    return Run(**entry.user_attrs.get("run", {"trial": -1, "state": "stopped"}))


class Journal(BaseJournalBackend):
    """Optuna's journal, written so that a process may be killed at any moment.

    Optuna's own backend leaves a lock behind that blocks others for 30 s, cannot read on past a
    half-written line, and syncs the disk for every parameter. Use this one within `transaction`.
    """

    def __init__(self, path: Path, lock: filelock.BaseFileLock) -> None:
        self._path, self._lock = path, lock
        self._logs: list[dict[str, Any]] = []
        self._unwritten: list[str] = []
        self._known_bytes = 0

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self._logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        lines = [json.dumps(log, separators=(",", ":")) + "\n" for log in logs]
        self._unwritten += lines
        self._logs += map(json.loads, lines)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Keep other processes out. After an exception nothing is written: open it anew."""
        try:
            with self._lock.acquire(poll_interval=0.002), self._path.open("ab+") as file:
                self._catch_up(file)
                yield
                self._known_bytes += file.write("".join(self._unwritten).encode())
                self._unwritten.clear()
        except OSError as error:
            raise RunError(
                f"Cannot write to {self._path}: {error.strerror or error}. Make room or restore "
                "write access, and run the command again. The trials so far are kept."
            ) from error

    def _catch_up(self, file: BinaryIO) -> None:
        file.seek(self._known_bytes)
        *lines, torn = file.read().split(b"\n")
        for line in lines:
            self._logs.append(self._parse(line))
            self._known_bytes += len(line) + 1
        if torn:
            file.truncate(self._known_bytes)

    def _parse(self, line: bytes) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            if isinstance(log := json.loads(line), dict) and "op_code" in log:
                return log
        raise UsageError(
            f"{self._path}:{len(self._logs) + 1} is damaged. Delete that line and all after it to "
            "keep the earlier trials, or choose another --run-dir."
        )
