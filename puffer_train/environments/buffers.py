"""The arrays through which environments and the policy exchange one step, a row per agent."""

import mmap
import os
from collections.abc import Iterable
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from puffer_train.core.schema import STEP, Layout
from puffer_train.core.spaces import ObservedArrays

# The values of `StepArrays.endings`, which is 0 where the episode goes on.
TERMINATED = 1
TRUNCATED = 2
TRUNCATED_UNSEEN = 3  # with no final observation, so the last value stands in for that one's

_ALIGNMENT = 64


class StepArrays:
    """An array for each field of `schema.STEP`."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        for name, array in zip(STEP, arrays, strict=True):
            setattr(self, name, array)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> np.ndarray: ...

    @classmethod
    def in_file(cls, descriptor: int, layout: Layout, agents: int) -> "StepArrays":
        """Every process that is given the same file shares the arrays."""
        sizes = layout.sizes(agents=agents)
        padded = (-(-field.bytes(sizes) // _ALIGNMENT) * _ALIGNMENT for field in STEP.values())
        *offsets, size = accumulate(padded, initial=0)
        if os.fstat(descriptor).st_size != size:
            os.ftruncate(descriptor, size)
        memory: Any = mmap.mmap(descriptor, size)
        return cls(
            np.ndarray(field.shape(sizes), field.dtype.name, memory, offset)
            for field, offset in zip(STEP.values(), offsets, strict=True)
        )

    def __getitem__(self, rows: slice) -> "StepArrays":
        return StepArrays(getattr(self, name)[rows] for name in STEP)

    def observed(self, rows: int | slice = slice(None)) -> ObservedArrays:
        return ObservedArrays(self.features[rows], self.pixels[rows], self.masks[rows])

    def final(self, rows: int | slice = slice(None)) -> ObservedArrays:
        """A final observation needs no mask, as no action answers it."""
        return ObservedArrays(
            self.final_features[rows], self.final_pixels[rows], self.masks[rows][..., :0]
        )

    def truncate(self, rows: Any) -> None:
        """End these agents' episodes at their current observations."""
        self.endings[rows] = TRUNCATED
        self.final_features[rows] = self.features[rows]
        self.final_pixels[rows] = self.pixels[rows]
