"""Finding what a user names as `package.module:name` or `path/to/file.py:name`."""

import builtins
import contextlib
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from puffer_train.core.errors import UsageError, did_you_mean

# Held by whoever puts a state of their own into a global random generator for a while.
GENERATORS_LOCK = threading.RLock()

_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.", re.MULTILINE)
_USES_GAMES = re.compile(
    r"\bgames\.Game\b|puffer_train\.games import|puffer_train import (\([^)]*|.*)\bgames\b"
)
_IMPORTED = re.compile(r"^(?:from|import) +\.?(\w[\w.]*)", re.MULTILINE)
_MOST_NEIGHBOURS = 32
_folders: set[Path] = set()  # those whose files find each other
_hiding: dict[str, list[Path]] = {}  # those with a module of a name that means another to Python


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
            file = None if place.endswith(".py") else getattr(found, "__file__", None)
            hint = hint or (f" It was found at {file}." if file else "")
            raise UsageError(f"{place} has nothing called '{name}'.{hint}")
        found = getattr(found, word)
    if not callable(found):
        raise UsageError(f"{reference} is a {type(found).__name__}. Name a function or a class.")
    return found


def may_define_a_game(reference: str) -> bool:
    """Whether the module, or a neighbour that it imports, uses the language for games.

    It runs nothing: a Python environment must first be imported where its random numbers are kept
    apart.
    """
    place, seen = reference.rpartition(":")[0], set[Path]()
    if place.endswith(".py"):
        waiting = [Path(os.path.expanduser(place))]  # noqa: PTH111 (never raises)
    elif place == "__main__":
        return "puffer_train.games.language.classes" in sys.modules
    else:
        top, *inner = place.split(".")
        waiting = _files_of(Path.cwd(), place)
        with contextlib.suppress(ImportError, ValueError):
            if spec := importlib.util.find_spec(top):
                folders = spec.submodule_search_locations or []
                waiting += [file for x in folders for file in _files_of(Path(x), ".".join(inner))]
                waiting += [Path(spec.origin)] if spec.origin and not folders else []
    while waiting and len(seen) < _MOST_NEIGHBOURS:
        if (file := waiting.pop()) in seen or file.suffix != ".py":
            continue
        try:
            text = file.read_text(errors="replace")
        except (OSError, ValueError):
            continue
        seen.add(file)
        if _USES_GAMES.search(text):
            return True
        waiting += [x for name in _IMPORTED.findall(text) for x in _files_of(file.parent, name)]
    return False


def _files_of(folder: Path, module: str) -> list[Path]:
    place = folder.joinpath(*module.split("."))
    return [Path(f"{place}.py"), place / "__init__.py"]


def import_module(name: str) -> ModuleType:
    """The current folder is searched last, as the `puffer` command would not search it at all."""
    if not all(word.isidentifier() for word in name.split(".")):
        raise UsageError(f"'{name}' is neither a module's name nor a path that ends in .py.")
    _let_neighbours_meet(Path.cwd())
    try:
        return _run(name, name)
    except ModuleNotFoundError as error:
        if not error.name or not f"{name}.".startswith(f"{error.name}."):
            raise
        parent, _, missing = error.name.rpartition(".")
        folders = getattr(sys.modules[parent], "__path__", []) if parent else None
        hint = did_you_mean(missing, (module.name for module in pkgutil.iter_modules(folders)))
        advice = hint or " Install it, or run from the folder that holds it."
        raise UsageError(f"there is no module called '{error.name}'.{advice}") from None


