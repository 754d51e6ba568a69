"""The failures that are reported as a message, without a traceback."""

import difflib
from collections.abc import Iterable, Mapping


class PufferError(Exception):
    """A failure whose message names its cause and its fix."""

    exit_status = 1


class UsageError(PufferError, ValueError):
    """The command or its input is wrong."""

    exit_status = 2


class RunError(PufferError, RuntimeError):
    """A run that began well could not go on."""


def did_you_mean(word: str, choices: Iterable[str], shown: Mapping[str, str] | None = None) -> str:
    """A sentence that starts with a space, or nothing. `shown` has the choices' full names."""
    close = difflib.get_close_matches(word[:100], list(choices), n=1)
    return f" Did you mean {(shown[close[0]] if shown else close[0])!r}?" if close else ""
