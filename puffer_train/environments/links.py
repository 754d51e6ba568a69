"""The trainer's end of a host: in its own process, or in a worker."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from typing import IO, Any, Protocol

import cloudpickle

from puffer_train.core.errors import RunError
from puffer_train.environments.channel import Channel, SharedMemory
from puffer_train.environments.host import Host
from puffer_train.environments.shard import users_traceback

POLL_SECONDS = 0.25  # how often a wait looks whether the worker is still there

# It needs neither fork nor the user's main module, and finds what the trainer finds.
_BOOTSTRAP = """
import pickle, socket, sys
sys.path[:], sys.argv[:], shared = pickle.load(sys.stdin.buffer)
from puffer_train.environments.worker import main
main(socket.socket(fileno=shared) if isinstance(shared, int) else socket.fromshare(shared))
"""


class Link(Protocol):
    """Requests are answered in the order in which they were sent."""

    def send(self, method: str, *args: Any) -> None: ...

    def receive(self) -> Any:
        """The next answer. Raises what the request raised."""

    def forget(self) -> None:
        """Drop the answers to all that has been sent."""

    def whereabouts(self) -> str:
        """For a warning: what it is busy with. Called from another thread."""


class LocalLink:
    """Does the work when the answer is asked for."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._requests: deque[tuple[str, tuple[Any, ...]]] = deque()
        self._thread = threading.get_ident()

    def send(self, method: str, *args: Any) -> None:
        self._requests.append((method, args))

    def receive(self) -> Any:
        method, args = self._requests.popleft()
        self._thread = threading.get_ident()
        try:
            return getattr(self.host, method)(*args)
        except SystemExit as error:
            name = self.host.recipe.name
            raise RunError(f"{name} raised an exception:\n{users_traceback(error)}") from error

    def forget(self) -> None:
        self._requests.clear()

    def whereabouts(self) -> str:
        return stack_of(self._thread)


def stack_of(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    return "It is at:\n" + "".join(traceback.format_stack(frame, limit=4)).rstrip()


class WorkerLink:
    def __init__(self, name: str, memory: SharedMemory) -> None:
        self._name = name
        self._sent = self._received = 0
        self._serving = False
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = _launch(theirs, memory)
        ours.settimeout(POLL_SECONDS)
        self._channel = Channel(ours)
        self._relays = [
            threading.Thread(target=_relay, args=(pipe, stream), daemon=True)
            for pipe, stream in ((self.process.stdout, "stdout"), (self.process.stderr, "stderr"))
        ]
        for relay in self._relays:
            relay.start()

    def send(self, method: str, *args: Any) -> None:
        self._sent += 1
        dumps = pickle.dumps if method == "step" else cloudpickle.dumps
        try:
            request = dumps((self._sent, method, args))
        except Exception:
            self._sent -= 1
            raise
        with suppress(ConnectionError):  # `receive` says what became of it
            self._channel.send(request)

    def receive(self) -> Any:
        while True:
            try:
                ticket, error, result = self._channel.receive()
            except TimeoutError:
                if self.process.poll() is None:
                    continue
                raise self._obituary() from None
            except (EOFError, ConnectionError):
                raise self._obituary() from None
            self._serving = True
            if ticket > self._received:
                self._received = ticket
                if error is not None:
                    raise error
                return result

    def forget(self) -> None:
        self._received = self._sent

    def whereabouts(self) -> str:
        if sys.platform == "win32" or not self._serving:
            return ""
        self.process.send_signal(signal.SIGUSR1)
        return f"Its worker, process {self.process.pid}, prints where it is."

    def _obituary(self) -> RunError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        status = self.process.returncode
        self.finish(time.monotonic())
        if status is None or status >= 0:
            return RunError(f"{self._name}: its worker exited with status {status}.")
        name = signal.Signals(-status).name
        hint = " The system does that when it runs out of memory." if name == "SIGKILL" else ""
        return RunError(f"{self._name}: its worker was killed by {name}.{hint}")

    def hang_up(self) -> None:
        """The worker closes its environments and exits."""
        with suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_RDWR)
        self._channel.connection.close()

    @property
    def busy(self) -> bool:
        return self._received < self._sent

    def finish(self, deadline: float) -> None:
        """Kill what is left at the deadline: the worker, and whatever it has started."""
        process = self.process
        if process.stdin is None or process.stdin.closed:
            return
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        with suppress(OSError):
            process.stdin.close()
        for relay in self._relays:
            relay.join(0.2)


def _launch(connection: socket.socket, memory: SharedMemory) -> "subprocess.Popen[bytes]":
    """In a process group of its own, which a terminal's Ctrl-C does not reach."""
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    options: dict[str, Any] = {"env": one_thread | dict(os.environ)}
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    else:
        options |= {"start_new_session": True, "pass_fds": (connection.fileno(), memory.handle)}
    pipe = subprocess.PIPE
    command = [sys.executable, "-u", "-P", "-c", _BOOTSTRAP]
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, **options)
    shared: int | bytes = connection.fileno()
    if sys.platform == "win32":
        shared = connection.share(process.pid)
    assert process.stdin is not None
    pickle.dump((sys.path, sys.argv, shared), process.stdin)
    process.stdin.flush()
    return process


def _relay(pipe: IO[bytes], stream: str) -> None:
    """Whole lines, to wherever the stream leads by now: a dashboard, a notebook, a file."""
    with pipe:
        for line in pipe:
            with suppress(OSError, ValueError):
                getattr(sys, stream).write(line.decode(errors="replace"))
                getattr(sys, stream).flush()
