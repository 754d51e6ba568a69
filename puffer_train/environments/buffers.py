"""The arrays through which environments and the policy exchange one step, a row per agent."""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from puffer_train.core.spaces import Layout, ObservedArrays

# The values of `StepArrays.endings`, which is 0 where the episode goes on.
TERMINATED = 1
TRUNCATED = 2
TRUNCATED_UNSEEN = 3  # with no final observation, so the last value stands in for that one's

_ALIGNMENT = 64


@dataclass
class StepArrays:
    actions: np.ndarray
    # What the actions led to.
    rewards: np.ndarray
    endings: np.ndarray
    final_features: np.ndarray  # where TRUNCATED
    final_pixels: np.ndarray
    # What the next actions answer.
    features: np.ndarray
    pixels: np.ndarray
    masks: np.ndarray
    acting: np.ndarray  # false for the dead, for a reset row, and for those whose turn it is not

    @classmethod
    def over(cls, memory: Any, layout: Layout, agents: int) -> "StepArrays":
        """Views of `memory`, which has `size(layout, agents)` bytes."""
        arrays, offset = {}, 0
        for name, (shape, dtype) in _plan(layout, agents).items():
            arrays[name] = np.ndarray(shape, dtype, memory, offset)
            offset += _padded_bytes(shape, dtype)
        return cls(**arrays)

    @staticmethod
    def size(layout: Layout, agents: int) -> int:
        return sum(_padded_bytes(*array) for array in _plan(layout, agents).values())

    def __getitem__(self, rows: slice) -> "StepArrays":
        return StepArrays(**{field.name: getattr(self, field.name)[rows] for field in fields(self)})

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


def _plan(layout: Layout, agents: int) -> dict[str, tuple[tuple[int, ...], Any]]:
    return {
        "actions": ((agents, layout.action_size), np.float32),
        "rewards": ((agents,), np.float64),
        "endings": ((agents,), np.uint8),
        "final_features": ((agents, layout.features), np.float32),
        "final_pixels": ((agents, layout.pixels), np.uint8),
        "features": ((agents, layout.features), np.float32),
        "pixels": ((agents, layout.pixels), np.uint8),
        "masks": ((agents, layout.logits if layout.masked else 0), np.bool_),
        "acting": ((agents,), np.bool_),
    }


def _padded_bytes(shape: tuple[int, ...], dtype: Any) -> int:
    return math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / _ALIGNMENT) * _ALIGNMENT
