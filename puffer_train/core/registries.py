"""The names that stand for an entry of another library's registry, as brax:ant does."""

import importlib.util
from pathlib import Path

LIBRARIES = ("atari", "brax", "envpool", "gymnax")


def is_registered(name: str) -> bool:
    """The same form names a module's callable: envpool:make_gymnasium, or one of an atari.py."""
    library, _, own = name.partition(":")
    if library not in LIBRARIES or not own or ":" in own or own.startswith("make"):
        return False
    if library != "atari":
        return True
    is_here = Path("atari.py").is_file() or Path("atari/__init__.py").is_file()
    return not (is_here or getattr(importlib.util.find_spec("atari"), "origin", None))


def is_ale(source: object) -> bool:
    """ALE takes seconds to make, so its sizes go by its name, before its kind is seen."""
    return isinstance(source, str) and source.startswith("atari:") and is_registered(source)
