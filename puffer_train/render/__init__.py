"""What videos, windows and terminal pictures have in common."""

import time
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from puffer_train.core.errors import UsageError


class Sink(ABC):
    """Takes the frames of any environment. Use it in a `with`."""

    open = True  # false once it is closed, by the program or by the user

    def add(self, frame: Any) -> None:
        if self.open:
            self._show(as_rgb(frame))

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


class Pace:
    """Holds a live picture to its frame rate, without rushing to make up for a stall."""

    def __init__(self, fps: float) -> None:
        self._interval, self._due = 1 / fps, 0.0

    def wait(self) -> None:
        now = time.monotonic()
        time.sleep(max(0.0, self._due - now))
        self._due = max(self._due, now) + self._interval


def as_rgb(frame: Any) -> np.ndarray:
    """(height, width, 3) uint8, from grey, RGB or RGBA; floats up to 1 are fractions of white."""
    array = np.asarray(frame.cpu() if hasattr(frame, "cpu") else frame)
    if array.ndim == 2:
        array = array[..., None]
    is_picture = array.ndim == 3 and array.shape[2] in (1, 3, 4) and array.dtype.kind in "biuf"
    if not is_picture or not array.size:
        raise UsageError(
            "the environment must render a (height, width, 3) array of numbers, "
            f"not a {type(frame).__name__} of shape {np.shape(frame)}."
        )
    if array.dtype != np.uint8:
        array = np.nan_to_num(array * 1.0) * (
            255 if array.dtype.kind in "bf" and array.max() <= 1 else 1
        )
        array = array.round().clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(array.repeat(3, 2) if array.shape[2] == 1 else array[..., :3])
