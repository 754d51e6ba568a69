"""An environment's spaces, and the way between its own values and the trainer's flat rows."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.schema import Layout
from puffer_train.core.spaces import actions, description, observations
from puffer_train.core.spaces.description import Branch, Leaf, Node, assemble, leaves, spell
from puffer_train.core.spaces.observations import MASK_KEY, SpaceError

__all__ = ["Layout", "ObservedArrays", "SpaceError", "Spaces"]

FORMAT_VERSION = 1


class ObservedArrays(NamedTuple):
    """The NumPy twin of `rollout.Observed`."""

    features: np.ndarray
    pixels: np.ndarray
    masks: np.ndarray


class Spaces:
    """Needs NumPy alone, until it is asked for a Gymnasium space."""

    def __init__(self, observation: Node, action: Node, masked: bool) -> None:
        self.observation, self.action = observation, action
        self.observation_parts = observations.observation_parts(observation)
        self.action_parts = actions.action_parts(action)
        self.mask_in_observation = any(leaf.use == "mask" for _, leaf in leaves(observation))

        choices = [part.leaf for part in self.action_parts if part.leaf.use == "choice"]
        heads = tuple(int(count) for leaf in choices for count in leaf.counts)
        ends = {part.leaf.use == "image": part.columns.stop for part in self.observation_parts}
        self.layout = Layout(
            features=ends.get(False, 0),
            pixels=ends.get(True, 0),
            heads=heads,
            continuous=sum(part.leaf.size for part in self.action_parts) - len(heads),
            masked=bool(heads) and (masked or self.mask_in_observation),
        )

    @classmethod
    def from_gymnasium(
        cls, observation_space: Any, action_space: Any, masked: bool = False
    ) -> "Spaces":
        """`masked`: masks come by another way than in the observation."""
        return cls._choose_uses(
            description.describe(observation_space), description.describe(action_space), masked
        )

    @classmethod
    def from_layout(
        cls,
        layout: Layout,
        *,
        observation_bounds: tuple[Any, Any] = (-np.inf, np.inf),
        action_bounds: tuple[Any, Any] = (-1.0, 1.0),
    ) -> "Spaces":
        """A native game's: its actions are a Discrete, MultiDiscrete or Box, or a Tuple of two."""
        parts: list[Node] = []
        if layout.heads:
            parts.append(description.choices(layout.heads if layout.heads[1:] else layout.heads[0]))
        if layout.continuous:
            parts.append(description.box(*action_bounds, (layout.continuous,)))
        action = parts[0] if len(parts) == 1 else Branch("tuple", dict(enumerate(parts)))
        observation = description.box(*observation_bounds, (layout.features,))
        return cls._choose_uses(observation, action, layout.masked)

    @classmethod
    def _choose_uses(cls, observation: Node, action: Node, masked: bool) -> "Spaces":
        action = actions.choose_uses(action)
        has_choices = any(leaf.use == "choice" for _, leaf in leaves(action))
        spaces = cls(observations.choose_uses(observation, has_choices=has_choices), action, masked)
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
        return [f"{spell('observation', path)}, a {x.kind}" for path, x in found if not x.known]

    @property
    def scaled_features(self) -> np.ndarray:
        """(features,) bool: true for measurements, false for one-hot columns and indices."""
        scaled = np.zeros(self.layout.features, bool)
        for part in self.observation_parts:
            if part.leaf.use == "numbers":
                scaled[part.columns] = True
        return scaled

    @property
    def needs_encoder(self) -> bool:
        """Whether images or embeddings call for more than one matrix on the features."""
        return any(part.leaf.use in ("image", "index") for part in self.observation_parts)

    def fits(self, other: "Spaces") -> bool:
        """Whether a policy made for these spaces can play in the other's.

        Bounds may differ, and so may having masks.
        """

        def plan(spaces: Spaces) -> Any:
            parts = [(part.leaf.use, part.columns) for part in spaces.observation_parts]
            return replace(spaces.layout, masked=False), parts

        return plan(self) == plan(other)

    def encode(self, observation: Any, mask: Any = None) -> ObservedArrays:
        """One agent's rows. `masks` is empty unless the spaces have masks or one is given."""
        layout = self.layout
        rows = ObservedArrays(
            np.zeros(layout.features, np.float32),
            np.zeros(layout.pixels, np.uint8),
            np.ones(layout.logits if layout.masked or mask is not None else 0, bool),
        )
        self.write(observation, mask, rows)
        return rows

    def write(self, observation: Any, mask: Any, out: ObservedArrays) -> None:
        """`encode` in place, for one agent or for a batch as a vector environment gives it."""
        features, pixels, masks = out
        for part in self.observation_parts:
            part.write(observation, features, pixels)
        if masks.size:
            if mask is None and self.mask_in_observation:
                mask = observation.get(MASK_KEY)
            actions.write_mask(self.action_parts, mask, masks)

    def decode(self, action: Any) -> Any:
        """One (action_size,) row as an action of the environment's own space, within bounds."""
        return self.decode_each(np.asarray(action)[None])[0]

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
            _check_stored(observation, observations.USES, largest=2**27)
            _check_stored(action, actions.USES, largest=2**20)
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


def _check_stored(node: Node, uses: tuple[str, ...], largest: int) -> None:
    found = [leaf for _, leaf in leaves(node)]
    if not 0 < sum(leaf.size for leaf in found) <= largest:
        raise ValueError("the description of the spaces has an impossible size")
    for leaf in found:
        counted = leaf.use in ("one_hot", "index", "choice")
        if leaf.use not in uses or (counted and not (leaf.counts >= 1).all()):
            raise ValueError("the description of the spaces has an impossible part")
