"""rsl_rl's `VecEnv`, as Isaac Lab, mjlab, Genesis and legged_gym give it."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch

from puffer_train.core.spaces import SpaceError
from puffer_train.environments.bridges.spaces import space_of
from puffer_train.environments.wrappers import find_attribute


class RslRlVector:
    """An observation is a Dict of groups, in every version. The actor's is `policy`."""

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs = env, env.num_envs
        self.metadata = {"autoreset_mode": "SameStep"}
        self.single_action_space = gymnasium.spaces.Box(-np.inf, np.inf, (env.num_actions,))
        self._latest: dict[str, Any] = {}

    @property
    def single_observation_space(self) -> gymnasium.Space[Any]:
        return space_of(self._latest or self._observe())

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Its interface has no reset, so one that lacks it plays on."""
        for name, arguments in (("seed", [seed] * (seed is not None)), ("reset", [])):
            method = getattr(self.env, name, None)
            if callable(method) and (arguments or name == "reset"):
                method(*arguments)
        return self._observe(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        outcome = self.env.step(actions)
        if not isinstance(outcome, tuple) or len(outcome) not in (4, 5):
            raise SpaceError("step() must return (observations, rewards, dones, extras)")
        observations, *privileged, rewards, dones, extras = outcome
        self._latest = _groups(observations, extras, *privileged)
        dones = dones.bool()
        truncated = dones & extras["time_outs"].bool() if "time_outs" in extras else dones & False
        # Version 1 logs under `episode`. A name may begin with a slash, and an array is averaged.
        logged = {**extras.get("episode", {}), **extras.get("log", {})}
        info = {
            name.lstrip("/"): x.float().mean() if torch.is_tensor(x) and x.numel() > 1 else x
            for name, x in logged.items()
        }
        if "final_obs" in extras:
            info["final_obs"] = _groups(extras["final_obs"], {})
        return self._latest, rewards, dones & ~truncated, truncated, info

    def render(self) -> Any:
        render = find_attribute(self.env, "render")
        return render() if callable(render) else None

    def close(self) -> None:
        if callable(close := getattr(self.env, "close", None)):
            close()

    def _observe(self) -> dict[str, Any]:
        given = self.env.get_observations()
        observations, extras = given if isinstance(given, tuple) else (given, {})
        privileged = getattr(self.env, "get_privileged_observations", lambda: None)()
        self._latest = _groups(observations, extras, privileged)
        return self._latest


def _groups(observations: Any, extras: Mapping[str, Any], privileged: Any = None) -> dict[str, Any]:
    """Version 3 and later give a TensorDict, 2 a tensor and extras, and 1 two tensors."""
    if not torch.is_tensor(observations):
        return {key: x if torch.is_tensor(x) else _groups(x, {}) for key, x in observations.items()}
    others = {} if privileged is None else {"critic": privileged}
    return {**extras.get("observations", {}), **others, "policy": observations}
