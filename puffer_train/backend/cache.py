"""Compiled kernels and games on disk. Whatever goes wrong here costs only a recompile."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from puffer_train.core import paths
from puffer_train.core.notes import note

_DIGEST_BYTES = hashlib.sha256().digest_size
_TELLING = threading.Lock()
_told: set[str] = set()


def cached(key: str, build: Callable[[], bytes], folder: str = "kernels") -> bytes:
    """What `build` gave for this key before, if that is still whole; else what it gives now."""
    path = paths.cache_dir() / folder / key
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if digest == _digest(key, content):
            return content
        _tell(f"The cache in {path.parent} holds damaged files, which are compiled again.")
    content = build()
    try:
        _store(path, _digest(key, content) + content)
    except OSError as error:
        _tell(
            f"Cannot write to the cache in {path.parent} ({error.strerror}), so every run compiles "
            "anew. Set PUFFER_CACHE to another folder."
        )
    return content


def _tell(message: str) -> None:
    with _TELLING:  # kernels compile side by side, and would all say the same
        if message not in _told:
            _told.add(message)
            note(message)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _store(path: Path, content: bytes) -> None:
    import tempfile

    # No fsync, which would slow a cold start: the digest catches a torn file.
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
