"""What a sweep is asked to do, and what it keeps of each run."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Literal

State = Literal["running", "scored", "pruned", "failed", "stopped"]


@dataclass(frozen=True)
class Options:
    """These may differ between two sittings of one sweep."""

    trials: int
    leaders: int
    seeds: int
    prune: bool = True
    deadline: float | None = None  # by time.time(); no trial starts after it
    wandb: dict[str, Any] | None = None


@dataclass
class Run:
    """A trial, or one of its reruns on a fresh seed. Its fields are part of the stored format."""

    trial: int
    rerun: int | None = None  # which of the fresh seeds
    state: State = "running"
    values: dict[str, float] = field(default_factory=dict)
    seed: int = 0
    worker: str = ""
    engine: str | None = None
    device: str | None = None
    score: float | None = None
    steps: int = 0
    seconds: float = 0.0  # of training
    scoring_seconds: float = 0.0
    curve: list[float | None] = field(default_factory=list)  # the metric in training, by quarter
    reason: str | None = None  # why it was pruned, or failed

    @property
    def name(self) -> str:
        return f"trial-{self.trial}" + ("" if self.rerun is None else f"-rerun-{self.rerun}")


@dataclass(frozen=True)
class History:
    """Without the runs that a signal stopped, which say nothing about their values."""

    trials: list[Run]
    reruns: list[Run]

    @property
    def scored(self) -> list[Run]:
        return [trial for trial in self.trials if trial.state == "scored"]

    def count(self, state: State) -> int:
        return sum(trial.state == state for trial in self.trials)


def derived_seed(seed: int, purpose: str) -> int:
    """Unrelated to the small seeds that people type, so that those stay fresh for best.ini."""
    digest = hashlib.sha256(f"{seed} {purpose}".encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 1
