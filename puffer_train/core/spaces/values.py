"""The one checked conversion of what an environment gives: observations, masks, rewards, infos.

A value arrives whole, or is refused with a `SpaceError`, or is told of in a `Notice`.
"""

import math
import operator
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import accumulate
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from puffer_train.core.spaces.description import (
    MASK_KEY,
    ActionPart,
    Branch,
    Node,
    ObservationPart,
    Path,
    action_parts,
    has_mask,
    observation_parts,
    pick,
    spell,
)
from puffer_train.core.spaces.infos import leaves_of_info

MASK = "the action mask"
FLAG_RULE = "1 or True for a legal choice and 0 or False for an illegal one"
LARGEST_METRIC = 1e300  # so that sums stay finite

# Looking for variation that float32 loses costs more than a quick step, so only some are sampled.
FIRST_SAMPLES, SAMPLE_EVERY = 32, 256
FEWEST_SAMPLES = 8
LARGE_FEATURE = 1024  # below it, what float32 loses is usually a simulator's own jitter
FEWEST_LEVELS = 16  # of float32, across a feature's range

_WHOLE = (int, np.integer)
_NUMBERS = (float, int, np.floating, np.integer, np.bool_)
_REAL_TYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))
_EXACT_TYPES = frozenset(dtype for dtype in _REAL_TYPES if np.can_cast(dtype, np.float32))


class SpaceError(ValueError):
    """A value does not fit the space that was declared for it."""


class Notice(NamedTuple):
    """A note in training, and a warning of `puffer check`."""

    topic: str
    problem: str
    fix: str


class ObservedArrays(NamedTuple):
    """The NumPy twin of `Observed`."""

    features: np.ndarray
    pixels: np.ndarray
    masks: np.ndarray


