"""Environments, native and Python, behind one interface.

Worker processes import this package, so importing it must not import torch.
"""

from typing import TYPE_CHECKING, Any

from puffer_train.environments.recipe import is_native

if TYPE_CHECKING:
    from puffer_train.core.environment import Environment, EnvOptions


def open_environment(source: Any, env_options: "EnvOptions") -> "Environment":
    """`source` is a name, a callable that makes a Python environment, or a ready one."""
    if is_native(source):
        from puffer_train.games.environment import NativeEnvironment

        return NativeEnvironment(source, env_options)
    from puffer_train.environments.placement import note_another_size, open_python_environment

    environment = open_python_environment(source, env_options)
    if env_options.episodes is None:  # an evaluation chooses its own size
        note_another_size(environment, env_options)
    return environment
