"""The environments that go by a library's prefix and their name in its registry."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from puffer_train.backend.quotas import default_threads
from puffer_train.core import extras
from puffer_train.core.errors import UsageError, did_you_mean


def registered_factory(name: str) -> Callable[..., Any]:
    """For `LIBRARY:NAME`. It takes the [env] keys, and `num_envs` where the library does."""
    library, _, own = name.partition(":")
    return {"atari": _atari, "brax": _brax, "envpool": _envpool, "gymnax": _gymnax}[library](own)


def _find(library: str, name: str, known: Iterable[str]) -> str:
    """Without regard to case or underscores."""
    plain = {re.sub("_", "", one).lower(): one for one in known}
    if (wanted := re.sub("_", "", name).lower()) not in plain:
        advice = (
            did_you_mean(wanted, plain, plain) or f" It has {', '.join([*plain.values()][:20])}."
        )
        raise UsageError(f"{library} has no environment '{name}'.{advice}")
    return plain[wanted]


def _check_keywords(name: str, given: Iterable[str], known: Iterable[str]) -> None:
    for key in set(given) - (taken := set(known) - {"self", "kwargs"}):
        advice = did_you_mean(key, taken) or f" It has {', '.join(sorted(taken))}."
        raise UsageError(f"{name} has no parameter '{key}'.{advice}")


def _brax(name: str) -> Callable[..., Any]:
    envs = extras.require("brax.envs", extra="brax", purpose="brax:NAME")
    name = _find("Brax", name, envs._envs)

    def make(**keywords: Any) -> Any:
        own = inspect.signature(envs._envs[name]).parameters
        _check_keywords(
            f"brax:{name}", keywords, [*own, "episode_length", "action_repeat", "debug"]
        )
        return envs.create(name, **keywords)

    return make


def _gymnax(name: str) -> Callable[..., Any]:
    gymnax = extras.require("gymnax", extra="gymnax", purpose="gymnax:NAME")
    name = _find("gymnax", name, gymnax.registered_envs)

    def make(**keywords: Any) -> Any:
        env, params = gymnax.make(name)
        fields = [field.name for field in dataclasses.fields(params)]
        own = inspect.signature(type(env)).parameters
        _check_keywords(f"gymnax:{name}", keywords, [*fields, *own])
        env, params = gymnax.make(name, **{k: x for k, x in keywords.items() if k in own})
        return env, params.replace(**{k: x for k, x in keywords.items() if k not in own})

    return make


def _atari(name: str) -> Callable[..., Any]:
    try:
        import ale_py as ale
    except ModuleNotFoundError:  # it is under the GPL, so no extra of ours brings it
        raise UsageError("atari:NAME needs ale_py. Run: pip install ale-py") from None
    game = _find("ALE", name, ale.roms.get_all_rom_ids())

    class Atari(ale.AtariVectorEnv):
        """It pays the game's own points. `train.reward_clip` clips those that are learned from."""

        _is_stepping = False

        def begin_step(self, actions: Any) -> None:
            """Its threads step, until `step` is called with the same actions for the outcome."""
            self.send(actions)
            self._is_stepping = True

        def step(self, actions: Any) -> Any:
            if not self._is_stepping:
                self.send(actions)
            self._is_stepping = False
            self._seen, *_ = outcome = self.recv()
            return outcome

        def reset(self, **keywords: Any) -> Any:
            if self._is_stepping:  # ALE would answer with that step
                self.step(None)
            self._seen, _ = outcome = super().reset(**keywords)
            return outcome

        def render(self) -> np.ndarray:
            """The newest frame as the agent sees it: the vector keeps no other."""
            return np.array(self._seen[0, -1])

    def make(num_envs: int, **keywords: Any) -> Any:
        _check_keywords(f"atari:{name}", keywords, inspect.signature(ale.AtariVectorEnv).parameters)
        usual = {"reward_clipping": False, "num_threads": min(default_threads(), num_envs)}
        env = Atari(game, num_envs, **usual | keywords)
        env.metadata = env.metadata | {"render_fps": 60 / keywords.get("frameskip", 4)}
        return env

    return make


def _envpool(name: str) -> Callable[..., Any]:
    envpool = extras.require("envpool", extra="envpool", purpose="envpool:NAME")
    name = _find("EnvPool", name, envpool.list_all_envs())

    def make(num_envs: int, render_mode: str | None = None, **keywords: Any) -> Any:
        _check_keywords(f"envpool:{name}", keywords, envpool.make_spec(name).config._fields)
        keywords = {"num_threads": min(default_threads(), num_envs)} | keywords
        keywords |= {"render_mode": render_mode} if render_mode else {}
        return SeededPool(partial(envpool.make_gymnasium, name, num_envs=num_envs, **keywords))

    return make


class SeededPool:
    """EnvPool takes its seed when it is made, so a reset with a seed makes the pool anew."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self._make, self.env = make, make()
        self.num_envs, self.metadata = len(self.env), {"autoreset_mode": "NextStep"}
        self.single_observation_space = self.env.observation_space
        self.single_action_space = self.env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.env.close()
            self.env = self._make(seed=seed)
        observations, info = self.env.reset()
        return observations, _without_bookkeeping(info)

    def step(self, actions: Any) -> tuple[Any, ...]:
        *outcome, info = self.env.step(actions)
        return *outcome, _without_bookkeeping(info)

    def render(self) -> Any:
        return self.env.render(env_ids=[0])[0]

    def close(self) -> None:
        self.env.close()


def _without_bookkeeping(info: dict[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in info.items() if key not in ("env_id", "players", "elapsed_step")}