def _import_file(path: Path) -> ModuleType:
    """Under the name that an import would give it, if there is one, so that it never runs twice."""
    file = path.expanduser().resolve()
    if not file.is_file():
        hint = did_you_mean(file.name, (other.name for other in file.parent.glob("*.py")))
        raise UsageError(f"there is no file {path}.{hint}")
    folder = root = file.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    _let_neighbours_meet(folder)
    _search_too(root)
    _drop_stale_bytecode(file)
    if _RELATIVE_IMPORT.search(file.read_bytes()):
        folder = folder.parent if root == folder else root
        _search_too(folder)
    words = list(file.relative_to(folder).with_suffix("").parts)
    if "." in "".join(words):  # no import could spell it
        name = f"{_package_for(file.parent)}.{file.stem.replace('.', '_')}"
        return sys.modules.get(name) or _run(name, path, file)
    if words[-1] == "__init__" and len(words) > 1:
        words.pop()
    importlib.invalidate_caches()
    if not _is_found_in(words[0], folder):
        words.insert(0, _package_for(folder))
    return _run(".".join(words), path)


def _drop_stale_bytecode(file: Path) -> None:
    """Python goes by a file's size and whole seconds, and so misses a quick edit of one digit."""
    with contextlib.suppress(OSError):
        bytecode = Path(importlib.util.cache_from_source(str(file)))
        if bytecode.stat().st_mtime_ns <= file.stat().st_mtime_ns:
            bytecode.unlink()


def _run(name: str, shown: object, file: Path | None = None) -> ModuleType:
    """Import `name`, from `file` if that is given."""
    program = Path(sys.argv[0] if sys.argv else "")
    if program.name in ("puffer", "puffer-train") or program.match("puffer_train/__main__.py"):
        del sys.argv[1:]  # they have been read, and are not for the user's code to parse
    try:
        if file is None:
            return importlib.import_module(name)
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        return module
    except SystemExit as error:
        raise UsageError(
            f"{shown} exited as it was imported (status {error.code or 0}). Move what it does as a "
            'script, such as parse_args(), under `if __name__ == "__main__":`.'
        ) from None


def _search_too(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _is_found_in(name: str, folder: Path) -> bool:
    """Whether importing `name` gives this folder's module of that name."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # loaded already, and without a spec
        return False
    places = spec.submodule_search_locations or [spec.origin or ""] if spec else []
    return any(
        Path(place).is_absolute() and Path(place).parent.resolve() == folder for place in places
    )


def _package_for(folder: Path) -> str:
    """The name of a package that holds the folder's modules, whatever else has their names."""
    name = f"user_folder_{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    return name


def _let_neighbours_meet(folder: Path) -> None:
    """The folder's files find each other before any installed module, as when one is the script.

    Nobody else does: at the front of sys.path, a user's `profile.py` would be imported by torch.
    """
    _search_too(folder)
    if folder in _folders or (folder / "__init__.py").is_file():
        return
    _folders.add(folder)
    names = {module.name for module in pkgutil.iter_modules([str(folder)])}
    hidden = {
        name
        for name in names - {"__main__", *sys.builtin_module_names}
        if not importlib.machinery.FrozenImporter.find_spec(name) and not _is_found_in(name, folder)
    }
    if not hidden:
        return
    if getattr(builtins.__import__, "__module__", None) != __name__:
        builtins.__import__ = _with_neighbours_first(builtins.__import__)
    for name in hidden:
        _hiding.setdefault(name, []).append(folder)


def _with_neighbours_first(usual: Callable[..., ModuleType]) -> Callable[..., ModuleType]:
    def import_neighbour_first(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        for folder in _hiding.get(top, ()) if globals and not level else ():
            package = _package_for(folder)
            importer = str(globals.get("__name__")).removeprefix(f"{package}.").partition(".")[0]
            is_neighbour = str(globals.get("__file__")).startswith(str(folder / importer))
            # A minigrid.py that imports minigrid means the installed one.
            if is_neighbour and (importer != top or (folder / top).is_dir()):
                module = usual(f"{package}.{name}", globals, locals, fromlist)
                return module if fromlist else sys.modules[f"{package}.{top}"]
        return usual(name, globals, locals, fromlist, level)

    return import_neighbour_first
