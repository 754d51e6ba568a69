"""An environment's spaces, and the way between its own values and the trainer's flat rows."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.core.schema import Layout
from puffer_train.core.spaces import description
from puffer_train.core.spaces.description import Branch, Leaf, Node, assemble, leaves, spell
from puffer_train.core.spaces.values import (
    Converter,
    Notice,
    ObservedArrays,
    SpaceError,
    as_numbers,
    is_regrouped,
)

__all__ = ["Layout", "ObservedArrays", "SpaceError", "Spaces"]

FORMAT_VERSION = 1


class Spaces:
    """Needs NumPy alone, until it is asked for a Gymnasium space."""

    def __init__(self, observation: Node, action: Node, masked: bool) -> None:
        self.observation, self.action = observation, action
        self.observation_parts = description.observation_parts(observation)
        self.action_parts = description.action_parts(action)

        choices = [part.leaf for part in self.action_parts if part.leaf.use == "choice"]
        heads = tuple(int(count) for leaf in choices for count in leaf.counts)
        ends = {part.leaf.use == "image": part.columns.stop for part in self.observation_parts}
        self.layout = Layout(
            features=ends.get(False, 0),
            pixels=ends.get(True, 0),
            heads=heads,
            continuous=sum(part.leaf.size for part in self.action_parts) - len(heads),
            masked=bool(heads) and (masked or description.has_mask(observation)),
        )

    @classmethod
    def from_gymnasium(
        cls, observation_space: Any, action_space: Any, masked: bool = False, *, whole: bool = False
    ) -> "Spaces":
        """`masked`: masks come by another way than in the observation. `whole` withholds none."""
        observation = description.describe(observation_space)
        observation = observation if whole else description.withhold_privileged(observation)
        return cls._choose_uses(observation, description.describe(action_space), masked)

    @classmethod
    def from_layout(
        cls,
        layout: Layout,
        *,
        observation_bounds: tuple[Any, Any] = (-np.inf, np.inf),
        action_bounds: tuple[Any, Any] = (-1.0, 1.0),
        grid: Leaf | None = None,
    ) -> "Spaces":
        """A native game's: its actions are a Discrete, MultiDiscrete or Box, or a Tuple of two.

        A `grid` of bytes gets convolutions, however small it is.
        """
        parts: list[Node] = []
        if layout.heads:
            parts.append(description.choices(layout.heads if layout.heads[1:] else layout.heads[0]))
        if layout.continuous:
            parts.append(description.box(*action_bounds, (layout.continuous,)))
        action = parts[0] if len(parts) == 1 else Branch("tuple", dict(enumerate(parts)))
        observation: Node = description.box(*observation_bounds, (layout.features,))
        if grid:
            grid = replace(grid, use="image")
            both = Branch("dict", {"features": observation, "grid": grid})
            observation = both if layout.features else grid
        return cls._choose_uses(observation, action, layout.masked)

    @classmethod
    def _choose_uses(cls, observation: Node, action: Node, masked: bool) -> "Spaces":
        action = description.choose_action_uses(action)
        has_choices = any(leaf.use == "choice" for _, leaf in leaves(action))
        spaces = cls(
            description.choose_observation_uses(observation, has_choices=has_choices),
            action,
            masked,
        )
        if not spaces.observation_parts:
            parts = ", ".join(spaces.unused) or "it is empty"
            raise UsageError(
                f"no part of the observation can be used ({parts}). "
                "Give it a Box, Discrete, MultiDiscrete or MultiBinary part."
            )
        if not spaces.layout.action_size:
            raise UsageError("the action space is empty, so there is nothing to learn.")
        return spaces

    @cached_property
    def observation_space(self) -> Any:
        return description.to_gymnasium(self.observation)

    @cached_property
    def action_space(self) -> Any:
        return description.to_gymnasium(self.action)

    @property
    def unused(self) -> list[str]:
        """The parts of the observation that the policy does not see, for a note."""
        found = leaves(self.observation)
        kinds = {description.PRIVILEGED: "group of privileged observations"}
        return [
            f"{spell('observation', path)}, a {kinds.get(leaf.kind, leaf.kind)}"
            for path, leaf in found
            if not leaf.known
        ]

    @property
    def notices(self) -> list[Notice]:
        """Of the parts that look like pictures and are taken as plain numbers."""
        return [
            Notice(
                "spaces",
                f"{part.name} is shaped like a picture, {part.leaf.shape} of {part.leaf.dtype}, "
                "but gets no convolutions.",
                "Give pictures as uint8, from 0 to 255, and shaped (height, width, colours) or "
                "(frames, height, width, colours).",
            )
            for part in self.observation_parts
            if part.leaf.use == "numbers" and part.leaf.size >= 1024
            if sum(side >= description.SMALLEST_IMAGE_SIDE for side in part.leaf.shape) >= 2
        ]

    def name_of_feature(self, column: int) -> str:
        parts = (part for part in self.observation_parts if part.leaf.use != "image")
        part = next(part for part in parts if column < part.columns.stop)
        return part.name_of(column - part.columns.start)

    def as_trained(self, trained: "Spaces") -> "Spaces":
        """An environment's spaces, read as a stored policy has always read them."""
        observation = description.as_trained(self.observation, trained.observation)
        spaces = Spaces(observation, self.action, self.layout.masked)
        if not spaces.fits(trained):
            return self
        if len(spaces.unused) < len(self.unused):
            note(
                "This policy was trained on privileged observations, such as `critic`, and goes "
                "on reading them. A new run would withhold them."
            )
        return spaces

    @property
    def scaled_features(self) -> np.ndarray:
        """(features,) bool: true for measurements, false for one-hot columns and indices."""
        scaled = np.zeros(self.layout.features, bool)
        for part in self.observation_parts:
            if part.leaf.use == "numbers":
                scaled[part.columns] = True
        return scaled

    @cached_property
    def head_starts(self) -> np.ndarray:
        """Where each discrete action's logits begin."""
        heads = np.array(self.layout.heads, np.int64)
        return heads.cumsum() - heads

    @cached_property
    def center_and_radius(self) -> np.ndarray:
        """(2, continuous): what takes the means to the actions' own units."""
        parts = [part for part in self.action_parts if part.leaf.use == "continuous"]
        return np.concatenate([np.zeros((2, 0)), *(part.center_and_radius for part in parts)], 1)

    @property
    def needs_encoder(self) -> bool:
        """Whether images or embeddings call for more than one matrix on the features."""
        return any(part.leaf.use in ("image", "index") for part in self.observation_parts)

    def fits(self, other: "Spaces") -> bool:
        """Whether a policy made for these spaces can play in the other's.

        Bounds may differ, and so may having masks and the names of the parts, but not their order.
        """

        def plan(spaces: Spaces) -> Any:
            parts = [(part.leaf.use, part.columns) for part in spaces.observation_parts]
            return replace(spaces.layout, masked=False), parts

        def reordered(ours: Any, theirs: Any) -> bool:
            paths, others = ([part.path for part in parts] for parts in (ours, theirs))
            return paths != others and set(paths) == set(others)

        pairs = zip(self.observation_parts, other.observation_parts, strict=True)
        return (
            plan(self) == plan(other)
            and all(is_regrouped(one.leaf.shape, two.leaf.shape) for one, two in pairs)
            and not reordered(self.observation_parts, other.observation_parts)
            and not reordered(self.action_parts, other.action_parts)
        )

    def converter(self) -> Converter:
        return Converter(self.observation, self.action)

    _own_converter = cached_property(converter)

    def encode(self, observation: Any, mask: Any = None) -> ObservedArrays:
        """One agent's rows. `masks` is empty unless the spaces have masks or one is given."""
        layout = self.layout
        rows = ObservedArrays(
            np.zeros(layout.features, np.float32),
            np.zeros(layout.pixels, np.uint8),
            np.ones(layout.logits if layout.masked or mask is not None else 0, bool),
        )
        self.encode_into(observation, mask, rows)
        return rows

    def encode_into(self, observation: Any, mask: Any, rows: ObservedArrays) -> None:
        """For one agent, or for as many as `count_agents` finds."""
        converter = self._own_converter
        converter.begin_step()
        try:
            if self._is_ready(observation, rows.features):
                _copy(observation, rows.features)
                converter.write_masks(observation, mask, rows.masks)
            else:
                with np.errstate(over="raise"):
                    self._write(observation, mask, rows)
        except FloatingPointError:
            raise SpaceError("the observation has a number too large for float32") from None
        if self.layout.masked and mask is None and not self._holds_masks(observation, rows):
            problem = "no mask is given, though the policy trained with them, so all is legal."
            converter.tell("masks", problem, "Pass mask=.")
        if converter.notices:
            for notice in converter.take_notices():
                note(f"In Agent.act, {notice.problem} {notice.fix}")

    def _is_ready(self, observation: Any, features: np.ndarray) -> bool:
        """A vector is common enough, in a control loop, to spare it the converter's walk."""
        return (
            type(observation) is np.ndarray
            and self._is_vector
            and observation.shape == features.shape
            and observation.dtype in self._own_converter.copied_types
        )

    @cached_property
    def _is_vector(self) -> bool:
        leaf = self.observation
        return isinstance(leaf, Leaf) and leaf.use == "numbers" and len(leaf.shape) == 1

    def _write(self, observation: Any, mask: Any, rows: ObservedArrays) -> None:
        converter = self._own_converter
        if rows.features.ndim == 1 or not self._is_one_each(observation):
            converter.write(observation, mask, rows)
            return
        for number, own in enumerate(observation):
            converter.write(own, None, ObservedArrays(*(array[number] for array in rows)))
        if mask is not None:
            converter.write_masks(None, mask, rows.masks)

    def _holds_masks(self, observation: Any, rows: ObservedArrays) -> bool:
        listed = rows.features.ndim == 2 and self._is_one_each(observation)
        each = observation if listed else [observation]
        return all(self._own_converter.find_mask(own, None) is not None for own in each)

    def count_agents(self, observations: Any) -> int:
        """In a batch as a vector environment gives it, or in a list with one for each agent."""
        part = self.observation_parts[0]
        if self._is_one_each(observations):
            return len(observations)
        shape = as_numbers(self._own_converter.pick(observations, part), part.name).shape
        if len(shape) <= len(part.leaf.shape) or not shape[0]:
            wanted = ", ".join(["n", *map(str, part.leaf.shape)])
            raise SpaceError(
                f"{part.name} has shape {shape}, but a batch has ({wanted}), with n of at least 1"
            )
        return int(shape[0])

    def _is_one_each(self, observations: Any) -> bool:
        listed = isinstance(self.observation, Branch) and isinstance(observations, list)
        return listed and {isinstance(own, Mapping | tuple) for own in observations} == {True}

    def decode(self, action: Any) -> Any:
        """One (action_size,) row as an action of the environment's own space, within bounds."""
        row, part = np.asarray(action), self.action_parts[0]
        if part.leaf is not self.action:
            return self.decode_each(row[None])[0]
        if part.leaf.kind == "discrete":
            return int(row.item()) + part.leaf.low.item()
        return part.decode(row)

    def decode_each(self, rows: np.ndarray) -> list[Any]:
        """(n, action_size) rows as a list of actions."""
        columns = []
        for part in self.action_parts:
            values = part.decode(rows)
            if part.leaf.kind == "discrete":
                columns.append(values.tolist())
            else:
                columns.append([values[row, ...] for row in range(len(values))])
        if isinstance(self.action, Leaf):
            return columns[0]
        return [assemble(self.action, iter(values)) for values in zip(*columns, strict=True)]

    def decode_batch(self, rows: np.ndarray) -> Any:
        """(n, action_size) rows as one batched action, as a vector environment takes it."""
        return assemble(self.action, (part.decode(rows) for part in self.action_parts))

    def to_json(self) -> str:
        data = {
            "version": FORMAT_VERSION,
            "observation": description.to_data(self.observation),
            "action": description.to_data(self.action),
            "masked": self.layout.masked,
        }
        return json.dumps(data, allow_nan=False)

    @classmethod
    def from_json(cls, text: str) -> "Spaces":
        """Raises ValueError for a text that `to_json` cannot have written."""
        try:
            data = json.loads(text)
            if data["version"] > FORMAT_VERSION:
                raise UsageError(
                    f"the spaces are stored in format {data['version']}, and this release reads "
                    f"up to {FORMAT_VERSION}. Upgrade puffer-train."
                )
            observation = description.from_data(data["observation"])
            action = description.from_data(data["action"])
            _check_stored(observation, description.OBSERVATION_USES, largest=2**27)
            _check_stored(action, description.ACTION_USES, largest=2**20)
            return cls(observation, action, bool(data["masked"]))
        except (LookupError, TypeError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"the description of the spaces is damaged: {error!r}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return Spaces, (self.observation, self.action, self.layout.masked)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spaces) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.layout)

    def __repr__(self) -> str:
        return f"Spaces(observations {self.observation_space}, actions {self.action_space})"


def _copy(numbers: np.ndarray, features: np.ndarray) -> None:
    if numbers.itemsize <= features.itemsize:
        features[...] = numbers
        return
    with np.errstate(over="raise"):
        features[...] = numbers


def _check_stored(node: Node, uses: tuple[str, ...], largest: int) -> None:
    found = [leaf for _, leaf in leaves(node)]
    if not 0 < sum(leaf.size for leaf in found) <= largest:
        raise ValueError("the description of the spaces has an impossible size")
    for leaf in found:
        counted = leaf.use in ("one_hot", "index", "choice")
        if leaf.use not in uses or (counted and not (leaf.counts >= 1).all()):
            raise ValueError("the description of the spaces has an impossible part")
