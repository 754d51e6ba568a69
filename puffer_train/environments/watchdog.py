"""Warns of an environment that takes long to answer. It may be slow for a reason, so no more."""

import threading
import time
from collections.abc import Callable

from puffer_train.core.notes import note

PATIENCE_SECONDS = 10.0


class Watchdog:
    def __init__(self, name: str) -> None:
        self._name = name
        self._wait: tuple[float, str | int, Callable[[], str]] | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def begin(self, task: str | int, whereabouts: Callable[[], str]) -> None:
        """`task` is a description, or the number of a step."""
        self._wait = time.monotonic(), task, whereabouts

    def end(self) -> None:
        self._wait = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        patience = PATIENCE_SECONDS
        while not self._closed.wait(PATIENCE_SECONDS / 5):
            if (wait := self._wait) is None:
                continue
            since, task, whereabouts = wait
            seconds = time.monotonic() - since
            if seconds >= patience:
                patience = 3 * seconds  # an environment that is always slow is named once
                doing = f"step {task}, or the reset after it" if isinstance(task, int) else task
                note(
                    f"{self._name} has spent {seconds:.0f} s on {doing}. Still waiting; Ctrl-C "
                    f"stops the run. {whereabouts()}"
                )
