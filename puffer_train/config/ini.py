"""Reads INI text as people save it, and remembers the line that each value came from.

configparser forgets line numbers, and takes an indented key for the rest of the value above it.
"""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from puffer_train.core.errors import UsageError

MAX_BYTES = 1_000_000
_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’"}
_SECTION = re.compile(r"\[([^\[\]]*)\]\s*(?:[#;].*)?")
_ASSIGNMENT = re.compile(r"([^=:]+)[=:](.*)")
_COMMENT = re.compile(r"(?:^|\s)[#;]")
_NUMBER_THEN_COMMENT = re.compile(r"([-+\d._eE]+)[#;].*")


class Written(str):
    """A value as it was typed, in a file or a flag: `3` here may stand for a number."""


@dataclass(frozen=True)
class Entry:
    """One `key = value`."""

    section: str
    key: str
    value: Any
    where: str = ""  # "FILE:LINE" or the flag; empty when given from Python
    folder: Path | None = None  # what a relative path starts from; None for the current folder

    @property
    def name(self) -> str:
        return f"{self.section}.{self.key}"

    def error(self, message: str) -> UsageError:
        return UsageError(f"{self.where}: {message}" if self.where else message)


def shown(value: object) -> str:
    """A value for a message: quoted, escaped and short."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def read_file(path: Path) -> list[Entry]:
    return read_text(text_in(path), str(path), path.absolute().parent)


def text_in(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the config {path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is over 1 MB, so it cannot be a config. Is it the right file?")
    # A statistical detector takes some short UTF-8 files for Windows-1252, and changes values.
    for encoding in (json.detect_encoding(data), "cp1252"):
        with contextlib.suppress(UnicodeDecodeError):
            if "\0" not in (text := data.decode(encoding)):
                return text
    raise UsageError(f"{path} is not a text file. A config is INI text, best saved as UTF-8.")


def write_value(text: str) -> str:
    """What `read_text` turns back into `text`, which has no line break."""
    forms = [text, *(opening + text + closing for opening, closing in _QUOTES.items())]
    return next((form for form in forms if _unquote(form.strip()) == text), text)


def read_text(text: str, source: str, folder: Path | None = None) -> list[Entry]:
    section, entries = None, []
    for number, raw in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = raw.replace("\ufeff", "").strip().strip("\x1a\u200b")
        where = f"{source}:{number}"
        if not line or line[0] in "#;":
            continue
        if header := _SECTION.fullmatch(line):
            section = header[1].strip()
        elif line[0] == "[" or not (assignment := _ASSIGNMENT.fullmatch(line)):
            raise UsageError(f"{where}: expected 'key = value' or '[section]', not {shown(line)}.")
        elif section is None:
            raise UsageError(
                f"{where}: {shown(line)} is outside any section. "
                "Put a line such as [train] above it."
            )
        else:
            value = Written(_unquote(assignment[2].strip()))
            entries.append(Entry(section, assignment[1].strip(), value, where, folder))
    return entries


def _unquote(text: str) -> str:
    """The value without its comment and without one pair of quotes."""
    closing = _QUOTES.get(text[:1])
    if closing and (end := re.search(rf"{closing}\s*([#;]|$)", text[1:])):
        return text[1 : 1 + end.start()]
    if number := _NUMBER_THEN_COMMENT.fullmatch(text):
        return number[1]
    return _COMMENT.split(text, maxsplit=1)[0].rstrip()