def as_numbers(value: Any, name: str) -> np.ndarray:
    """An array of real numbers, from whatever holds them: a list, a tensor, an array of objects."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if getattr(value, "fill_value", None) is not None and np.ma.is_masked(value):
        raise SpaceError(f"{name} has masked entries, but must be real numbers throughout")
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
        array = np.asarray(value)
        if array.dtype == object and array.ndim:
            array = np.array(array.tolist())
        if array.dtype == object and all(isinstance(entry, Real | Decimal) for entry in array.flat):
            array = array.astype(np.float64)
        if array.dtype.kind in "biuf":
            return array
    except (TypeError, ValueError, OverflowError):
        pass
    raise SpaceError(f"{name} is {_brief(value)}, but must be real numbers in a regular array")


def is_whole_within(values: Any, low: Any, high: Any) -> Any:
    """Elementwise, of an array or a tensor."""
    return (values >= low) & (values <= high) & (values.round() == values)


def misread_flags(values: Any, name: str) -> tuple[Any, str]:
    """Elementwise, of an array or a tensor: what would be misread as true. And what is wanted."""
    if name != MASK:
        return values != values, "must be true or false"
    advice = "For a mask that is added to logits, give `mask == 0`"
    return ~((values >= 0) & (values < math.inf)), f"must have {FLAG_RULE}. {advice}"


def is_regrouped(found: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    """Whether one shape only joins neighbouring axes of the other, which keeps the order."""
    ends, others = ({1, *accumulate(shape, operator.mul)} for shape in (found, declared))
    return math.prod(found) == math.prod(declared) and (ends <= others or others <= ends)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)


def _brief(value: Any) -> str:
    return " ".join(repr(value).split())[:200]


class Converter:
    """It remembers what it has told, so each notice is given once."""

    def __init__(self, observation: Node, action: Node) -> None:
        self.observation = observation
        self.observation_parts = observation_parts(observation)
        self.choices = [part for part in action_parts(action) if part.leaf.use == "choice"]
        self._action_keys = {key for part in action_parts(action) for key in part.path}
        self.mask_in_observation = has_mask(observation)
        self.notices: list[Notice] = []  # not yet passed on
        self.copied_types = _EXACT_TYPES  # at this step, these need no look before they are copied
        self.sampling = True
        self._told: set[Notice] = set()
        self._steps = 0
        self._ranges: dict[Path, _Range] = {}

    def tell(self, topic: str, problem: str, fix: str) -> None:
        notice = Notice(topic, problem, fix)
        if notice not in self._told:
            self._told.add(notice)
            self.notices.append(notice)

    def take_notices(self) -> list[Notice]:
        notices, self.notices = self.notices, []
        return notices

    def begin_step(self) -> None:
        self._steps += 1
        self.sampling = self._steps < FIRST_SAMPLES or not self._steps % SAMPLE_EVERY
        self.copied_types = _EXACT_TYPES if self.sampling else _REAL_TYPES

    # Observations

    def write(self, observation: Any, mask: Any, out: ObservedArrays) -> None:
        """For one agent, or for a batch as a vector environment gives it."""
        features, pixels, masks = out
        for part in self.observation_parts:
            row = (pixels if part.leaf.use == "image" else features)[..., part.columns]
            self._write_part(part, self.pick(observation, part), row)
        self.check_keys(observation)
        self.write_masks(observation, mask, masks)

    def write_masks(self, observation: Any, mask: Any, masks: np.ndarray) -> None:
        """`mask`, else the observation's own."""
        if masks.size:
            self.write_mask(self.find_mask(observation, mask), masks)
        elif mask is not None:
            self.reject_mask()

    def pick(self, observation: Any, part: ObservationPart) -> Any:
        try:
            return pick(observation, part.path)
        except (LookupError, TypeError, ValueError):
            raise SpaceError(
                f"{part.name} is missing, though the observation space declares it"
            ) from None

    def check_keys(self, value: Any, node: Node | None = None, path: Path = ()) -> None:
        node = node or self.observation
        if not isinstance(node, Branch):
            return
        if hasattr(value, "keys"):
            keys = list(value.keys())
        else:
            keys = list(range(len(value))) if isinstance(value, tuple | list | np.ndarray) else []
        for key in keys:
            if key in node.children:
                if isinstance(child := node.children[key], Branch):
                    self.check_keys(value[key], child, (*path, key))
            elif not (isinstance(value, np.ndarray) and value.dtype.names):
                self.tell(
                    "spaces",
                    f"the policy does not see {spell('observation', (*path, key))}, which the "
                    "observation space does not declare.",
                    "Declare it, or leave it out.",
                )
                return

    def check_shape(
        self, part: ObservationPart, found: tuple[int, ...], batch: tuple[int, ...]
    ) -> None:
        declared = batch + part.leaf.shape
        if found == declared or _squeezed(found) == _squeezed(declared):
            return
        problem = (
            f"{part.name} has shape {found}, but the observation space declares shape "
            f"{part.leaf.shape}"
        )
        if batch:
            problem += f", which is {declared} for its {batch[0]} agents"
        if not is_regrouped(found, declared):
            raise SpaceError(problem)
        self.tell("spaces", f"{problem}, so it is reshaped.", "Return the declared shape.")

    def _write_part(self, part: ObservationPart, value: Any, row: np.ndarray) -> None:
        leaf, use = part.leaf, part.leaf.use
        if use == "one_hot" and row.ndim == leaf.size == 1 and isinstance(value, _WHOLE):
            # One Discrete is common enough to spare it NumPy's overheads.
            index = int(value) - leaf.low.item()
            if 0 <= index < len(row):
                row.fill(0)
                row[index] = 1
                return
        values = as_numbers(value, part.name)
        self.check_shape(part, values.shape, row.shape[:-1])
        values = values.reshape(*row.shape[:-1], leaf.size)
        if use == "numbers":
            if values.dtype not in self.copied_types:
                self.sample(part, values)
        elif use != "image" or values.dtype != np.uint8:
            whole = values.view(np.uint8) if values.dtype == bool else values
            fitting = is_whole_within(whole, *part.limits)
            if not fitting.all():
                verb = "is" if values.size == 1 else "holds"
                raise SpaceError(f"{part.name} {verb} {values[~fitting][0]}, but {part.rule}")
            if use != "image":
                values = whole.astype(np.int64) - part.limits[0]
        if use == "one_hot":
            row.fill(0)
            hot = values + part.starts
            row[hot if row.ndim == 1 else (np.arange(len(row))[:, None], hot)] = 1
        else:
            row[...] = values

    def sample(self, part: ObservationPart, values: np.ndarray) -> None:
        """Tell of a feature that is so large, and varies so little, that float32 blurs it."""
        if values.min() > -LARGE_FEATURE and values.max() < LARGE_FEATURE:
            return
        seen = self._ranges.setdefault(part.path, _Range(part.leaf.size))
        for index in seen.blurred(values.reshape(-1, part.leaf.size))[:1]:
            self.tell(
                "values",
                f"{part.name_of(index)} is so large, and varies so little, that float32 cannot "
                "hold its variation: the policy sees it as nearly constant.",
                "Subtract its offset in the environment.",
            )

    # Masks

    def find_mask(self, observation: Any, mask: Any) -> Any:
        if mask is None and self.mask_in_observation and hasattr(observation, "get"):
            return observation.get(MASK_KEY, None)
        return mask

    def reject_mask(self) -> None:
        """One has come where the rows have no room for it."""
        if self.choices:
            raise SpaceError(
                f"info['{MASK_KEY}'] appeared, though the first reset gave none. "
                "Return a mask from reset() too"
            )
        self.tell(
            "masks",
            f"{MASK} is not used, as the action has no discrete part.",
            "Make the choices Discrete, or leave the mask out.",
        )

    def write_mask(self, mask: Any, out: np.ndarray) -> None:
        """Fill `out`, (logits,) or (n, logits).

        A mask is one flag per logit, or is nested as the action is: the form that Gymnasium's
        `sample` takes. Where it, or a part of it, is None or left out, every action is legal.
        """
        if mask is None:
            out[...] = True
        elif type(mask) is np.ndarray and mask.shape == out.shape and mask.dtype != object:
            out[...] = self._as_flags(as_numbers(mask, MASK), MASK)
        elif out.ndim == 2 and _is_one_for_each(mask, out.shape):
            for own, row in zip(mask, out, strict=True):
                self.write_mask(own, row)
        elif self.choices[0].path and _is_nested(mask):
            for part in self.choices:
                self._write_flags(self._pick_mask(mask, part), [part], out[..., part.logits])
        else:
            self._write_flags(mask, self.choices, out)

    def _pick_mask(self, mask: Any, part: ActionPart) -> Any:
        for key in part.path:
            if isinstance(mask, Mapping):
                stray = [k for k in mask if k not in self._action_keys and str(k)[:1] != "_"]
                if stray and key not in mask:
                    self.tell(
                        "masks",
                        f"{MASK} has the key {stray[0]!r}, which is no part of the action, and "
                        f"none for {spell('action', part.path)}, where all stays legal.",
                        "Use the keys of the action space.",
                    )
                mask = mask.get(key)
            elif isinstance(mask, tuple | list) and isinstance(key, int) and key < len(mask):
                mask = mask[key]
            elif mask is not None:
                raise SpaceError(f"{MASK} is nested, but not as {spell('action', part.path)} is")
        return mask

    def _write_flags(self, mask: Any, parts: list[ActionPart], out: np.ndarray) -> None:
        if mask is None:
            out[...] = True
            return
        batch, heads = out.shape[:-1], [int(n) for part in parts for n in part.leaf.counts]
        pieces = [as_numbers(piece, MASK) for piece in _pieces(mask)]
        if self.fixes_bits(sum(piece.size for piece in pieces), out.shape, parts):
            flags = self._joined(pieces, batch, [1] * len(heads))
            if not np.isin(flags, (0, 1, 2)).all():
                raise SpaceError(f"{MASK} must have 0 or 1 for a fixed bit and 2 for a free one")
            out[...] = np.stack([flags != 1, flags != 0], axis=-1).reshape(out.shape)
        else:
            out[...] = self._as_flags(self._joined(pieces, batch, heads), MASK)

    def fixes_bits(
        self, size: int, shape: tuple[int, ...], parts: list[ActionPart] | None = None
    ) -> bool:
        """Whether a mask has Gymnasium's form for a MultiBinary: 0 or 1 fixes a bit, 2 frees it."""
        bits = all(part.leaf.kind == "multi_binary" for part in parts or self.choices)
        return bits and 2 * size == math.prod(shape)

    def _joined(self, pieces: list[Any], batch: tuple[int, ...], heads: list[int]) -> np.ndarray:
        check_mask_shapes([piece.shape for piece in pieces], batch, heads)
        return np.concatenate([piece.reshape(*batch, -1) for piece in pieces], axis=-1)

    def _as_flags(self, values: np.ndarray, name: str) -> np.ndarray:
        flags = values.astype(bool, copy=False)
        if flags is not values and True in (flags != values).tobytes():
            wrong, rule = misread_flags(values, name)
            if wrong.any():
                verb = "holds" if name == MASK else "is"
                raise SpaceError(f"{name} {verb} {values[wrong][0]}, but {rule}")
            self.tell_of_numbers_as_flags(name)
        return flags

    def tell_of_numbers_as_flags(self, name: str) -> None:
        problem = f"{name} holds other numbers than 0 and 1, and all but 0 count as true."
        if name == MASK:
            self.tell("masks", problem, f"Give {FLAG_RULE}: not indices, logits or probabilities.")
        else:
            self.tell("values", problem, "Return booleans.")

    # Rewards and the ends of episodes

    def reward(self, value: Any) -> float:
        if isinstance(value, _NUMBERS):
            return float(value)
        try:
            return float(as_numbers(value, "the reward").item())
        except ValueError:
            raise SpaceError(f"the reward is {_brief(value)}, but must be one number") from None

    def flag(self, value: Any, name: str) -> bool:
        if isinstance(value, bool | np.bool_):
            return bool(value)
        return bool(self.flags(value, name, 1).item())

    def rewards(self, value: Any, agents: int) -> np.ndarray:
        values = as_numbers(value, "the reward")
        self.check_column(values.shape, "the reward", agents)
        return values.reshape(-1)

    def flags(self, value: Any, name: str, agents: int) -> np.ndarray:
        """(agents,) or, if one stands for all, (1,)."""
        values = as_numbers(self.false_if_empty(value, name), name)
        self.check_column(values.shape, name, agents)
        return self._as_flags(values, name).reshape(-1)

    def false_if_empty(self, value: Any, name: str) -> Any:
        if value is None or (isinstance(value, dict | list | str) and not value):
            self.tell("values", f"{name} is {value!r}, which counts as false.", "Return booleans.")
            return False
        return value

    def check_column(self, shape: tuple[int, ...], name: str, agents: int) -> None:
        if math.prod(shape) == 1 and agents > 1:
            if name == "the reward":
                self.tell(
                    "rewards",
                    f"the reward is one number for {agents} agents, so each of them gets it.",
                    "Return one for each.",
                )
        elif shape != (agents,) and not is_regrouped(shape, (agents,)):
            wanted = f"({agents},), one for each agent" if agents > 1 else "one value"
            raise SpaceError(f"{name} has shape {shape}, but must be {wanted}")

    # Infos

    def entries(self, info: Any, agents: int | None = None) -> dict[str, tuple[Any, Any]]:
        """An info's leaves by the names of their metrics, each with the agents who gave it.

        Those are None for all. `agents` is for the info of a batch.
        """
        found: dict[str, tuple[Any, Any]] = {}
        for name, value, given in leaves_of_info(info, agents):
            if name in found:
                self.tell_of_collision(name)
            found.setdefault(name, (value, given))
        return found

    def metrics(self, info: Any) -> dict[str, float]:
        """The numbers of one agent's info."""
        if not isinstance(info, Mapping) or not info:
            return {}
        return self.numbers({name: value for name, (value, _) in self.entries(info).items()})

    def numbers(self, values: Mapping[str, Any]) -> dict[str, float]:
        """Text and other objects are no metrics, and are passed over."""
        found, arrays = {}, []
        for name, value in values.items():
            if not isinstance(value, _NUMBERS):
                if not (
                    isinstance(value, list | tuple | Real | Decimal) or hasattr(value, "shape")
                ):
                    continue
                try:
                    value = as_numbers(value, name)
                except SpaceError:
                    continue
                if value.size != 1:
                    arrays += [name] if value.size else []
                    continue
                value = value.item()
            if abs(value if isinstance(value, int) else float(value)) <= LARGEST_METRIC:
                found[name] = float(value)
            else:
                self.tell_of_infinite_metric(name)
        self.tell_of_arrays(arrays)
        return found

    def tell_of_arrays(self, names: list[str]) -> None:
        if names:
            self.tell(
                "metrics",
                f"info has arrays, which are not reported: {', '.join(map(repr, names))}.",
                "For a metric, give one number under each key.",
            )

    def tell_of_infinite_metric(self, name: str) -> None:
        self.tell(
            "metrics",
            f"info['{name}'] is not always finite, and its mean leaves those episodes out.",
            "Leave the key out where it has no value.",
        )

    def tell_of_collision(self, name: str) -> None:
        self.tell(
            "metrics",
            f"two metrics have the name '{name}', and only one is reported.",
            "Rename that key of the info.",
        )


