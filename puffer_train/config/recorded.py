"""A run's config.ini: the settings, where it was written, and why it may not repeat the run.

The last two are comments, so that the file is a config like any other.
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from puffer_train.config import ini
from puffer_train.config.config import Config, respelt
from puffer_train.config.kinds import LITERAL, BadValueError, without_arrays
from puffer_train.config.sections import ADDED_KEYS
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note

_ORIGIN = "# Written in "
_REMARK = "# Training from this file does not repeat the run: "
_LAST_KEY = "sweep.target"  # of those that every release writes


def text_of(config: Config, folder: Path, without: Iterable[str] = ()) -> str:
    values = config.to_flat() | {"base.run_dir": None}
    origin = _comment(_ORIGIN, str(folder)) if any(map(_path_in, values.values())) else ""
    return origin + config.to_ini(without=["base.run_dir", *without])


def holds(value: Any) -> bool:
    """Whether text can stand for this [env] value."""
    with contextlib.suppress(BadValueError):
        return bool(LITERAL.write(value))
    return False


def remark_line(reason: str) -> str:
    return _comment(_REMARK, reason)


def remarks_in(file: Path) -> list[str]:
    return _comments(ini.text_in(file), _REMARK)


def entries_to_repeat(file: Path) -> list[ini.Entry]:
    """Those of any config file, which may be a run's."""
    text = ini.text_in(file)
    if reasons := _comments(text, _REMARK):
        note(f"{file} will not repeat the run that left it: {'; '.join(reasons)}.")
    entries = ini.read_text(text, str(file), file.absolute().parent)
    moved = _moved_along({entry.name: entry.value for entry in entries}, text, file)
    for path in moved.values():
        note(f"Using {path}, which has moved with {file}.")
    return [dataclasses.replace(e, value=moved.get(e.name, e.value)) for e in entries]


def read(
    file: Path, saved: Config | None, changed: Iterable[str] = ()
) -> tuple[Config, Config | None]:
    """The file's own settings, and `saved`, its checkpoint's, with paths as they now are.

    No bundled config lies under it, as that may have been retuned since. What a file lacks for
    having been cut short comes from `saved`. It need not hold the keys `changed` in mid-run.
    """
    text = ini.text_in(file)
    config, given = _parse(text if saved is None else re.sub(r"[^\r\n]*\Z", "", text), file)
    if saved is None and _LAST_KEY not in given:
        raise UsageError(f"{file} has been cut short, and there is no checkpoint to complete it.")
    if saved is not None:
        before, given = saved.to_flat(), given | set(changed)
        config = config.replace({key: x for key, x in before.items() if key not in given})
        with contextlib.suppress(UsageError):  # an editor may only have dropped the last newline
            whole, named = _parse(text, file)
            given |= {key for key in named & before.keys() if _same(whole[key], before[key])}
        defaults = Config().to_flat()
        given |= {key for key, x in ADDED_KEYS.items() if _same(x, before[key])}
        given |= {f"env.{key}" for key in re.findall(r"^# (\S+) was a Python ", text, re.MULTILINE)}
        if lost := [
            key for key, x in before.items() if key not in given and not _same(defaults.get(key), x)
        ]:
            note(
                f"{file} has no whole line for {', '.join(lost)}. It may have been cut short, so "
                "the checkpoint's values are used."
            )
        now = config.to_flat()
        config = config.replace(
            {key: x for key, x in before.items() if key in now and _same(now[key], x)}
        )
        saved = saved.replace(_moved_along(before, text, file))
    return config.replace(_moved_along(config.to_flat(), text, file)), saved


def _parse(text: str, file: Path) -> tuple[Config, set[str]]:
    entries = respelt(ini.read_text(text, str(file), file.parent), None)
    return Config().layered(entries), {entry.name for entry in entries}


def _same(written: Any, saved: Any) -> bool:
    return repr(written) == repr(without_arrays(saved))


def _moved_along(values: dict[str, Any], text: str, file: Path) -> dict[str, str]:
    """The values that name files which were copied or moved with the run, as they now are."""
    moved = {}
    for origin in _comments(text, _ORIGIN)[:1]:
        for key, value in values.items():
            if key != "base.run_dir" and (old := _path_in(value)):
                new = os.path.normpath(file.absolute().parent / os.path.relpath(old, origin))
                if Path(new).exists() and Path(new).resolve() != Path(old).resolve():
                    moved[key] = new + value.removeprefix(old)
    return moved


def _path_in(value: Any) -> str | None:
    """The absolute path that a value is, or begins with as in /project/env.py:make."""
    if isinstance(value, str) and Path(value).is_absolute():
        return re.sub(r"(?<=\.py):[\w.]+$", "", value)
    return None


def _comment(start: str, text: str) -> str:
    return start + " ".join(text.splitlines()) + "\n"


def _comments(text: str, start: str) -> list[str]:
    return [line.removeprefix(start) for line in text.splitlines() if line.startswith(start)]
