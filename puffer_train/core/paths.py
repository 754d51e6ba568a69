"""Where the bundled sources and configs lie, and where compiled code is cached."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries these folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent

SOURCES = _ROOT / "csrc"
GAMES = _ROOT / "envs"
CONFIGS = _ROOT / "configs"
BENCHMARKS = _ROOT / "benchmarks"


@functools.cache
def bundled_games() -> Mapping[str, Path]:
    """Each game's header or Python file, by name."""
    files = (file for file in GAMES.glob("[!_.]*") if file.suffix in (".h", ".py"))
    return {file.stem: file for file in sorted(files)}


def cache_dir() -> Path:
    """`PUFFER_CACHE`, else `puffer-train` in the user's cache folder."""
    if chosen := os.environ.get("PUFFER_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "puffer-train"


@contextlib.contextmanager
def returning_here() -> Iterator[None]:
    """Undo any os.chdir of the user's code, so that relative paths mean what they did before."""
    try:
        here = Path.cwd()
    except OSError:  # it was deleted
        here = Path()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.chdir(here)