class _Range:
    """What has been seen of the large values of each element of one part."""

    def __init__(self, size: int) -> None:
        self.low, self.high = (np.full(size, end, np.longdouble) for end in (np.inf, -np.inf))
        self.samples = np.zeros(size, np.int64)
        self.rounded = np.zeros(size, bool)

    def blurred(self, values: np.ndarray) -> list[int]:
        """Add (n, size) values, and give the elements that float32 blurs."""
        exact = values.astype(np.longdouble)  # float64 would itself round a time in nanoseconds
        large = (abs(exact) >= LARGE_FEATURE) & (abs(exact) <= np.finfo(np.float32).max)
        self.low = np.minimum(self.low, exact.min(0, where=large, initial=np.inf))
        self.high = np.maximum(self.high, exact.max(0, where=large, initial=-np.inf))
        self.samples += large.sum(0)
        self.rounded |= (large & (np.where(large, exact, 0).astype(np.float32) != exact)).any(0)
        spread, size = self.high - self.low, abs(self.high)
        varies = spread > np.minimum(1e-12 * size, 1e-3)  # by more than float64's own rounding
        coarse = spread < FEWEST_LEVELS * np.finfo(np.float32).eps * size
        enough = self.samples >= FEWEST_SAMPLES
        return np.flatnonzero(enough & self.rounded & varies & coarse).tolist()


