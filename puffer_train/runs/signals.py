"""The hook that stops a run at a whole iteration: on SIGINT, SIGTERM or SIGHUP, or a failure."""

import contextlib
import signal
from collections.abc import Iterator

from puffer_train.backend.backup import Backup
from puffer_train.backend.clock import Clock
from puffer_train.core.hooks import Hook, RunState
from puffer_train.core.stopping import PATIENCE_SECONDS, Abandoned, StopRequest
from puffer_train.runs.assembly import Parts
from puffer_train.runs.ranks import Ranks


class Interruptions(Hook):
    """It comes first among the hooks, so that the others see only whole iterations."""

    def __init__(self, parts: Parts, ranks: Ranks, clock: Clock, stop: StopRequest | None) -> None:
        """`stop` is one that several runs share."""
        self._parts, self._ranks, self._clock = parts, ranks, clock
        self._stop = stop or StopRequest()
        self._before = Backup(parts.weights.device)
        self._undoable: int | None = None  # the iteration that `_before` is the start of

    @contextlib.contextmanager
    def listening(self, run: RunState) -> Iterator[None]:
        if run.stopped_by:  # that signal has been answered
            run.stopped_by = self._stop.received = None
        with self._stop.listening():
            yield
        if run.finished:  # a signal that came during the last save is still the caller's
            run.stopped_by = run.stopped_by or self._stop.received

    def before_rollout(self, run: RunState) -> None:
        # A copy of the state is cheap beside an iteration that is slow or runs the user's Python.
        slow = not self._clock.queues and run.iteration_seconds > PATIENCE_SECONDS / 2
        if (slow or not self._parts.environment.native) and self._ranks.size == 1:
            self._before.renew(self._parts.saved())
            self._undoable = run.iteration
        run.whole, self._stop.may_abandon = False, self._undoable is not None

    def after_update(self, run: RunState) -> None:
        self._stop.may_abandon = False
        run.whole, self._undoable = True, None
        run.wants_sync |= self._stop.received is not None and self._ranks.size == 1

    def after_sync(self, run: RunState) -> None:
        received = self._ranks.largest(self._stop.received or 0)
        run.stopped_by = signal.Signals(received) if received else None

    @contextlib.contextmanager
    def abandonable(self) -> Iterator[None]:
        """For long work between two iterations, which changes nothing of the run's."""
        self._stop.may_abandon = self._ranks.size == 1
        try:
            if self._stop.may_abandon and self._stop.is_overdue:
                raise Abandoned
            yield
        finally:
            self._stop.may_abandon = False

    def undo(self, run: RunState) -> None:
        """Go back to the start of an iteration that was broken off, if that can be done."""
        self._stop.may_abandon = False
        if self._undoable is not None:
            self._parts.restore(self._before.arrays)
            run.iteration, run.whole, self._undoable = self._undoable, True, None

    def fail(self, run: RunState, error: BaseException) -> None:
        self._stop.may_abandon, self._undoable = False, None
