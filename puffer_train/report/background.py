"""Runs a logger on a thread of its own, so that one that fails or stalls cannot stop training."""

import queue
import threading
from collections.abc import Callable

from puffer_train.core.notes import note

_MAX_WAITING = 100_000  # calls; it bounds the memory that a stalled logger holds
_THREAD_NAME = "puffer-logger"


def any_is_stalled() -> bool:
    """Once every logger is closed: whether one was given up on, and is still at it."""
    return any(thread.name == _THREAD_NAME for thread in threading.enumerate())


class Background:
    def __init__(self, name: str, patience: float) -> None:
        """`patience` is how many seconds `close` waits for the calls that are left."""
        self._name, self._patience = name, patience
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._failed = False

    def submit(self, call: Callable[[], object]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name=_THREAD_NAME, daemon=True)
            self._thread.start()
        if self._calls.qsize() < _MAX_WAITING:
            self._calls.put(call)
        else:
            self._complain("has fallen too far behind")

    def close(self) -> None:
        if self._thread is None:
            return
        self._calls.put(None)
        self._thread.join(self._patience)
        if not self._thread.is_alive():
            self._thread = None
        else:
            note(
                f"{self._name} had not finished after {self._patience:g} seconds, so it may lack "
                "the end of the run. metrics.jsonl has every report."
            )

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            try:
                call()
            except Exception as error:  # later calls are still tried: the fault may pass
                self._complain(f"failed ({type(error).__name__}: {error})")

    def _complain(self, what: str) -> None:
        if not self._failed:
            self._failed = True
            note(f"{self._name} {what}. Training goes on, and metrics.jsonl has every report.")
