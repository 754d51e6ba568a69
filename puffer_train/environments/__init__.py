"""Environments, native and Python, behind one interface (base.py).

Worker processes import this package, so importing it must not import torch.
"""

from typing import TYPE_CHECKING, Any

from puffer_train.environments.names import is_native_name

if TYPE_CHECKING:
    from puffer_train.environments.base import Environment, Opening


def open_environment(source: Any, opening: "Opening") -> "Environment":
    """`source` is a name, a callable that makes a Python environment, or a ready one."""
    if isinstance(source, str) and is_native_name(source):
        from puffer_train.environments.native import NativeEnvironment

        return NativeEnvironment(source, opening)
    from puffer_train.environments.python.opening import open_python_environment

    return open_python_environment(source, opening)
