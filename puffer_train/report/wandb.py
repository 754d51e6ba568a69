"""Logs a run to Weights & Biases."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from puffer_train.core import extras
from puffer_train.report.background import Background
from puffer_train.report.base import RunInfo
from puffer_train.report.progress import numbers_in
from puffer_train.report.text import short_name


class WandbLogger:
    """Sends the config, every report, the last checkpoint and any video.

    wandb's own environment variables (WANDB_MODE, WANDB_ENTITY and so on) apply.
    """

    def __init__(
        self,
        project: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        *,
        patience: float = 120,
    ) -> None:
        self._wandb = extras.require("wandb", extra="wandb", purpose="Logging to wandb")
        project = project or os.environ.get("WANDB_PROJECT") or "puffer-train"
        self._options = {"project": project, "group": group, "tags": list(tags) or None}
        self._background = Background("wandb", patience)
        self._run: Any = None
        self._checkpoint: Path | None = None

    def start(self, info: RunInfo) -> None:
        self._background.submit(lambda: self._begin(info))

    def report(self, metrics: Mapping[str, Any]) -> None:
        numbers = numbers_in(metrics)
        self._background.submit(lambda: self._run.log(numbers, step=int(numbers["step"])))

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._checkpoint = Path(summary["checkpoint"]) if summary.get("checkpoint") else None
        numbers = numbers_in(summary)
        self._background.submit(lambda: self._run.summary.update(numbers))

    def add_video(self, path: str | os.PathLike[str]) -> None:
        """Log an .mp4 or .gif file. Call it before the trainer is closed."""
        file, kind = str(Path(path).absolute()), Path(path).suffix[1:]
        self._background.submit(
            lambda: self._run.log({"video": self._wandb.Video(file, format=kind)})
        )

    def close(self) -> None:
        self._background.submit(self._end)
        self._background.close()

    def _begin(self, info: RunInfo) -> None:
        if self._run is not None:
            self._run.config.update(dict(info.config), allow_val_change=True)
            return
        self._name = info.run_dir.name if info.run_dir else short_name(info.env_name)
        self._run = self._wandb.init(
            **self._options,
            name=self._name,
            config=dict(info.config),
            dir=info.run_dir,
            reinit="create_new",  # the user's own wandb run, or another trial's, is left alone
            settings=self._wandb.Settings(console="off", quiet=True),
        )

    def _end(self) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        try:
            if self._checkpoint:
                name = re.sub(r"[^A-Za-z0-9_.-]", "-", self._name)[:100]
                run.log_artifact(str(self._checkpoint), name=name, type="model")
        finally:
            run.finish()
