"""The forms that an info takes, for one agent or a batch, and the values that lie in it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from puffer_train.core.spaces.description import MASK_KEY

DEEPEST_INFO = 8  # an info may contain itself
# The keys of an info that libraries use for other things than metrics.
_NOT_METRICS = frozenset((MASK_KEY, "final_obs", "final_observation", "terminal_observation"))


def is_listed(value: Any) -> bool:
    """Whether it holds its members' values one by one, and not as one array of numbers."""
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)


def is_one_each(value: Any, agents: int | None) -> bool:
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
    return tuple(shape[:1]) == (agents,)


def as_columns(infos: Any) -> dict[Any, Any]:
    """A batch's list of infos in Gymnasium's form: an array for each key, and who gave it."""
    columns: dict[Any, Any] = {}
    for row, info in enumerate(infos):
        for key, value in info.items() if isinstance(info, Mapping) else ():
            if key not in columns:
                columns[key] = np.full(len(infos), None, object)
                columns[f"_{key}"] = np.zeros(len(infos), bool)
            columns[key][row], columns[f"_{key}"][row] = value, True
    return columns


def leaves_of_info(
    value: Any, agents: int | None, path: tuple[str, ...] = (), given: Any = None
) -> Iterator[tuple[str, Any, Any]]:
    if is_listed(value) and is_one_each(value, agents):
        value = as_columns(value) or value
    if not isinstance(value, Mapping):
        if path:
            yield "/".join(path), value, given
    elif len(path) < DEEPEST_INFO:
        for key, child in value.items():
            groups = key == "observations" and isinstance(child, Mapping)  # as Isaac Lab has them
            if not (key in _NOT_METRICS or groups or (agents and str(key).startswith("_"))):
                who = value.get(f"_{key}", given) if agents else None
                yield from leaves_of_info(child, agents, (*path, str(key)), who)
