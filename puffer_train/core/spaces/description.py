"""A space as plain data: a tree that needs no Gymnasium and can be stored as JSON."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

Path = tuple[str | int, ...]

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

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def dtype(self) -> np.dtype:
        return self.low.dtype

    @property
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
    return Leaf(type(space).__name__, np.zeros(0), np.zeros(0))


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
