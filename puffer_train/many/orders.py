"""What a group's command and its jobs tell each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from puffer_train.config import Config
from puffer_train.runs.group import Member


@dataclass(frozen=True)
class Orders:
    folder: Path
    config: Config  # of a run that has not begun
    overrides: dict[str, Any]  # of one that has
    code: dict[str, Any]  # Trainer's `env`, `encoder`, `policy` and `loss`
    init: str | None
    tensorboard: bool
    wandb: dict[str, Any] | None
    local_rank: int | None


class Opened(NamedTuple):
    """The first run of a wave is ready to train."""

    engine: str
    device: str
    shares_launches: bool


class Noted(NamedTuple):
    message: str
    topic: str


class Progressed(NamedTuple):
    latest: dict[str, tuple[float, float | None]]  # by run: the share done, and episode_return


class Ended(NamedTuple):
    name: str
    summary: dict[str, Any] | None  # None if its trainer could not be made
    failure: str | None
    is_mistake: bool = False  # a UsageError
    lacked_memory: bool = False


class Idle(NamedTuple):
    left: list[Member]  # that were not taken