def check_mask_shapes(
    shapes: list[tuple[int, ...]], batch: tuple[int, ...], heads: list[int]
) -> None:
    """The pieces of a mask, end to end, must have a flag for each choice of each head."""
    agents, logits = math.prod(batch), sum(heads)
    sizes = [math.prod(shape) // agents for shape in shapes]
    if sum(math.prod(shape) for shape in shapes) != agents * logits:
        found = f"shape {shapes[0]}" if batch and len(shapes) == 1 else f"{sum(sizes)} flags"
        raise SpaceError(
            f"{MASK} has {found}, but the action space needs "
            f"{(*batch, logits) if batch else logits}: one for each choice of each discrete "
            "action, not a list of the legal ones"
        )
    # A mask may be cut where one head ends and the next begins, or within heads, but not across.
    cuts, ends = {0, *accumulate(sizes)}, {0, *accumulate(heads)}
    in_order = cuts <= ends or ends <= cuts
    for shape, size in zip(shapes, sizes, strict=True):
        grouped = (len(heads), heads[0]) if len(shapes) == 1 and len(set(heads)) == 1 else (size,)
        in_order &= is_regrouped(shape, batch + grouped)
    if not in_order:
        raise SpaceError(
            f"{MASK} has shape {' and '.join(map(str, shapes))}, but must have "
            f"{(*batch, logits)}, with each discrete action's flags together"
        )


def _is_nested(mask: Any) -> bool:
    if isinstance(mask, Mapping):
        return True
    return isinstance(mask, tuple | list) and not all(np.isscalar(entry) for entry in mask)


def _is_one_for_each(mask: Any, shape: tuple[int, ...]) -> bool:
    """Whether a batch's mask is a sequence of its agents' masks, and not of its heads'."""
    if isinstance(mask, np.ndarray):
        return mask.dtype == object and len(mask) == shape[0]
    if not isinstance(mask, tuple | list) or len(mask) != shape[0]:
        return False
    return all(
        sum(math.prod(np.shape(piece)) for piece in _pieces(own)) == shape[1]
        and (_is_nested(own) or np.ndim(own) == 1)
        for own in mask
    )


def _pieces(mask: Any) -> Iterator[Any]:
    if not _is_nested(mask):
        yield mask
        return
    if isinstance(mask, Mapping):
        by_choice = all(isinstance(key, _WHOLE) for key in mask)
        mask = [mask[key] for key in (sorted(mask) if by_choice else mask)]
    for entry in mask:
        yield from _pieces(entry)
