"""How each part of an observation lies in the flat rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from puffer_train.core.spaces.description import Leaf, Node, Path, leaves, map_leaves, pick, spell

USES = ("numbers", "one_hot", "index", "image", "mask", "unused")
MASK_KEY = "action_mask"
LARGEST_ONE_HOT = 1024  # wider parts are embedded, which keeps them narrow in the rollout
LARGEST_INDEX = 2**24  # what a float32 feature holds exactly
SMALLEST_IMAGE_SIDE = 16  # smaller arrays of bytes are usually grids of symbols
_WHOLE = (int, np.integer)


class SpaceError(ValueError):
    """A value does not fit the space that was declared for it."""


@dataclass(frozen=True)
class ObservationPart:
    """A used leaf and its columns, of `pixels` for an image and of `features` otherwise.

    numbers   the values, flattened
    one_hot   for each element in turn, a 1 at (value - low) among as many columns as it has values
    index     for each element, value - low; the encoder embeds it
    image     the bytes, flattened as they came
    """

    path: Path
    leaf: Leaf
    columns: slice

    @cached_property
    def counts(self) -> np.ndarray:
        return self.leaf.counts.astype(np.int64)

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each element's values begin among those of the whole part."""
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def _range(self) -> range:
        """The values of a Discrete."""
        return range(self.leaf.low.item(), self.leaf.high.item() + 1)

    def write(self, observation: Any, features: np.ndarray, pixels: np.ndarray) -> None:
        """The rows may have a batch dimension, which the observation then has too."""
        leaf, use = self.leaf, self.leaf.use
        row = (pixels if use == "image" else features)[..., self.columns]
        try:
            value = pick(observation, self.path)
            if use == "one_hot" and row.ndim == 1 and leaf.size == 1 and isinstance(value, _WHOLE):
                # One Discrete is common enough to spare it NumPy's overheads.
                row.fill(0)
                row[self._range.index(int(value))] = 1
                return
            values = np.asarray(value).reshape(*row.shape[:-1], leaf.size)
            if values.dtype.kind not in ("biu" if use == "image" else "biuf"):
                raise TypeError("it is not an array of the right kind of number")
            if use in ("numbers", "image"):
                row[...] = values
            else:
                self._write_choices(values, row)
        except (LookupError, TypeError, ValueError) as error:
            raise SpaceError(self._complaint(observation)) from error

    def _write_choices(self, values: np.ndarray, row: np.ndarray) -> None:
        indices = np.subtract(values, self.leaf.low.ravel(), dtype=np.float64)
        if not ((indices >= 0) & (indices < self.counts)).all():
            raise ValueError("it is out of range")
        if self.leaf.use == "index":
            row[...] = indices
            return
        row.fill(0)
        hot = indices.astype(np.int64) + self.starts
        row[hot if row.ndim == 1 else (np.arange(len(row))[:, None], hot)] = 1

    def _complaint(self, observation: Any) -> str:
        name, leaf = spell("observation", self.path), self.leaf
        try:
            value = pick(observation, self.path)
        except (LookupError, TypeError):
            return f"{name} is missing, though the observation space declares it"
        declared = f"shape {leaf.shape}"
        if leaf.use in ("one_hot", "index"):
            declared += f" and values from {leaf.low.min()} to {leaf.high.max()}"
        elif leaf.use == "image":
            declared += " of uint8"
        found = f"is {value!r:.200}"
        if np.prod(getattr(value, "shape", ())) > 8:
            found = f"has shape {tuple(value.shape)} of {value.dtype}"
        return f"{name} {found}, but the observation space declares {declared}"


def image_shape(leaf: Leaf) -> tuple[int, int, int, int] | None:
    """The leaf seen as (planes, height, width, colours), if it has the shape of pictures.

    That covers grey frames, colours first or last, and stacks of frames.
    """
    shape = leaf.shape
    if not 2 <= len(shape) <= 4:
        return None
    colours_last = len(shape) > 2 and shape[-1] < max(SMALLEST_IMAGE_SIDE, shape[-3])
    *planes, height, width, colours = shape if colours_last else (*shape, 1)
    if min(height, width) < SMALLEST_IMAGE_SIDE:
        return None
    return int(np.prod(planes)), height, width, colours


def choose_uses(node: Node, *, has_choices: bool) -> Node:
    """`has_choices`: the actions have a discrete part, for a mask to apply to."""

    def choose(path: Path, leaf: Leaf) -> Leaf:
        if not leaf.known or leaf.size == 0:
            return leaf
        if path[:1] == (MASK_KEY,) and has_choices:
            return replace(leaf, use="mask")
        if leaf.kind in ("discrete", "multi_discrete") and leaf.counts.sum() <= LARGEST_INDEX:
            return replace(leaf, use="one_hot" if leaf.counts.sum() <= LARGEST_ONE_HOT else "index")
        if leaf.kind == "box" and leaf.dtype == np.uint8 and image_shape(leaf):
            return replace(leaf, use="image")
        return replace(leaf, use="numbers")

    return map_leaves(node, choose)


def observation_parts(node: Node) -> tuple[ObservationPart, ...]:
    parts = []
    filled = {"features": 0, "pixels": 0}
    for path, leaf in leaves(node):
        if leaf.use in ("unused", "mask"):
            continue
        row = "pixels" if leaf.use == "image" else "features"
        width = int(leaf.counts.sum()) if leaf.use == "one_hot" else leaf.size
        parts.append(ObservationPart(path, leaf, slice(filled[row], filled[row] + width)))
        filled[row] += width
    return tuple(parts)
