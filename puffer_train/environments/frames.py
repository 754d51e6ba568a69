"""A Python environment's picture, or why it has none."""

import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.environments.shard import RAISED, users_traceback
from puffer_train.environments.wrappers import layers
from puffer_train.render import as_rgb

_DISPLAY_ADVICE = (
    "With no display, set MUJOCO_GL=egl or MUJOCO_GL=osmesa for MuJoCo, or run under xvfb-run."
)


def frame_of(env: Any, name: str, use: str, tell: Callable[[str], None] = note) -> np.ndarray:
    """`use` is what it cannot be without one, such as "played"."""
    if _would_abort_in_mujoco(env):
        raise UsageError(f"{name} cannot render: GLFW finds no display. {_DISPLAY_ADVICE}")
    try:
        picture = env.render()
    except NotImplementedError:
        picture = None
    except RAISED as error:
        raise UsageError(
            f"{name} cannot render:\n{users_traceback(error)}\n{_DISPLAY_ADVICE}"
        ) from error
    if picture is None or isinstance(picture, str):
        raise UsageError(
            f"{name} gives no picture, so it cannot be {use}. With render_mode "
            "'rgb_array', render() must return a (height, width, 3) array of uint8."
        )
    return as_rgb(picture, tell)


def _would_abort_in_mujoco(env: Any) -> bool:
    """MuJoCo draws through GLFW unless told otherwise, and goes on when that has failed."""
    glfw = sys.modules.get("glfw")
    if glfw is None or os.environ.get("MUJOCO_GL", "glfw") != "glfw":
        return False
    *_, core = layers(env)
    *_, core = layers(getattr(core, "envs", [core])[0])
    kinds = {type(value).__name__ for value in getattr(core, "__dict__", {}).values()}
    with warnings.catch_warnings(action="ignore"):
        return "MjModel" in kinds and not glfw.init()
