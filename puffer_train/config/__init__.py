"""Typed settings, layered from the defaults, INI files and flags."""

from puffer_train.config.config import Config
from puffer_train.config.loading import load_config, parse_config
from puffer_train.config.sections import (
    BaseConfig,
    PolicyConfig,
    SweepConfig,
    SweepRange,
    TrainConfig,
    VecConfig,
)

__all__ = [
    "BaseConfig",
    "Config",
    "PolicyConfig",
    "SweepConfig",
    "SweepRange",
    "TrainConfig",
    "VecConfig",
    "load_config",
    "parse_config",
]
