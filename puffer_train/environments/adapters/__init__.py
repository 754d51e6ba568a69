"""One adapter for each library's kind of environment."""

from typing import Any

from puffer_train.core.errors import UsageError
from puffer_train.environments.adapters.base import Adapter
from puffer_train.environments.adapters.gym import GymAdapter, VectorAdapter
from puffer_train.environments.adapters.puffer import PufferAdapter
from puffer_train.environments.adapters.zoo import ParallelAdapter, TurnAdapter
from puffer_train.environments.wrappers import is_a, layers

__all__ = ["Adapter", "adapt"]


def adapt(env: Any) -> Adapter:
    if is_a(env, "AECEnv"):
        return TurnAdapter(env)
    if is_a(env, "ParallelEnv"):
        return ParallelAdapter(env)
    if is_a(env, "PufferEnv"):
        return PufferAdapter(env)
    has_methods = hasattr(env, "reset") and hasattr(env, "step")
    *_, core = (env, *layers(env))  # Gymnasium 0.29's wrappers give a single Env `num_envs` too
    if has_methods and getattr(core, "num_envs", None) is not None:
        return VectorAdapter(env)
    if has_methods and hasattr(env, "observation_space") and hasattr(env, "action_space"):
        return GymAdapter(env)
    raise UsageError(
        f"{env!r:.80} is not an environment. Return a Gymnasium Env or VectorEnv with its "
        "observation_space and action_space, a PettingZoo environment, or a PufferEnv."
    )
