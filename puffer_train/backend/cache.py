"""Compiled kernels and games on disk. Whatever goes wrong here costs only a recompile."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from puffer_train.core import paths

_DIGEST_BYTES = hashlib.sha256().digest_size


def cached(key: str, build: Callable[[], bytes], folder: str = "kernels") -> bytes:
    """What `build` gave for this key before, if that is still whole; else what it gives now."""
    path = paths.cache_dir() / folder / key
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if digest == _digest(key, content):
            return content
    content = build()
    with contextlib.suppress(OSError):
        _store(path, _digest(key, content) + content)
    return content


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _store(path: Path, content: bytes) -> None:
    # No fsync, which would slow a cold start: the digest catches a torn file.
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
