"""A worker process's whole life: it serves one host until the trainer lets go of it."""

import faulthandler
import os
import pickle
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import cloudpickle

from puffer_train.core.errors import PufferError, RunError
from puffer_train.environments.buffers import Buffers
from puffer_train.environments.channel import Channel, map_memory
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
