"""A space as plain data, which needs no Gymnasium, and where its leaves lie in the flat rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError

Path = tuple[str | int, ...]

OBSERVATION_USES = ("numbers", "one_hot", "index", "image", "mask", "unused")
ACTION_USES = ("choice", "continuous")
MASK_KEY = "action_mask"
PRIVILEGED = "PrivilegedPart"  # the kind of a leaf that stands for what only a critic may see
LARGEST_ONE_HOT = 1024  # wider parts are embedded, which keeps them narrow in the rollout
LARGEST_INDEX = 2**24  # what a float32 feature holds exactly
SMALLEST_IMAGE_SIDE = 16  # smaller arrays of bytes are usually grids of symbols
LARGEST_BOX_CHOICE = 256  # a Box of whole numbers with a wider range is sampled, then rounded
UNBOUNDED = 1e18  # bounds from here on stand for none, as finfo.max and iinfo.max often do

_LEAF_KINDS = {
    "Box": "box",
    "Discrete": "discrete",
    "MultiDiscrete": "multi_discrete",
    "MultiBinary": "multi_binary",
}


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of an observation or action. Every kind has inclusive bounds of its shape."""

    kind: str  # a value of _LEAF_KINDS, or the class name of a space that cannot be used
    low: np.ndarray
    high: np.ndarray
    # How it lies in the flat rows. It is stored, so that a checkpoint outlives the rule that chose.
    use: str = "unused"

    @property
    def known(self) -> bool:
        return self.kind in _LEAF_KINDS.values()

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @cached_property
    def dtype(self) -> np.dtype:
        return self.low.dtype

    @cached_property
    def size(self) -> int:
        return self.low.size

    @property
    def counts(self) -> np.ndarray:
        """How many whole numbers each element can take, flat. float64, as int64 may overflow."""
        return self.high.astype(np.float64).ravel() - self.low.astype(np.float64).ravel() + 1


@dataclass(frozen=True, eq=False)
class Branch:
    kind: str  # "dict" or "tuple"
    children: dict[Any, "Leaf | Branch"]  # a tuple's keys are its positions


Node = Leaf | Branch


def box(low: Any, high: Any, shape: tuple[int, ...], dtype: Any = np.float32) -> Leaf:
    return Leaf("box", np.full(shape, low, dtype), np.full(shape, high, dtype))


def choices(counts: Any, start: Any = 0, dtype: Any = np.int64) -> Leaf:
    """A Discrete for one count, a MultiDiscrete for an array of them."""
    low = np.full(np.shape(counts), start, dtype)
    kind = "multi_discrete" if low.ndim else "discrete"
    return Leaf(kind, low, np.asarray(low + (np.asarray(counts) - 1), dtype))


def describe(space: Any) -> Node:
    """Classes are told by name, so that subclasses and the old `gym` package's spaces serve."""
    names = {base.__name__ for base in type(space).__mro__}
    if "Dict" in names:
        return Branch("dict", {_plain(key): describe(s) for key, s in space.spaces.items()})
    if "Tuple" in names:
        return Branch("tuple", {index: describe(s) for index, s in enumerate(space.spaces)})
    if "Box" in names:
        return box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in names:
        return choices(space.n, getattr(space, "start", 0), space.dtype)
    if "MultiDiscrete" in names:
        return choices(space.nvec, getattr(space, "start", 0), space.dtype)
    if "MultiBinary" in names:
        return Leaf("multi_binary", np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8))
    return unusable(type(space).__name__)


def unusable(kind: str) -> Leaf:
    return Leaf(kind, np.zeros(0), np.zeros(0))


def _plain(key: Any) -> Any:
    return key.item() if isinstance(key, np.generic) else key


def to_gymnasium(node: Node) -> Any:
    """A part that cannot be used is left out of a Dict, and is an empty Tuple in a Tuple."""
    from gymnasium import spaces

    if isinstance(node, Branch):
        if node.kind == "tuple":
            return spaces.Tuple([to_gymnasium(child) for child in node.children.values()])
        return spaces.Dict([(key, to_gymnasium(child)) for key, child in _known_children(node)])
    dtype: Any = node.dtype
    counts = node.counts.reshape(node.shape)
    if node.kind == "box":
        return spaces.Box(node.low.copy(), node.high.copy(), node.shape, dtype)
    if node.kind == "discrete":
        return spaces.Discrete(int(counts), start=int(node.low))
    if node.kind == "multi_discrete":
        return spaces.MultiDiscrete(counts.astype(np.int64), dtype, start=node.low)
    if node.kind == "multi_binary":
        return spaces.MultiBinary(node.size if len(node.shape) == 1 else node.shape)
    return spaces.Tuple(())


def _known_children(branch: Branch) -> list[tuple[Any, Node]]:
    return [(k, c) for k, c in branch.children.items() if isinstance(c, Branch) or c.known]


