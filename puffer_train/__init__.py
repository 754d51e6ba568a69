"""Reinforcement learning with a recurrent policy, PPO and fused kernels.

The names below are the public interface. Each is imported when first used, so that the command
line and `puffer_train.ops` pay only for what they need.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and type checkers
    from puffer_train.agent import Agent as Agent
    from puffer_train.agent import load_agent as load_agent
    from puffer_train.config import Config as Config
    from puffer_train.config import load_config as load_config
    from puffer_train.core.errors import PufferError as PufferError
    from puffer_train.core.errors import RunError as RunError
    from puffer_train.core.errors import UsageError as UsageError
    from puffer_train.evaluation.export import export as export
    from puffer_train.evaluation.scoring import evaluate as evaluate
    from puffer_train.games.gym import make as make
    from puffer_train.games.gym import make_vec as make_vec
    from puffer_train.many.training import resume_many as resume_many
    from puffer_train.many.training import train_many as train_many
    from puffer_train.matches.match import match as match
    from puffer_train.report import progress_display as progress_display
    from puffer_train.report.loggers import TensorBoardLogger as TensorBoardLogger
    from puffer_train.report.loggers import WandbLogger as WandbLogger
    from puffer_train.trainer import Summary as Summary
    from puffer_train.trainer import Trainer as Trainer

__version__ = "0.1.0"

_HOMES = {
    "Config": "config",
    "load_config": "config",
    "Trainer": "trainer",
    "Summary": "trainer",
    "train_many": "many.training",
    "resume_many": "many.training",
    "Agent": "agent",
    "load_agent": "agent",
    "evaluate": "evaluation.scoring",
    "match": "matches.match",
    "export": "evaluation.export",
    "make": "games.gym",
    "make_vec": "games.gym",
    "progress_display": "report",
    "TensorBoardLogger": "report.loggers",
    "WandbLogger": "report.loggers",
    "PufferError": "core.errors",
    "RunError": "core.errors",
    "UsageError": "core.errors",
}
_MODULES = ("games", "nn", "ops")

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_MODULES, "__version__"])
