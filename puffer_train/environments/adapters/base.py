"""What every kind of Python environment is brought to."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import ObservedArrays, SpaceError, Spaces
from puffer_train.core.spaces.observations import MASK_KEY
from puffer_train.environments.buffers import Buffers

MASK_METHOD = "action_masks"
LARGEST_METRIC = 1e300  # so that sums stay finite. NaN fails the comparison too


class Adapter(ABC):
    """One instance of an environment, and its agents' rows of the buffers.

    Before each `step` the rewards and endings are cleared. An episode that ends is followed by the
    next without being asked.
    """

    kind: str  # for messages
    agents = 1
    batched = False  # `step` takes the flat action rows, not a list of decoded actions
    turn_based = False
    always_acting = False

    def __init__(self, env: Any) -> None:
        self.env = env
        self.last_infos: dict[int, Any] = {}  # by row, for the episodes that have just ended
        self.has_masks = False

    @abstractmethod
    def own_spaces(self) -> tuple[Any, Any]:
        """One agent's observation space and action space."""

    @abstractmethod
    def reset(self, seed: int | None) -> None:
        """Start new episodes, and find out `has_masks`. It may come before `attach`."""

    @abstractmethod
    def publish(self) -> None:
        """Write what `reset` gave."""

    @abstractmethod
    def step(self, actions: Any) -> None: ...

    def restart(self, rows: np.ndarray) -> None:
        """Start new episodes for the flagged agents, and for all who share their world."""
        self.reset(None)
        self.publish()

    def cut_off(self, rows: np.ndarray) -> None:
        """End the flagged agents' episodes as a time limit would, and their whole world's."""
        out = self.out
        out.truncate(out.acting & (out.endings == 0))
        self.restart(rows)

    def describe(self) -> Spaces:
        return Spaces.from_gymnasium(*self.own_spaces(), masked=self.has_masks)

    def attach(self, spaces: Spaces, out: Buffers) -> None:
        self.spaces, self.out = spaces, out

    def write(self, observation: Any, mask: Any, rows: ObservedArrays) -> None:
        if mask is not None and not self.spaces.layout.masked and self.spaces.layout.heads:
            raise SpaceError(
                f"info['{MASK_KEY}'] appeared, though the first reset gave none. "
                "Return a mask from reset() too"
            )
        self.spaces.write(observation, mask, rows)


def mask_in(info: Any) -> Any:
    return info.get(MASK_KEY) if isinstance(info, Mapping) else None


def checked_reset(outcome: Any) -> tuple[Any, Any]:
    if not (isinstance(outcome, tuple) and len(outcome) == 2 and isinstance(outcome[1], Mapping)):
        raise UsageError(
            "reset() must return (observation, info), with a dict as the info. For the old Gym "
            "interface, wrap the environment in Shimmy's GymV21CompatibilityV0."
        )
    return outcome


def checked_step(outcome: Any) -> Any:
    if len(outcome) != 5:
        raise SpaceError(
            f"step() returned {len(outcome)} values in place of "
            "(observation, reward, terminated, truncated, info)"
        )
    return outcome


def as_reward(reward: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise SpaceError(f"the reward is {reward!r:.200}, but must be one number") from None


def metrics_in(info: Any) -> dict[str, float]:
    """The finite numbers of an episode's last info."""
    if not isinstance(info, Mapping):
        return {}
    return {
        str(key): float(value)
        for key, value in info.items()
        if isinstance(value, int | float | np.integer | np.floating | np.bool_)
        and abs(value if isinstance(value, int) else float(value)) <= LARGEST_METRIC
    }
