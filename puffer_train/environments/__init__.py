"""Environments, native and Python, behind one interface.

Worker processes import this package, so importing it must not import torch.
"""

from typing import TYPE_CHECKING, Any

from puffer_train.core import paths
from puffer_train.core.ocean import names_a_folder
from puffer_train.core.registries import is_registered
from puffer_train.games.naming import is_python_game

if TYPE_CHECKING:
    from puffer_train.core.environment import Environment, EnvOptions

GYM = "gym:"


def bundled_names() -> list[str]:
    return list(paths.bundled_games())


def is_native(source: Any) -> bool:
    """Whether it is a compiled game, before it is open."""
    if isinstance(source, str):
        if source.endswith(".h") or source.removeprefix("puffer_") in bundled_names():
            return True
        if source.startswith(GYM) or is_registered(source):
            return False
        if names_a_folder(source):
            return True
    return is_python_game(source)


def is_ready(source: Any) -> bool:
    """Whether it is an environment itself, and not a way to make one."""
    return not isinstance(source, str | type) and hasattr(source, "step")


def names_user_code(name: str) -> bool:
    """Whether opening it would import or compile something that the name itself chooses."""
    if is_registered(name):
        return False
    return name.endswith(".h") or ":" in name.removeprefix(GYM) or names_a_folder(name)


def open_environment(source: Any, env_options: "EnvOptions") -> "Environment":
    """`source` is a name, a callable that makes a Python environment, or a ready one."""
    if names_a_folder(source):
        from puffer_train.games.ocean.environment import OceanEnvironment

        return OceanEnvironment(source, env_options)
    if is_native(source):
        from puffer_train.games.environment import open_game

        return open_game(source, env_options)
    from puffer_train.environments.placement import note_another_size, open_python_environment

    environment = open_python_environment(source, env_options)
    if env_options.episodes is None:  # an evaluation chooses its own size
        note_another_size(environment, env_options)
    return environment
