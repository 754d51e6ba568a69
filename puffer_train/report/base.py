"""What a trainer tells those who follow a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class RunInfo:
    env_name: str
    engine: str
    device: str
    total_steps: int
    first_step: int  # above 0 when a run goes on
    parameters: int
    agents: int
    run_dir: Path | None
    config: Mapping[str, Any]  # by "SECTION.KEY"
    figure_names: tuple[str, ...] = ()  # the environment's own metrics, as far as they are known


class Reporter(Protocol):
    """Called on the training thread, so none of these may take long."""

    def start(self, info: RunInfo) -> None:
        """Before the first step, and again whenever a stopped run goes on."""

    def report(self, metrics: Mapping[str, Any]) -> None:
        """One row of metrics.jsonl."""

    def finish(self, summary: Mapping[str, Any]) -> None:
        """The run has ended or been stopped. `summary` holds the fields of `train --json`."""

    def close(self) -> None:
        """Nothing more will come. After a failure this follows `report` directly."""
