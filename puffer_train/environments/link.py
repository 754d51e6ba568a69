"""The trainer's link to a worker: it starts the process, asks, listens, and ends it."""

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
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np

from puffer_train.core import lazy_torch
from puffer_train.core.errors import RunError
from puffer_train.environments.worker import (
    CLOSING_SECONDS,
    CLOSING_TICKET,
    INTERRUPT_SECONDS,
    LEFTOVER_SECONDS,
    MORE,
    NOTHING,
    POLL_SECONDS,
    STEP_TICKET,
)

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
    script, torch = getattr(sys.modules["__main__"], "__file__", None), lazy_torch.loaded()
    dtype = torch and torch.get_default_dtype()
    return {
        "script": script and str(Path(script).absolute()),
        "errors": np.geterr(),
        "recursion_limit": sys.getrecursionlimit(),
        "dtype": dtype if torch and dtype != torch.float32 else None,  # unpickling imports torch
    }


class WorkerLink:
    """Steps are answered in the order in which they were sent. Any other request comes alone, and
    drops the answers to all before it.
    """

    def __init__(self, name: str, shared_file: int, tell: Callable[[str], None]) -> None:
        self._name, self._tell = name, tell
        self._sent = self._answered = 0
        self._awaited = STEP_TICKET
        self._mid_message = False
        try:
            self._connection, theirs = Pipe()
            with theirs:
                self.process = _launch(theirs.fileno(), shared_file)
        except OSError as error:
            raise RunError(
                f"Cannot start a worker for {name}: {error.strerror}. Lower vec.num_workers, or "
                "raise the limit with ulimit."
            ) from error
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
        self._awaited = self._sent if request else STEP_TICKET
        try:
            os.write(self._connection.fileno(), MORE if request else bytes(args))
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
        is_empty = os.read(self._connection.fileno(), 1) == NOTHING
        answer = None if is_empty else self._connection.recv_bytes()
        self._mid_message = False
        self._answered += 1
        if answer is None:
            return STEP_TICKET, None, None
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
                if ticket == CLOSING_TICKET:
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
