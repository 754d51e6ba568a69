"""A worker process, which serves one host, and the trainer's link to it."""

import faulthandler
import gc
import io
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import FunctionType
from typing import IO, Any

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
# the usual answer to one. After `_MORE` comes a pickle, whose ticket pairs answer and request.
_NOTHING, _MORE = b"n", b"m"
_STEP = 0  # every step's ticket
_CLOSING = -1  # the ticket of an answer that is the next task and the seconds that it may take

# It needs neither fork nor the user's main module, and finds what the trainer finds.
_BOOTSTRAP = """
import pickle, sys
sys.path[:], sys.argv[:], descriptor = pickle.load(sys.stdin.buffer)
from puffer_train.environments.worker import Worker
Worker(descriptor).run()
"""


def nameless_file() -> int:
    """For memory that is shared with workers. It goes with its last process, however that ends."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("puffer-train")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def program_settings() -> dict[str, Any]:
    """What the user's program may have set for its environment's sake, for a worker to set too."""
    import torch

    script, dtype = getattr(sys.modules["__main__"], "__file__", None), torch.get_default_dtype()
    return {
        "script": script and str(Path(script).absolute()),
        "errors": np.geterr(),
        "recursion_limit": sys.getrecursionlimit(),
        "dtype": None if dtype == torch.float32 else dtype,  # unpickling one imports torch
    }


class WorkerLink:
    """Steps are answered in the order in which they were sent. Any other request comes alone, and
    drops the answers to all before it.
    """

    def __init__(self, name: str, shared_file: int, tell: Callable[[str], None]) -> None:
        self._name, self._tell = name, tell
        self._sent = self._answered = 0
        self._awaited = _STEP
        self._mid_message = False
        self._connection, theirs = Pipe()
        with theirs:
            self.process = _launch(theirs.fileno(), shared_file)
        # `Connection.poll` builds a selector at every call, which a quick step would feel.
        self._poller = select.poll()
        self._poller.register(self._connection, select.POLLIN)
        self._relays = [
            threading.Thread(target=_relay, args=(pipe, stream), daemon=True)
            for pipe, stream in ((self.process.stdout, "stdout"), (self.process.stderr, "stderr"))
        ]
        for relay in self._relays:
            relay.start()

    def send(self, method: str, *args: Any) -> None:
        request = None if method == "step" else cloudpickle.dumps((self._sent + 1, method, args))
        self._sent += 1
        self._awaited = self._sent if request else _STEP
        try:
            os.write(self._connection.fileno(), _MORE if request else bytes(args))
            if request:
                self._connection.send_bytes(request)
        except ConnectionError:
            pass  # `receive` says what became of it

    def receive(self) -> Any:
        """The next answer. Raises what the request raised."""
        while True:
            # A process that the worker has forked may keep the connection open after its death.
            while not self._poller.poll(1000 * POLL_SECONDS):
                if self.process.poll() is not None:
                    raise self._obituary()
            try:
                ticket, error, result = self._read()
            except (EOFError, OSError):
                raise self._obituary() from None
            if ticket == self._awaited:
                if error is not None:
                    raise error
                return result

    def _read(self) -> tuple[int, BaseException | None, Any]:
        if self._mid_message:
            raise RunError(f"{self._name} was interrupted in mid-answer. Resume the run.")
        self._mid_message = True
        is_empty = os.read(self._connection.fileno(), 1) == _NOTHING
        answer = None if is_empty else self._connection.recv_bytes()
        self._mid_message = False
        self._answered += 1
        if answer is None:
            return _STEP, None, None
        ticket, error, result, notes = pickle.loads(answer)
        for message in notes:
            self._tell(message)
        return ticket, error, result

    def whereabouts(self) -> str:
        """For a warning, from another thread."""
        if not self._answered:  # it may not have its handler yet
            return ""
        self.process.send_signal(signal.SIGUSR1)
        return f"Its worker, process {self.process.pid}, prints where it is."

    def _obituary(self) -> RunError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        status = self.process.returncode
        self._kill()
        if status is None or status >= 0:
            return RunError(f"{self._name}: its worker exited with status {status}.")
        name = signal.Signals(-status).name
        hint = " The system does that when it runs out of memory." if name == "SIGKILL" else ""
        return RunError(f"{self._name}: its worker was killed by {name}.{hint}")

    @staticmethod
    def dismiss(workers: Sequence["WorkerLink"]) -> None:
        """They close their environments side by side. Ctrl-C ends the wait, and the workers."""
        try:
            for worker in workers:
                worker._hang_up()
            while any([worker._is_leaving() for worker in workers]):  # noqa: C419 (hear them all)
                time.sleep(0.002)
        finally:
            for worker in workers:
                worker._kill()
                worker._connection.close()

    def _hang_up(self) -> None:
        busy = self._answered < self._sent
        self._task: str | None = None
        self._deadline = time.monotonic() + (INTERRUPT_SECONDS if busy else CLOSING_SECONDS)
        self._has_exited = False
        assert self.process.stdin is not None
        with suppress(OSError, ValueError):  # it has died
            os.write(self.process.stdin.fileno(), b".")
            self.send("leave")

    def _is_leaving(self) -> bool:
        status = self.process.poll()
        with suppress(EOFError, OSError, RunError):
            while self._poller.poll(0):
                ticket, _, result = self._read()
                if ticket == _CLOSING:
                    self._task, self._deadline = result[0], time.monotonic() + result[1]
        if status is not None and not self._has_exited:
            self._has_exited, self._deadline = True, time.monotonic() + LEFTOVER_SECONDS
            if status and self._task:
                self._tell(f"{self._name}: its worker died in {self._task}, with status {status}.")
        if time.monotonic() < self._deadline:
            # The relays last as long as any process that the worker has started.
            return status is None or any(relay.is_alive() for relay in self._relays)
        if status is None and self._task:
            self._tell(
                f"{self._name}: its worker was killed, as {self._task} did not end in time. With "
                "vec.num_workers = 0 there is no limit."
            )
        return False

    def _kill(self) -> None:
        """Whatever is left of the worker, and of the processes that it has started."""
        process = self.process
        if process.stdin is None or process.stdin.closed:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        with suppress(OSError):
            process.stdin.close()
        for relay in self._relays:
            relay.join(0.2)


def _launch(connection: int, shared_file: int) -> "subprocess.Popen[bytes]":
    """In a process group of its own, which a terminal's Ctrl-C does not reach."""
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    process = subprocess.Popen(
        [sys.executable, "-u", "-P", "-c", _BOOTSTRAP],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=one_thread | dict(os.environ),
        start_new_session=True,
        pass_fds=(connection, shared_file),
    )
    assert process.stdin is not None
    pickle.dump((sys.path, sys.argv, connection), process.stdin)
    process.stdin.flush()
    return process


def _relay(pipe: IO[bytes], stream: str) -> None:
    """Whole lines, to wherever the stream leads by now: a dashboard, a notebook, a file."""
    with pipe:
        for line in pipe:
            with suppress(OSError, ValueError):
                getattr(sys, stream).write(line.decode(errors="replace"))
                getattr(sys, stream).flush()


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
        if first and first != _MORE:
            return _STEP, "step", tuple(first)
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
            if ticket != _STEP or result or self._notes:
                dumps = cloudpickle.dumps if method == "call" else pickle.dumps
                answer = dumps((ticket, None, result, self._notes))
        except (PufferError, OnlyOnceError, NotPortableError) as error:
            answer = pickle.dumps((ticket, error, None, self._notes))
        except BaseException as error:  # sys.exit in the user's code too
            answer = pickle.dumps((ticket, RunError(blame(self._name, error)), None, self._notes))
        self._send(answer)

    def _send(self, answer: bytes | None) -> None:
        os.write(self._connection.fileno(), _MORE if answer else _NOTHING)
        if answer:
            self._notes.clear()
            self._connection.send_bytes(answer)

    def _announce(self, task: str, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        with suppress(OSError):
            self._send(pickle.dumps((_CLOSING, None, (task, seconds), self._notes)))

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
