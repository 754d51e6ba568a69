"""Tells of a user's game that hangs on the CPU, and lets a signal end the process all the same.

Python runs a signal's handler only when the main thread comes back from native code, which a hung
game never does. So a thread polls the games, and hears of signals through Python's wakeup socket.
"""

import contextlib
import itertools
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

# Time is counted in polls, so that a process which was suspended is not taken for hung.
_POLL_SECONDS = 0.25
_POLLS_TO_WARN = 20
_POLLS_TO_END = 8  # after a signal
_SHOW_CURSOR = "\x1b[?25h"


class GameWatchdog:
    def __init__(self) -> None:
        self._games: list[tuple[Path, Callable[[], int]]] = []
        self._sockets: tuple[socket.socket, socket.socket] | None = None

    def watch(self, header: Path, stalled_polls: Callable[[], int]) -> None:
        """`stalled_polls` is a library's copy of that in csrc/game/watch.h."""
        if not self._games:
            os.register_at_fork(after_in_child=self._start)
            self._start()
        others = [game for game in self._games if game[1] is not stalled_polls]
        self._games = [*others, (header, stalled_polls)]
        self.listen()

    def listen(self) -> None:
        """Take the wakeup socket, if this is the main thread and no event loop has it."""
        if self._sockets and threading.current_thread() is threading.main_thread():
            own = self._sockets[1].fileno()
            if (earlier := signal.set_wakeup_fd(own, warn_on_full_buffer=False)) not in (-1, own):
                signal.set_wakeup_fd(earlier)

    def _start(self) -> None:
        inherited, self._sockets = self._sockets, socket.socketpair()
        for end in self._sockets:
            end.setblocking(False)
        if inherited:  # a forked child's signals are its own
            if (earlier := signal.set_wakeup_fd(-1)) != inherited[1].fileno():
                signal.set_wakeup_fd(earlier)
            for end in inherited:
                end.close()
            self.listen()
        threading.Thread(target=self._run, name="puffer-watchdog", daemon=True).start()

    def _run(self) -> None:
        received, received_at = 0, 0
        for poll in itertools.count():
            time.sleep(_POLL_SECONDS)
            if number := self._stopping_signal():
                received, received_at = number, poll
            for header, stalled_polls in self._games:
                stalled = stalled_polls()
                if stalled == _POLLS_TO_WARN:
                    _say("warning", header, stalled, "Ctrl-C ends the process.")
                # A signal from just before the hang may be waiting for the same call to end.
                waiting = received and poll - received_at <= stalled + _POLLS_TO_END
                if waiting and stalled >= _POLLS_TO_END:
                    _say("error", header, stalled, "Ending with no new checkpoint.")
                    os._exit(128 + received)

    def _stopping_signal(self) -> int:
        assert self._sockets
        with contextlib.suppress(OSError):
            for number in self._sockets[0].recv(4096):
                if number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    return number
        return 0


def _say(level: str, header: Path, polls: int, outcome: str) -> None:
    """Not a note, which a dashboard would show only once the game comes back."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    text = (
        f"\n{level}: {header} has not come back from one call in {polls * _POLL_SECONDS:g} s, so a "
        f"loop in it may never end. `puffer check` on it looks for the line. {outcome}\n"
    )
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(text + _SHOW_CURSOR * os.isatty(2)))


WATCHDOG = GameWatchdog()
