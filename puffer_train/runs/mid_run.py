"""Which settings may change while a run goes on, and which values a checkpoint can keep."""

import json
from collections.abc import Mapping
from typing import Any

from puffer_train.backend import settings
from puffer_train.config import Config
from puffer_train.config.config import entries_of, respelt
from puffer_train.config.sections import KEYS
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note

_SCHEDULE = ("total_timesteps", "anneal_lr", "min_lr_ratio", "prio_beta0")
CHANGEABLE = sorted({f"train.{key}" for key in (*settings.NAMES, *_SCHEDULE)} & KEYS.keys())


def checked_change(config: Config, key: str, value: Any) -> tuple[str, Config]:
    """The key in our own spelling, and the config with its new value."""
    (entry,) = respelt(entries_of({key: value}), config.base.env_name)
    changed = config.layered([entry])
    if entry.section != "env" and entry.name not in CHANGEABLE:
        raise UsageError(
            f"{entry.name} cannot change while a run goes on. These can: env.KEY, "
            f"{', '.join(CHANGEABLE)}."
        )
    if not storable({entry.name: changed[entry.name]}):
        note(f"A checkpoint cannot hold a {type(value).__name__}: set {key} again after a resume.")
    return entry.name, changed


def storable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without the [env] values that are Python objects."""
    return {key: value for key, value in values.items() if _is_json(value)}


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True
