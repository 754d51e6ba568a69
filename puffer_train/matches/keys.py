"""Which key stands for which action."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from puffer_train.core.errors import UsageError, did_you_mean
from puffer_train.core.spaces import Layout

IDLE = "none"
_CHARACTERS = "1234567890abcdefghijklmnoprstuvwxyz"  # q quits
_NAMED = ("up", "down", "left", "right", "space", "enter", IDLE)
_STEERING = (("middle", 0), ("lowest", -1), ("highest", 1))  # of a continuous action


class Binding(NamedTuple):
    key: str
    label: str
    column: int  # of the action row
    value: int


class Keymap:
    """`text` is play.keys: one for each choice of each head, then three for each continuous action.

    Play is in real time if the game is not `in_turns` and `none` is among the keys of every
    column. Otherwise it waits, and Enter stands for `none`.
    """

    def __init__(self, text: str | None, layout: Layout, in_turns: bool) -> None:
        self._layout = layout
        actions = [
            (f"action {x}", n, x) for n, size in enumerate(layout.heads) for x in range(size)
        ]
        for column in range(len(layout.heads), layout.action_size):
            actions += [(label, column, value) for label, value in _STEERING]
        entries = _automatic(layout) if text is None else text.split(",")
        if len(entries) != len(actions):
            raise UsageError(
                f"play.keys names {len(entries)} keys, and this game needs {len(actions)}: one for "
                "each choice, and three for each continuous action. Or give --play.keys auto."
            )
        bindings = []
        for entry, (usual, column, value) in zip(entries, actions, strict=True):
            key, _, label = (part.strip() for part in entry.partition(":"))
            label = label or (usual if text is None else "")
            bindings.append(Binding(_checked(key.lower()), label, column, value))
        idle = {x.column for x in bindings if x.key == IDLE}
        self.in_real_time = len(idle) == layout.action_size and not in_turns
        if not self.in_real_time:
            bindings = [x._replace(key="enter") if x.key == IDLE else x for x in bindings]
        taken = [(x.key, x.column) for x in bindings]
        if twice := [key for key, column in taken if taken.count((key, column)) > 1]:
            raise UsageError(f"play.keys gives {twice[0]!r} to two choices of one action.")
        self._bindings = bindings

    def legend(self, legal: np.ndarray) -> str:
        shown = (x for x in self._allowed(legal) if x.key != IDLE)
        return "  ".join(dict.fromkeys(f"[{x.key}] {x.label}".strip() for x in shown))

    def action(self, keys: Iterable[str], legal: np.ndarray) -> np.ndarray | None:
        """The row that these keys choose, where a later one prevails; None until it is whole."""
        row, allowed = np.full(self._layout.action_size, np.nan, np.float32), self._allowed(legal)
        for key in (IDLE, *keys):
            for binding in allowed:
                if binding.key == key:
                    row[binding.column] = binding.value
        return None if np.isnan(row).any() else row

    def _allowed(self, legal: np.ndarray) -> list[Binding]:
        return [x for n, x in enumerate(self._bindings) if n >= len(legal) or legal[n]]


def _automatic(layout: Layout) -> list[str]:
    spare = ["left", "right", "down", "up", *_CHARACTERS[layout.logits :]]
    if layout.logits > len(_CHARACTERS) or 2 * layout.continuous > len(spare):
        raise UsageError("This game has more actions than the keyboard has keys for.")
    pairs = ([IDLE, *spare[2 * n : 2 * n + 2]] for n in range(layout.continuous))
    return [*_CHARACTERS[: layout.logits], *(key for pair in pairs for key in pair)]


def _checked(key: str) -> str:
    if key not in (*_CHARACTERS, *_NAMED):
        raise UsageError(
            f"play.keys cannot use {key!r}.{did_you_mean(key, _NAMED)} A key is a digit, a letter "
            f"other than q, or one of {', '.join(_NAMED)}."
        )
    return key
