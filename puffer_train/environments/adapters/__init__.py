"""One adapter for each library's kind of environment."""

from typing import Any

from puffer_train.core.errors import UsageError
from puffer_train.environments.adapters.base import Adapter
from puffer_train.environments.adapters.gym import BATCH_ADVICE, GymAdapter, VectorAdapter
from puffer_train.environments.adapters.puffer import PufferAdapter
from puffer_train.environments.adapters.zoo import ParallelAdapter, TurnAdapter
from puffer_train.environments.wrappers import find_attribute, is_a, layers

__all__ = ["Adapter", "adapt"]


def adapt(env: Any) -> Adapter:
    if is_a(env, "AECEnv"):
        return TurnAdapter(env)
    if is_a(env, "ParallelEnv"):
        return ParallelAdapter(env)
    if is_a(env, "PufferEnv"):
        return PufferAdapter(env)
    if is_a(env, "PettingZooPufferEnv"):
        raise UsageError(
            "a PettingZooPufferEnv is not needed here. Return the PettingZoo environment that it "
            "wraps, which is its attribute `env`."
        )
    if all(find_attribute(env, name) is not None for name in ("driver_env", "async_reset")):
        raise UsageError(
            f"PufferLib's {type(env).__name__} is not needed here, as copies and workers are made "
            "for you. Name the callable that you gave to pufferlib.vector.make, or the Gymnasium "
            "or PettingZoo environment that it wraps, and set vec.total_agents."
        )
    if hasattr(env, "reset") and hasattr(env, "step"):
        *_, core = layers(env)  # Gymnasium 0.29's wrappers give a single Env `num_envs` too
        if getattr(core, "num_envs", None) is not None or is_a(core, "EnvPoolMixin"):
            for name in ("observation_space", "action_space"):
                if find_attribute(env, f"single_{name}") is None and not hasattr(env, name):
                    raise UsageError(f"{type(core).__name__} declares no {name}. {BATCH_ADVICE}.")
            return VectorAdapter(env)
        if hasattr(env, "observation_space") and hasattr(env, "action_space"):
            return GymAdapter(env)
    raise UsageError(
        f"{env!r:.80} is not an environment. Return a Gymnasium Env or VectorEnv with its "
        "observation_space and action_space, a PettingZoo environment, or a PufferEnv."
    )
