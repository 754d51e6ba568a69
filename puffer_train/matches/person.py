"""A person in one of a game's seats, at the keyboard."""

from collections.abc import Callable
from typing import Any

import numpy as np

from puffer_train.core.spaces import Spaces
from puffer_train.core.spaces.description import MASK_KEY
from puffer_train.matches.keys import Keymap
from puffer_train.render import Screen


class LeftError(Exception):
    """The person has closed the screen."""


class Person:
    """Sees the game only when it is theirs to move, and so never an opponent's cards."""

    def __init__(
        self, screen: Screen, frame: Callable[[], np.ndarray], spaces: Spaces, keymap: Keymap
    ) -> None:
        self._screen, self._frame, self._spaces, self._keymap = screen, frame, spaces, keymap
        self._converter = spaces.converter()
        self.status = ""

    def choose(self, observation: Any, info: Any, mask: Any) -> Any:
        screen, keymap, legal = (
            self._screen,
            self._keymap,
            np.ones(self._spaces.layout.logits, bool),
        )
        self._converter.write_masks(observation, (info or {}).get(MASK_KEY, mask), legal)
        frame, keys = self._frame(), list[str]()
        while True:
            self._show(frame, keymap.legend(legal))
            if keymap.in_real_time:
                keys = [*screen.held(), *screen.presses]
                screen.presses.clear()
            # What is typed ahead is kept for the next moves.
            while (row := keymap.action(keys, legal)) is None and screen.presses:
                keys.append(screen.presses.popleft())
            if row is not None:
                return self._spaces.decode(row)

    def see_the_end(self, outcome: str) -> None:
        frame, presses = self._frame(), self._screen.presses
        while True:
            self._show(frame, f"{outcome}  [enter] go on")
            while presses:
                if presses.popleft() == "enter":
                    return

    def _show(self, frame: np.ndarray, prompt: str) -> None:
        self._screen.caption = f"{self.status}  {prompt}  [q] quit"
        self._screen.add(frame)
        if not self._screen.open:
            raise LeftError
