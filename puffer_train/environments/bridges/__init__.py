"""Other libraries' batches, each behind the interface of a Gymnasium vector."""

import os
import sys
from typing import Any, NamedTuple

from puffer_train.environments.wrappers import is_a

_IN_JAX = {"brax", "gymnax", "mujoco_playground"}


class BatchRequest(NamedTuple):
    """What a run asks of a simulator that leaves its size and place to its user."""

    worlds: int
    device: str


def spare_the_gpu() -> None:
    """JAX would take three quarters of its memory at its first array."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def may_be_in_jax() -> bool:
    return not _IN_JAX.isdisjoint(sys.modules)


def bridged(env: Any, batch: BatchRequest) -> Any:
    """`env` itself, unless it is one of theirs."""
    made = env[0] if isinstance(env, tuple) and len(env) == 2 else env
    libraries = {base.__module__.partition(".")[0] for base in type(made).__mro__}
    if "gymnax" in libraries and hasattr(made, "default_params"):
        from puffer_train.environments.bridges.gymnax import GymnaxWorlds

        return GymnaxWorlds(made, made.default_params if made is env else env[1], batch)
    if libraries & {"brax", "mujoco_playground"} and hasattr(env, "action_size"):
        from puffer_train.environments.bridges.brax import BraxWorlds

        return BraxWorlds(env, batch)
    if is_a(env, "VecEnv") and hasattr(env, "step_async"):
        from puffer_train.environments.bridges.sb3 import Sb3Vector

        return Sb3Vector(env)
    is_gymnasiums = is_a(env, "Env") or is_a(env, "VectorEnv") or "single_action_space" in dir(env)
    if {"get_observations", "num_actions"} <= {*dir(env)} and not is_gymnasiums:
        from puffer_train.environments.bridges.rsl_rl import RslRlVector

        return RslRlVector(env)
    return env