def leaves(node: Node, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    """In the order in which they lie in a row."""
    if isinstance(node, Leaf):
        yield path, node
    else:
        for key, child in node.children.items():
            yield from leaves(child, (*path, key))


def has_mask(node: Node) -> bool:
    return any(leaf.use == "mask" for _, leaf in leaves(node))


def map_leaves(node: Node, change: Callable[[Path, Leaf], Leaf], path: Path = ()) -> Node:
    if isinstance(node, Leaf):
        return change(path, node)
    children = {k: map_leaves(child, change, (*path, k)) for k, child in node.children.items()}
    return Branch(node.kind, children)


def assemble(node: Node, values: Iterator[Any]) -> Any:
    """Nest one value for each known leaf as `to_gymnasium` nests the spaces."""
    if isinstance(node, Leaf):
        return next(values) if node.known else ()
    if node.kind == "tuple":
        return tuple(assemble(child, values) for child in node.children.values())
    return {key: assemble(child, values) for key, child in _known_children(node)}


def pick(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def spell(root: str, path: Path) -> str:
    """For messages: observation['arm'][0]."""
    return root + "".join(f"[{key!r}]" for key in path)


def dotted(root: str, path: Path) -> str:
    """For an exported model: observation.arm.0."""
    return ".".join([root, *map(str, path)])


def to_data(node: Node) -> dict[str, Any]:
    if isinstance(node, Branch):
        children = [[key, to_data(child)] for key, child in node.children.items()]
        return {"kind": node.kind, "children": children}
    return {
        "kind": node.kind,
        "use": node.use,
        "shape": list(node.shape),
        "dtype": node.dtype.name,
        "low": _bound_to_data(node.low),
        "high": _bound_to_data(node.high),
    }


def from_data(data: dict[str, Any]) -> Node:
    """Takes no more memory than the data does, whatever shapes it claims."""
    if "children" in data:
        return Branch(data["kind"], {key: from_data(child) for key, child in data["children"]})
    dtype = np.dtype(data["dtype"])
    if dtype.kind not in "biuf":
        raise ValueError(f"{dtype} is no type of number")

    def bound(values: list[Any]) -> np.ndarray:
        array = np.array([float(v) if isinstance(v, str) else v for v in values], dtype)
        shape = data["shape"]
        return np.broadcast_to(array[0], shape) if len(array) == 1 else array.reshape(shape)

    return Leaf(data["kind"], bound(data["low"]), bound(data["high"]), data["use"])


def _bound_to_data(bound: np.ndarray) -> list[Any]:
    """Flat, and a single entry where all are equal. JSON has no infinity, so that is a string."""
    flat = bound.ravel()
    values = (flat[:1] if (flat == flat[:1]).all() else flat).tolist()
    return [str(value) if value in (np.inf, -np.inf) else value for value in values]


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
    def name(self) -> str:
        return spell("observation", self.path)

    def name_of(self, element: int) -> str:
        return spell(self.name, tuple(map(int, np.unravel_index(element, self.leaf.shape))))

    @cached_property
    def limits(self) -> tuple[Any, Any]:
        """The least and the greatest whole number that each element's columns can stand for."""
        if self.leaf.use == "image":
            return 0, 255
        return self.leaf.low.ravel().astype(np.int64), self.leaf.high.ravel().astype(np.int64)

    @property
    def rule(self) -> str:
        """For a message about a value beyond `limits`."""
        low, high = self.limits
        what = "an image of uint8: " if self.leaf.use == "image" else ""
        return (
            f"the observation space declares {what}whole values from {np.min(low)} to "
            f"{np.max(high)}"
        )


def image_shape(leaf: Leaf) -> tuple[int, int, int, int] | None:
    """The leaf seen as (planes, height, width, colours), if it has the shape of pictures.

    That covers grey frames, colours first or last, and stacks of frames first or last.
    """
    shape = leaf.shape
    if not 2 <= len(shape) <= 4:
        return None
    if len(shape) == 4 and max(shape[2:]) < SMALLEST_IMAGE_SIDE <= min(shape[:2]):
        return 1, shape[0], shape[1], shape[2] * shape[3]
    colours_last = len(shape) > 2 and shape[-1] < max(SMALLEST_IMAGE_SIDE, shape[-3])
    *planes, height, width, colours = shape if colours_last else (*shape, 1)
    if min(height, width) < SMALLEST_IMAGE_SIDE and leaf.use != "image":
        return None
    return int(np.prod(planes)), height, width, colours


def withhold_privileged(node: Node) -> Node:
    """Simulators for robots give, beside the actor's group, what no real robot could measure."""
    if not isinstance(node, Branch):
        return node
    keys, marks = node.children.keys(), {"critic", "privileged", "teacher"}
    marked = {key for key in keys if {*str(key).lower().split("_")} & marks}
    if marked == keys or not keys & {"policy", "actor", "critic", "privileged_state"}:
        return node
    withheld = dict.fromkeys(marked, unusable(PRIVILEGED))
    return Branch(node.kind, node.children | withheld)


def as_trained(node: Node, trained: Node) -> Node:
    """`node`, with each part put to the use that it had in training, as far as the two agree."""
    if any(isinstance(x, Leaf) and x.kind == PRIVILEGED for x in (node, trained)):
        return trained
    if isinstance(node, Branch) and isinstance(trained, Branch):
        old = trained.children
        return Branch(
            node.kind, {k: as_trained(c, old.get(k, c)) for k, c in node.children.items()}
        )
    if isinstance(node, Leaf) and isinstance(trained, Leaf) and trained.use == "numbers":
        return replace(node, use="numbers") if node.use == "image" else node
    return node


def choose_observation_uses(node: Node, *, has_choices: bool) -> Node:
    """`has_choices`: the actions have a discrete part, for a mask to apply to."""

    def choose(path: Path, leaf: Leaf) -> Leaf:
        if not leaf.known or leaf.size == 0 or leaf.use == "image":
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
        leaf, values = self.leaf, actions[..., self.columns].astype(np.float64)
        low, high = self.bounds
        if leaf.use == "choice":
            values = values + low
        else:
            center, radius = self.center_and_radius
            values = np.minimum(np.maximum(center + radius * values, low), high)
            if leaf.dtype.kind != "f":
                values = np.rint(values)
        values = values.astype(leaf.dtype)
        return values if len(leaf.shape) == 1 else values.reshape(actions.shape[:-1] + leaf.shape)


def choose_action_uses(node: Node) -> Node:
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
