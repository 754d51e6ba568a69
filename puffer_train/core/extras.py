"""Optional libraries, imported when used."""

import importlib
from types import ModuleType

from puffer_train.core.errors import UsageError


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{purpose} needs {error.name or module}, which is not installed. "
            f'In a clone of puffer-train, run: pip install ".[{extra}]"'
        ) from error
