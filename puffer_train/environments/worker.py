"""A worker process, which serves one host, and the trainer's link to it."""

import faulthandler
import mmap
import os
import pickle
import secrets
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from typing import IO, Any

import cloudpickle

from puffer_train.core.errors import PufferError, RunError
from puffer_train.environments.buffers import Buffers
from puffer_train.environments.host import Host, OnlyOnceError
from puffer_train.environments.recipe import NotPortableError, Recipe
from puffer_train.environments.shard import Rules, users_traceback

ORPHAN_SECONDS = 2.0  # to close its environments once the trainer has gone


def main(connection: socket.socket) -> None:
    # The trainer decides when to stop. SIG_IGN would pass on to the user's subprocesses.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    faulthandler.enable()
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR1, all_threads=False)
    threading.Thread(target=_end_with_the_trainer, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    connection.setblocking(True)
    connection.set_inheritable(False)

    channel, server = Channel(connection), _Server()
    try:
        with suppress(EOFError, ConnectionError):
            while True:
                ticket, method, args = channel.receive()
                channel.send(server.answer(ticket, method, args))
    finally:
        if server.host is not None:
            server.host.close()


def _end_with_the_trainer(lifeline: int) -> None:
    """The pipe closes when the trainer dies. An environment that hangs must not outlive it."""
    os.read(lifeline, 1)
    time.sleep(ORPHAN_SECONDS)
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)  # the group is this worker's own
    os._exit(1)


class _Server:
    host: Host | None = None
    name = "the environment"

    def answer(self, ticket: int, method: str, args: tuple[Any, ...]) -> bytes:
        try:
            result = (getattr(self, method, None) or getattr(self.host, method))(*args)
            dumps = cloudpickle.dumps if method == "call" else pickle.dumps
            return dumps((ticket, None, result))
        except (PufferError, OnlyOnceError, NotPortableError) as error:
            return pickle.dumps((ticket, error, None))
        except BaseException as error:  # sys.exit in the user's code too
            message = f"{self.name} raised an exception:\n{users_traceback(error)}"
            return pickle.dumps((ticket, RunError(message), None))

    def load(self, packed: bytes, seed: int, first_agent: int, render: bool) -> None:
        self.host = Host(Recipe.unpack(packed), seed, first_agent, render)
        self.name = self.host.recipe.name

    def attach(self, handle: int | str, agents: int, groups: list[range], rules: Rules) -> None:
        assert self.host is not None
        layout = rules.spaces.layout
        memory = map_memory(handle, Buffers.size(layout, agents))
        self.host.attach(Buffers.over(memory, layout, agents), groups, rules)


_LENGTH = struct.Struct("<Q")


class Channel:
    """Pickled messages. The two ends are a parent and its child, joined by a nameless socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._unread = bytearray()

    def send(self, pickled: bytes) -> None:
        unsent = memoryview(_LENGTH.pack(len(pickled)) + pickled)
        while unsent:
            try:
                unsent = unsent[self.connection.send(unsent) :]
            except TimeoutError:
                continue

    def receive(self) -> Any:
        """Raises EOFError once the other end is gone. After a TimeoutError, call it again."""
        unread = self._unread
        while True:
            if len(unread) >= _LENGTH.size:
                end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
                if len(unread) >= end:
                    pickled = unread[_LENGTH.size : end]
                    del unread[:end]
                    return pickle.loads(pickled)
            received = self.connection.recv(1 << 16)
            if not received:
                raise EOFError
            unread += received


class SharedMemory:
    """Has no name in the file system, so it goes with its last process, however that ends."""

    def __init__(self) -> None:
        self.handle: int | str
        if sys.platform == "win32":
            self.handle = f"puffer-train-{secrets.token_hex(8)}"
        elif hasattr(os, "memfd_create"):
            self.handle = os.memfd_create("puffer-train")
        else:
            with tempfile.TemporaryFile() as file:
                self.handle = os.dup(file.fileno())

    def allocate(self, size: int) -> mmap.mmap:
        if isinstance(self.handle, int):
            os.ftruncate(self.handle, size)
        return map_memory(self.handle, size)

    def close(self) -> None:
        if isinstance(self.handle, int):
            os.close(self.handle)
            self.handle = "closed"


def map_memory(handle: int | str, size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=str(handle))
    return mmap.mmap(int(handle), size)


POLL_SECONDS = 0.25  # how often a wait looks whether the worker is still there

# It needs neither fork nor the user's main module, and finds what the trainer finds.
_BOOTSTRAP = """
import pickle, socket, sys
sys.path[:], sys.argv[:], shared = pickle.load(sys.stdin.buffer)
from puffer_train.environments.worker import main
main(socket.socket(fileno=shared) if isinstance(shared, int) else socket.fromshare(shared))
"""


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
