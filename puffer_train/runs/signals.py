"""The hook that stops a run at a whole iteration: on SIGINT, SIGTERM or SIGHUP, or a failure."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.backend.clock import Clock
from puffer_train.core.hooks import Hook, RunState
from puffer_train.runs.assembly import Parts
from puffer_train.runs.ranks import Ranks

# How long an iteration that can be undone is given to finish.
PATIENCE_SECONDS = 0.5
# A launcher may pass on a signal that the terminal has already sent to the whole group.
_ECHO_SECONDS = 0.1


class Abandoned(KeyboardInterrupt):
    """Raised inside an iteration that took too long to finish after a request to stop."""


def pass_on(received: signal.Signals) -> NoReturn:
    """End the caller's program as the signal would have, now that the run is saved."""
    if received == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + received)


class Interruptions(Hook):
    """It comes first among the hooks, so that the others see only whole iterations."""

    def __init__(self, parts: Parts, ranks: Ranks, clock: Clock) -> None:
        self._parts, self._ranks, self._clock = parts, ranks, clock
        self._stop = StopRequest()
        self._before: dict[str, Array] = {}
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
            live = self._parts.saved()
            self._before = self._before or {name: arrays.clone(x) for name, x in live.items()}
            for name, array in live.items():
                arrays.copy(self._before[name], array)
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
            self._parts.restore(self._before)
            run.iteration, run.whole, self._undoable = self._undoable, True, None

    def fail(self, run: RunState, error: BaseException) -> None:
        self._stop.may_abandon, self._undoable = False, None


class StopRequest:
    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.may_abandon = False  # true while what is running can be undone
        self._received_at = 0.0
        self._reminded = False
        self._timer: threading.Timer | None = None

    @property
    def is_overdue(self) -> bool:
        return self.received is not None and time.monotonic() - self._received_at > PATIENCE_SECONDS

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread can have handlers."""
        previous: dict[signal.Signals, Any] = {}
        self._reminded = False
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
                numbers.append(signal.SIGHUP)  # a lost terminal, unless under nohup
            for number in numbers:
                if signal.getsignal(number) is not None:
                    previous[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            if self._timer is not None:
                self._timer.cancel()
                self._timer.join()
                self._timer = None
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received, self._received_at = signal.Signals(number), time.monotonic()
            self._timer = threading.Timer(PATIENCE_SECONDS, self._remind, [number])
            self._timer.start()
        elif self._reminded:
            self._reminded = False
            if self.may_abandon:
                self.may_abandon = False
                raise Abandoned
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt

    def _remind(self, number: int) -> None:
        self._reminded = True
        main = threading.main_thread().ident
        if hasattr(signal, "pthread_kill") and main is not None:
            signal.pthread_kill(main, number)  # aimed at the thread, so that a sleep there ends
        else:
            signal.raise_signal(number)
