"""What every kind of Python environment is brought to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import SpaceError, Spaces
from puffer_train.core.spaces.description import MASK_KEY
from puffer_train.core.spaces.values import Converter
from puffer_train.core.teams import Team
from puffer_train.environments.buffers import StepArrays
from puffer_train.environments.episode_sums import EpisodeSums
from puffer_train.environments.wrappers import (
    find_attribute,
    has_attribute,
    is_a,
    layers,
    owner_of,
)

MASK_METHOD = "action_masks"
_MASK_LOOKALIKES = ("action_masks", "legal_actions", "legal_moves", "valid_actions")


class Adapter(ABC):
    """One copy of an environment, and its agents' rows of the buffers.

    Before each `step` the rewards and endings are cleared. An episode that ends is followed by the
    next without being asked.
    """

    kind: str  # for messages
    agents = 1
    batched = False  # `step` takes the flat action rows, not a list of decoded actions
    turn_based = False
    always_acting = False
    by_team = False  # as in `EnvOptions`
    interface_advice = "For the old Gym interface, wrap it in Shimmy's GymV21CompatibilityV0"

    def __init__(self, env: Any) -> None:
        self.env = env
        self.metrics: dict[int, dict[str, float]] = {}  # by row, of episodes that have just ended
        self.sums: EpisodeSums | None = None  # takes every step's info
        self.has_masks, self.is_atari = False, _is_atari(env)
        self.mask_method: Callable[[], Any] | None = None
        with suppress(AttributeError):  # a property may need a reset first
            method = find_attribute(env, MASK_METHOD)
            self.mask_method = method if callable(method) else None
        self._takes_seed = True
        self._first_keys: set[Any] = set()  # of the info of the first reset

    @abstractmethod
    def own_spaces(self) -> tuple[Any, Any]:
        """One agent's observation space and action space."""

    def reset(self, seed: int | None) -> None:
        """Start new episodes, and find out `has_masks`. It may come before `attach`."""
        self.first = _, info = self.read_reset(self.seeded_reset(seed))
        self.look_for_masks([info])

    @abstractmethod
    def publish(self) -> None:
        """Write what `reset` gave."""

    @abstractmethod
    def step(self, actions: Any) -> None: ...

    def restart(self, rows: np.ndarray) -> None:
        """Start new episodes for the flagged agents, and for all who share their world.

        A member of a batch that cannot be reset alone plays on, in what counts as a new episode.
        """
        if not self.batched or rows.all():
            self.reset(None)
            self.publish()

    def truncate(self, rows: np.ndarray) -> None:
        """End the flagged agents' episodes as a time limit would, and their whole world's."""
        out = self.out
        out.truncate(rows if self.batched else out.acting & (out.endings == 0))
        self.restart(rows)

    @property
    def teams(self) -> tuple[Team, ...]:
        return ()

    def describe(self) -> Spaces:
        return Spaces.from_gymnasium(*self.own_spaces(), masked=self.has_masks)

    def describe_whole(self) -> Spaces:
        return Spaces.from_gymnasium(*self.own_spaces(), masked=self.has_masks, whole=True)

    def attach(
        self, spaces: Spaces, out: StepArrays, converter: Converter, logs: list[dict[str, float]]
    ) -> None:
        """`logs` takes the metrics that belong to no one episode."""
        self.spaces, self.out, self.converter, self.logs = spaces, out, converter, logs

    def review(self, spaces: Spaces, converter: Converter) -> None:
        """Tell of what can be seen before any step."""
        env, tell = self.env, converter.tell
        for notice in spaces.notices:
            tell(*notice)
        if not self._takes_seed:
            tell(
                "seeding",
                "reset() takes no seed, so --seed may not decide its episodes.",
                "Declare reset(self, *, seed=None, options=None), and seed its generator there.",
            )
        if find_attribute(env, "update_running_mean", True) and has_attribute(env, "obs_rms"):
            tell(
                "wrappers",
                "NormalizeObservation's statistics are not saved, so eval, --resume and Agent.act "
                "will show the policy other numbers than it learned on.",
                "Remove the wrapper, and let policy.normalize_observations do its work.",
            )
        if has_attribute(env, "return_rms"):
            tell(
                "wrappers",
                "NormalizeReward's statistics are not saved, and the returns that are reported "
                "are those that it has scaled.",
                "Remove the wrapper, and let train.normalize_rewards do its work.",
            )
        if converter.choices and not (self.has_masks or converter.mask_in_observation):
            unread = [f"info['{key}']" for key in _MASK_LOOKALIKES if key in self._first_keys]
            names = (MASK_KEY, *_MASK_LOOKALIKES)
            unread += [f"the attribute {key}" for key in names if owner_of(env, key) is not None]
            unread += [p.name for p in spaces.observation_parts if {*p.path} & {*names}]
            for name in unread[:1]:
                tell(
                    "masks",
                    f"{name} is not read, so every action counts as legal.",
                    f"Give a flag for each choice as info['{MASK_KEY}'], or from a method "
                    f"{MASK_METHOD}().",
                )

    def sampled_spaces(self) -> list[Any]:
        """Those that the environment may draw from, as for a random opponent."""
        names = ("action_space", "observation_space")
        return [getattr(layer, name, None) for layer in layers(self.env) for name in names]

    def seed_spaces(self, seed: int) -> None:
        spaces = {id(x): x for x in self.sampled_spaces() if isinstance(x, gymnasium.Space)}
        for number, space in enumerate(spaces.values(), 1):
            with suppress(NotImplementedError):
                space.seed(seed + (number << 32))

    def seeded_reset(self, seed: int | None) -> Any:
        if self._takes_seed:
            try:
                return self.env.reset(seed=seed)
            except TypeError as error:
                if not _refuses_keyword(error):
                    raise
            self._takes_seed = False
            if seed is not None and callable(set_seed := find_attribute(self.env, "seed")):
                set_seed(seed)
        try:
            return self.env.reset()
        except TypeError as error:
            if not _refuses_keyword(error):
                raise
            raise UsageError(
                f"{error}, which its wrapper passes on. Declare reset(self, *, seed=None, "
                "options=None), and return (observation, info)."
            ) from None

    def read_reset(self, outcome: Any) -> tuple[Any, Mapping[Any, Any]]:
        try:
            if isinstance(outcome, tuple) and len(outcome) == 2:
                return outcome[0], self.read_info(outcome[1])
        except SpaceError:
            pass
        raise UsageError(
            "reset() must return (observation, info), with a dict as the info. "
            f"{self.interface_advice}."
        )

    def read_step(self, outcome: Any) -> tuple[Any, Any, Any, Any, Mapping[Any, Any]]:
        count = len(outcome) if isinstance(outcome, tuple | list) else None
        if count != 5:
            raise SpaceError(
                f"step() returned {f'{count} values' if count else f'{outcome!r:.80}'} in place of "
                f"(observation, reward, terminated, truncated, info). {self.interface_advice}"
            )
        observation, reward, terminated, truncated, info = outcome
        return observation, reward, terminated, truncated, self.read_info(info)

    def read_info(self, info: Any) -> Mapping[Any, Any]:
        if isinstance(info, dict | Mapping):
            return info
        if info is None or (isinstance(info, list | tuple | str) and not info):
            return {}
        raise SpaceError(f"step() returned the info {info!r:.80}, but it must be a dict")

    def look_for_masks(self, infos: Any) -> None:
        """`infos` are those of a reset."""
        infos = [self.read_info(info) for info in infos]
        self._first_keys.update(*infos)
        given = any(info.get(MASK_KEY) is not None for info in infos)
        self.has_masks = given or self.mask_method is not None

    def mask(self, info: Mapping[Any, Any]) -> Any:
        mask = info.get(MASK_KEY)
        return self.mask_method() if mask is None and self.mask_method is not None else mask

    def write_lives(self, info: Mapping[Any, Any]) -> None:
        """An Atari game's, from the info that came with the current observations."""
        self.out.lives[:] = info.get("lives", 0)


def _is_atari(env: Any) -> bool:
    modules = (base.__module__ for layer in layers(env) for base in type(layer).__mro__)
    return any(module.startswith("ale_py.") for module in modules) or any(
        type(layer).__name__.startswith("Atari") and is_a(layer, "EnvPoolMixin")
        for layer in layers(env)
    )


def tell_of_missing_final_observation(converter: Converter) -> None:
    converter.tell(
        "episodes",
        "there is no final observation at a time limit, so the value of the observation before it "
        "stands in.",
        "Where its library allows, give one: a batch does so as info['final_obs'].",
    )


def _refuses_keyword(error: TypeError) -> bool:
    return any(
        f"reset() got an unexpected keyword argument '{name}'" in str(error)
        for name in ("seed", "options")
    )
