"""What the trainer needs to know of torch without importing it, which takes seconds."""

import functools
import importlib.util
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple


def loaded() -> Any:
    """The module, if something has imported it."""
    return sys.modules.get("torch")


def on_gpu() -> Any:
    """The module, if it has begun to use a GPU, and so has a current device and stream."""
    torch = loaded()
    return torch if hasattr(torch, "cuda") and torch.cuda.is_initialized() else None


class Build(NamedTuple):
    """The version of each that the installed torch was built for."""

    cuda: str | None
    hip: str | None


@functools.cache
def build() -> Build:
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin, "torch is a dependency"
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return Build(version["cuda"], version["hip"])


class _Watcher:
    """Finds torch as the other finders do, and makes its calls before the importer goes on."""

    def __init__(self) -> None:
        self.calls: list[Callable[[], object]] = []

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, *arguments) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                while self.calls:
                    self.calls.pop(0)()

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


_watcher = _Watcher()


def when_imported(call: Callable[[], object]) -> None:
    """Make the call once torch has been imported, by whomever: now, if it has been."""
    if loaded():
        call()
    elif call not in _watcher.calls:
        _watcher.calls.append(call)
        if _watcher not in sys.meta_path:
            sys.meta_path.insert(0, _watcher)
