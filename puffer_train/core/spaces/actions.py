"""How a flat action row becomes an environment's action, and how its masks become flat."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.spaces.description import Leaf, Node, Path, leaves, map_leaves, spell
from puffer_train.core.spaces.observations import SpaceError

USES = ("choice", "continuous")
LARGEST_BOX_CHOICE = 256  # a Box of whole numbers with a wider range is sampled, then rounded
UNBOUNDED = 1e18  # bounds from here on stand for none, as finfo.max and iinfo.max often do


@dataclass(frozen=True)
class ActionPart:
    """A leaf and its columns of the action row.

    choice       each element is a head; its value is low + the index
    continuous   its value is clip(center + radius * sample, low, high), rounded if whole
    """

    path: Path
    leaf: Leaf
    columns: slice
    logits: slice  # its columns of a mask; empty for a continuous part

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Flat float64 bounds, whose conversion to the leaf's type cannot overflow."""
        limit = np.inf if self.leaf.dtype.kind == "f" else UNBOUNDED
        low, high = (b.astype(np.float64).ravel() for b in (self.leaf.low, self.leaf.high))
        return low.clip(-limit, limit), high.clip(-limit, limit)

    @cached_property
    def center_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        """Samples of ±1 reach the bounds. Where one is lacking, the radius is 1."""
        low, high = self.bounds
        has_low, has_high = low > -UNBOUNDED, high < UNBOUNDED
        start = np.where(has_low, low, np.where(has_high, high - 2, -1))
        end = np.where(has_high, high, start + 2)
        return (start + end) / 2, (end - start) / 2

    def decode(self, actions: np.ndarray) -> np.ndarray:
        """(..., action_size) to a new (..., *shape) array of the leaf's type."""
        leaf, values = self.leaf, actions[..., self.columns]
        low, high = self.bounds
        if leaf.use == "choice":
            values = values + low
        else:
            center, radius = self.center_and_radius
            values = np.minimum(np.maximum(center + radius * values, low), high)
            if leaf.dtype.kind != "f":
                values = np.rint(values)
        return values.astype(leaf.dtype).reshape(actions.shape[:-1] + leaf.shape)


def choose_uses(node: Node) -> Node:
    def choose(path: Path, leaf: Leaf) -> Leaf:
        if not leaf.known:
            raise UsageError(
                f"{spell('action', path)} is a {leaf.kind}, which a policy cannot produce. "
                "Use Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
            )
        few = leaf.dtype.kind != "f" and (leaf.counts <= LARGEST_BOX_CHOICE).all()
        return replace(leaf, use="choice" if leaf.kind != "box" or few else "continuous")

    return map_leaves(node, choose)


def action_parts(node: Node) -> tuple[ActionPart, ...]:
    heads = sum(leaf.size for _, leaf in leaves(node) if leaf.use == "choice")
    column = {"choice": 0, "continuous": heads}
    parts, logit = [], 0
    for path, leaf in leaves(node):
        logits = int(leaf.counts.sum()) if leaf.use == "choice" else 0
        columns = slice(column[leaf.use], column[leaf.use] + leaf.size)
        parts.append(ActionPart(path, leaf, columns, slice(logit, logit + logits)))
        column[leaf.use] += leaf.size
        logit += logits
    return tuple(parts)


def write_mask(parts: Sequence[ActionPart], mask: Any, out: np.ndarray) -> None:
    """Fill `out`, (logits,) or (n, logits).

    A mask is one flag per logit, or is nested as the action is: the form that Gymnasium's `sample`
    takes. Where it, or a part of it, is None or left out, every action is legal.
    """
    if mask is None:
        out[...] = True
    elif isinstance(mask, np.ndarray) and mask.shape == out.shape and mask.dtype != object:
        out[...] = mask
    elif parts[0].path and _is_nested(mask):
        for part in parts:
            if part.leaf.use == "choice":
                _write_flags(_pick_mask(mask, part.path), out[..., part.logits], part.leaf)
    else:
        _write_flags(mask, out, parts[0].leaf)


def _is_nested(mask: Any) -> bool:
    if isinstance(mask, Mapping):
        return True
    return isinstance(mask, tuple | list) and not all(np.isscalar(entry) for entry in mask)


def _pick_mask(mask: Any, path: Path) -> Any:
    for key in path:
        if mask is not None:
            mask = mask.get(key) if isinstance(mask, Mapping) else mask[key]
    return mask


def _flatten(mask: Any, batch: tuple[int, ...]) -> np.ndarray:
    if _is_nested(mask):
        entries = mask.values() if isinstance(mask, Mapping) else mask
        return np.concatenate([_flatten(entry, batch) for entry in entries], axis=-1)
    return np.asarray(mask).reshape(*batch, -1)


def _write_flags(mask: Any, out: np.ndarray, leaf: Leaf) -> None:
    if mask is None:
        out[...] = True
        return
    try:
        flags = _flatten(mask, out.shape[:-1])
    except ValueError as error:
        raise SpaceError(f"the action mask is not an array of flags ({error})") from error
    if leaf.kind == "multi_binary" and 2 * flags.shape[-1] == out.shape[-1]:
        # Gymnasium's form: 0 or 1 fixes the bit, 2 leaves it free.
        flags = np.stack([flags != 1, flags != 0], axis=-1).reshape(out.shape)
    if flags.shape != out.shape:
        raise SpaceError(
            f"the action mask has {flags.shape[-1]} flags, but the action space needs "
            f"{out.shape[-1]}: one for each choice of each discrete action"
        )
    out[...] = flags
