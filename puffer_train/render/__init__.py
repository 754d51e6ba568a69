"""What videos, windows and terminal pictures have in common."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note


class Sink(ABC):
    """Takes the frames of any environment. Use it in a `with`."""

    open = True  # false once it is closed, by the program or by the user

    def add(self, frame: np.ndarray) -> None:
        """A frame as `as_rgb` gives it."""
        if self.open:
            self._show(frame)

    def close(self) -> None:
        if self.open:
            self.open = False
            self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _show(self, frame: np.ndarray) -> None: ...

    @abstractmethod
    def _finish(self) -> None: ...


class Screen(Sink):
    """A live picture, and the keys that are pressed before it: "a", "1", "up", "space", "enter"."""

    def __init__(self, fps: float) -> None:
        self._pace = Pace(fps)
        self.caption = ""
        self.presses = deque[str](maxlen=64)  # until they are taken out

    @abstractmethod
    def held(self) -> list[str]:
        """The keys that are kept down."""


class Pace:
    """Holds a live picture to its frame rate, without rushing to make up for a stall."""

    def __init__(self, fps: float) -> None:
        self._interval, self._due = 1 / fps, 0.0

    def wait(self) -> None:
        now = time.monotonic()
        time.sleep(max(0.0, self._due - now))
        self._due = max(self._due, now) + self._interval


class Label(NamedTuple):
    text: str
    x: float  # of its left end, or of its middle if it is centred
    y: float  # of its middle
    centred: bool
    color: tuple[int, int, int]


class LabelledFrame(np.ndarray):
    """A frame that knows its text, for a screen that is too coarse to show painted letters."""

    labels: Sequence[Label] = ()
    paint_without_labels: Callable[[], np.ndarray]


def as_rgb(frame: Any, tell: Callable[[str], None] = note) -> np.ndarray:
    """(height, width, 3) uint8, from grey, RGB or RGBA, or from the first of a batch of those.

    Floats are fractions of white, unless some are 2 or more. Whatever is lost goes to `tell`.
    """
    if isinstance(frame, list | tuple) and frame and not isinstance(frame[0], list):
        frame = frame[0]  # a vector gives one for each member
    array = np.asarray(frame.detach().cpu() if hasattr(frame, "detach") else frame)
    shape = array.shape
    array = array[0] if array.ndim == 4 and array.size else array
    array = array[..., None] if array.ndim == 2 else array
    is_picture = array.ndim == 3 and array.shape[2] in (1, 3, 4) and array.dtype.kind in "biuf"
    if not is_picture or not array.size:
        raise UsageError(
            "render() must return a (height, width, 3) array of numbers, with the colours last, "
            f"not a {type(frame).__name__} of shape {shape}."
        )
    if array.shape[2] == 4 and array[..., 3].min() != array[..., 3].max():
        tell("the transparency of its frames is ignored. Render RGB to choose what shows through.")
    array = array.repeat(3, 2) if array.shape[2] == 1 else array[..., :3]
    if array.dtype != np.uint8:
        fractions = array.dtype.kind in "bf" and not (np.isfinite(array) & (array >= 2)).any()
        with np.errstate(all="ignore"):
            levels = (array.astype(np.float64) * (255 if fractions else 1)).round()
        array = np.nan_to_num(levels).clip(0, 255).astype(np.uint8)
        if (array != levels).any():
            tell(
                f"its frames have values outside 0 to {1 if fractions else 255}, which are "
                "clipped. Render uint8, or floats from 0 to 1."
            )
    return np.array(array, order="C")
