"""A worker process, which serves one host."""

import faulthandler
import gc
import io
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from puffer_train.core.errors import PufferError, RunError
from puffer_train.core.streams import protect_standard_streams
from puffer_train.environments.host import Host, OnlyOnceError
from puffer_train.environments.recipe import NotPortableError, Recipe
from puffer_train.environments.shard import blame

POLL_SECONDS = 0.25  # how often a wait looks whether the worker is still there
# Once it is dismissed, a worker has so long for:
STEP_SECONDS = 0.3  # the call that is under way, which is then interrupted
INTERRUPT_SECONDS = 1.5  # that call and the interruption together
CLOSING_SECONDS = 15.0  # each close(), and then its exit handlers
LEFTOVER_SECONDS = 3.0  # the threads and processes that the environment leaves running

# A message begins with one byte. That is all of a step, where it is the group's number, and all of
# the usual answer to one. After `MORE` comes a pickle, whose ticket pairs answer and request.
NOTHING, MORE = b"n", b"m"
STEP_TICKET = 0  # every step has the same
CLOSING_TICKET = -1  # of an answer that is the next task and the seconds that it may take


class Worker:
    """The process at the other end of a `WorkerLink`."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection = Connection(descriptor)
        self._host: Host | None = None
        self._name = "the environment"
        self._notes: list[str] = []
        self._dismissed = self._closing = False
        self._deadline = 0.0

    def run(self) -> None:
        protect_standard_streams()
        # The trainer decides when to stop. SIG_IGN would pass on to the user's subprocesses.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1, all_threads=False)
        threading.Thread(target=self._end_with_the_trainer, args=[os.dup(0)], daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        sys.stdin = io.TextIOWrapper(io.BufferedReader(_NoInput(self._note_input)))
        with suppress(EOFError, OSError, KeyboardInterrupt):
            while not self._closing and not self._dismissed:
                self._answer(*self._request())
        self._closing = True
        if self._host is not None:
            self._host.close(lambda: self._announce("close()", CLOSING_SECONDS))
        left = [one.name for one in threading.enumerate()[1:] if not one.daemon]
        if left:
            self._announce(f"its thread '{left[0]}', which close() should stop,", LEFTOVER_SECONDS)
        else:
            self._announce("an exit handler or a child process", CLOSING_SECONDS)

    def _request(self) -> tuple[int, str, tuple[Any, ...]]:
        first = os.read(self._connection.fileno(), 1)
        if first and first != MORE:
            return STEP_TICKET, "step", tuple(first)
        return self._connection.recv()  # which raises EOFError once the trainer has gone

    def _answer(self, ticket: int, method: str, args: tuple[Any, ...]) -> None:
        answer = None
        try:
            result = None
            if method == "leave":
                self._closing = True
            elif self._host is None:
                self._load(*args)
            else:
                result = self._host.serve(method, args)
            if ticket != STEP_TICKET or result or self._notes:
                dumps = cloudpickle.dumps if method == "call" else pickle.dumps
                answer = dumps((ticket, None, result, self._notes))
        except (PufferError, OnlyOnceError, NotPortableError) as error:
            answer = pickle.dumps((ticket, error, None, self._notes))
        except BaseException as error:  # sys.exit in the user's code too
            answer = pickle.dumps((ticket, RunError(blame(self._name, error)), None, self._notes))
        self._send(answer)

    def _send(self, answer: bytes | None) -> None:
        os.write(self._connection.fileno(), MORE if answer else NOTHING)
        if answer:
            self._notes.clear()
            self._connection.send_bytes(answer)

    def _announce(self, task: str, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        with suppress(OSError):
            self._send(pickle.dumps((CLOSING_TICKET, None, (task, seconds), self._notes)))

    def _on_signal(self, *_: object) -> None:
        if self._dismissed and not self._closing:
            raise KeyboardInterrupt

    def _end_with_the_trainer(self, lifeline: int) -> None:
        """The pipe also closes if the trainer dies, and an environment must not outlive it."""
        os.read(lifeline, 1)
        self._deadline = max(self._deadline, time.monotonic() + INTERRUPT_SECONDS)
        time.sleep(STEP_SECONDS)
        if not self._closing:
            self._dismissed = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        while time.monotonic() < self._deadline + 1:  # a living trainer comes first, and says why
            time.sleep(POLL_SECONDS)
        os.killpg(0, signal.SIGKILL)  # the group is this worker's own

    def _note_input(self) -> None:
        self._notes.append(
            f"{self._name} reads standard input, which is empty in a worker. For input() or a "
            "debugger, set vec.num_workers = 0."
        )

    def _load(self, packed: bytes, settings: dict[str, Any], *placing: Any) -> None:
        np.seterr(**settings["errors"])
        sys.setrecursionlimit(settings["recursion_limit"])
        if settings["dtype"] is not None:
            sys.modules["torch"].set_default_dtype(settings["dtype"])
        recipe = Recipe.unpack(packed, self._notes.append)
        _stand_in_for(settings["script"])
        self._host, self._name = Host(recipe, *placing), recipe.name


class _NoInput(io.FileIO):
    def __init__(self, on_read: Callable[[], None]) -> None:
        super().__init__(0, closefd=False)
        self._on_read = on_read

    def readinto(self, buffer: Any) -> int:
        return len(self.readall())

    def readall(self) -> bytes:
        self._on_read()
        return b""


def _stand_in_for(script: str | None) -> None:
    """Let pickle and multiprocessing find what came by value from the user's script."""
    main = sys.modules["__main__"]
    definitions = {
        thing.__qualname__: thing
        for thing in gc.get_objects()
        if issubclass(type(thing), type | FunctionType)
        and getattr(thing, "__module__", None) == "__main__"
    }
    vars(main).update(definitions)
    with suppress(OSError):  # a spawned child runs the script again, so it needs its guard
        if definitions and script and b"__name__" in Path(script).read_bytes():
            main.__file__ = script
