"""Finding what a user names as `package.module:name` or `path/to/file.py:name`."""

import difflib
import hashlib
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from puffer_train.core.errors import UsageError


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with a space before it, or nothing."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def load_callable(reference: str) -> Any:
    """An exception in the user's module is passed on as it is, with its traceback."""
    place, _, name = reference.rpartition(":")
    if not place or not all(word.isidentifier() for word in name.split(".")):
        raise UsageError(
            f"'{reference}' names no function or class. "
            "Write package.module:name or path/to/file.py:name."
        )
    found: Any = _import_file(Path(place)) if place.endswith(".py") else import_module(place)
    for word in name.split("."):
        if not hasattr(found, word):
            hint = did_you_mean(word, (known for known in dir(found) if known[0] != "_"))
            raise UsageError(f"{place} has nothing called '{name}'.{hint}")
        found = getattr(found, word)
    if not callable(found):
        raise UsageError(f"{reference} is a {type(found).__name__}. Name a function or a class.")
    return found


def import_module(name: str) -> ModuleType:
    """The current folder is searched last, as the `puffer` command would not search it at all."""
    if not all(word.isidentifier() for word in name.split(".")):
        raise UsageError(f"'{name}' is neither a module's name nor a path that ends in .py.")
    _search_too(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not error.name or not f"{name}.".startswith(f"{error.name}."):
            raise
        parent, _, missing = error.name.rpartition(".")
        folders = getattr(sys.modules[parent], "__path__", []) if parent else None
        hint = did_you_mean(missing, (module.name for module in pkgutil.iter_modules(folders)))
        advice = hint or " Install it, or run from the folder that holds it."
        raise UsageError(f"there is no module called '{error.name}'.{advice}") from None


def _search_too(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def _import_file(path: Path) -> ModuleType:
    file = path.expanduser().resolve()
    if not file.is_file():
        hint = did_you_mean(file.name, (other.name for other in file.parent.glob("*.py")))
        raise UsageError(f"there is no file {path}.{hint}")
    _search_too(str(file.parent))  # for the files that it imports
    name = _module_name(file)
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _module_name(file: Path) -> str:
    """The file's own name if importing that finds it, so that it never runs twice."""
    if file.stem.isidentifier():
        try:
            spec = importlib.util.find_spec(file.stem)
        except ValueError:  # loaded already, and without a spec
            spec = None
        if spec is not None and spec.origin and Path(spec.origin).resolve() == file:
            return file.stem
    return f"user_file_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
