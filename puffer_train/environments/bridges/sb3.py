"""Stable-Baselines3's `VecEnv`."""

from typing import Any

import numpy as np

from puffer_train.environments.adapters.base import MASK_METHOD

_FINAL, _TRUNCATED = "terminal_observation", "TimeLimit.truncated"


class Sb3Vector:
    def __init__(self, env: Any) -> None:
        self.env, self.num_envs = env, env.num_envs
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.metadata = {**(getattr(env, "metadata", None) or {}), "autoreset_mode": "SameStep"}
        if env.has_attr(MASK_METHOD):
            setattr(self, MASK_METHOD, lambda: np.stack(env.env_method(MASK_METHOD)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            self.env.seed(seed)
        return self.env.reset(), list(self.env.unwrapped.reset_infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, list[dict[str, Any]]]:
        observations, rewards, dones, infos = self.env.step(actions)
        truncated = dones & np.array([bool(info.get(_TRUNCATED)) for info in infos])
        renamed = []
        for number, info in enumerate(infos):
            own = {key: x for key, x in info.items() if key not in (_FINAL, _TRUNCATED)}
            if dones[number]:  # its info is the old episode's, and its observation the new one's
                own = {**self.env.unwrapped.reset_infos[number], "final_info": own}
                own |= {"final_obs": info[_FINAL]} if _FINAL in info else {}
            renamed.append(own)
        return observations, rewards, dones & ~truncated, truncated, renamed

    def set_attr(self, name: str, values: list[Any]) -> None:
        self.env.env_method("set_wrapper_attr", name, values[0])

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        found = self.env.get_attr(name)
        return list(self.env.env_method(name, *args, **kwargs) if callable(found[0]) else found)

    def render(self) -> Any:
        return self.env.get_images()[0]

    def close(self) -> None:
        self.env.close()
