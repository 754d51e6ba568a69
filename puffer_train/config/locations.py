"""Makes the paths in a config absolute, so that it means the same from any folder."""

import os
from pathlib import Path
from typing import Any

_CODE_KEYS = ("base.env_name", "policy.encoder", "policy.factory")


def anchored(name: str, value: Any, folder: Path | None) -> Any:
    """`value` of the key `name`, with any path in it taken from `folder`."""
    if not isinstance(value, str):
        return value
    if name == "base.run_dir":
        return _absolute(value, folder) if folder or value[0] == "~" else value
    if name == "base.env_name" and value.isidentifier():
        return value.lower()  # a bundled game
    if name in _CODE_KEYS:
        file, colon, attribute = value.rpartition(":")
        if value.endswith(".h"):
            return _absolute(value, folder)
        if file.endswith(".py"):
            return _absolute(file, folder) + colon + attribute
    # An [env] value has no declared type: it is a path if it looks like one and is there.
    if name.startswith("env.") and any(mark in value for mark in "./\\") and value.strip("./\\"):
        path = _absolute(value, folder)
        return path if os.path.exists(path) else value  # noqa: PTH110 (never raises)
    return value


def _absolute(text: str, folder: Path | None) -> str:
    path = (folder or Path.cwd()) / os.path.expanduser(text)  # noqa: PTH111 (never raises)
    if "\\" in text and not os.path.exists(path):  # noqa: PTH110
        return _absolute(text.replace("\\", "/"), folder) if os.sep == "/" else str(path)
    return os.path.normpath(path)
