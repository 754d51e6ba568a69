"""The space of a simulator that declares none."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np


def space_of(observations: Any) -> gymnasium.Space[Any]:
    """One world's, from a batch in any library's arrays."""
    if isinstance(observations, Mapping):
        return gymnasium.spaces.Dict({key: space_of(x) for key, x in observations.items()})
    if str(observations.dtype).endswith("uint8"):
        return gymnasium.spaces.Box(0, 255, observations.shape[1:], np.uint8)
    return gymnasium.spaces.Box(-np.inf, np.inf, observations.shape[1:])
