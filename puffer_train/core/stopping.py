"""A request to stop, by SIGINT, SIGTERM or SIGHUP, which waits until the work can be kept."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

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
