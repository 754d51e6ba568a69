"""What joins the trainer to a worker: messages over a socket, and memory that both map."""

import mmap
import os
import pickle
import secrets
import socket
import struct
import sys
import tempfile
from typing import Any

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
