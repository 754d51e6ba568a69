"""Logs a run as TensorBoard events."""

import importlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from puffer_train.core import extras
from puffer_train.report.background import Background
from puffer_train.report.base import RunInfo
from puffer_train.report.progress import numbers_in


class TensorBoardLogger:
    """Writes the config and every report to `folder`, by default `tensorboard` in the run's."""

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, *, patience: float = 30
    ) -> None:
        extras.require("tensorboard", extra="tensorboard", purpose="Logging to TensorBoard")
        self._files = importlib.import_module("tensorboard.summary.writer.event_file_writer")
        self._events = importlib.import_module("tensorboard.compat.proto.event_pb2")
        self._folder = folder and Path(folder).absolute()
        self._background = Background("TensorBoard", patience)
        self._writer: Any = None

    def start(self, info: RunInfo) -> None:
        self._background.submit(lambda: self._begin(info))

    def report(self, metrics: Mapping[str, Any]) -> None:
        numbers = numbers_in(metrics)
        step, now = int(numbers.pop("step")), time.time()
        values = [{"tag": key, "simple_value": value} for key, value in numbers.items()]
        self._background.submit(lambda: self._write(step, now, summary={"value": values}))

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._background.submit(lambda: self._writer.flush())

    def close(self) -> None:
        self._background.submit(lambda: self._writer and self._writer.close())
        self._background.close()

    def _begin(self, info: RunInfo) -> None:
        if self._writer is None:
            folder = self._folder or (info.run_dir or Path()) / "tensorboard"
            self._writer = self._files.EventFileWriter(os.fspath(folder), flush_secs=10)
        # A start hides the later steps, which a killed run logged after its last checkpoint.
        self._write(info.first_step + 1, time.time(), session_log={"status": "START"})
        text = "\n".join(f"    {key} = {value}" for key, value in info.config.items())
        config = {
            "tag": "config",
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {"dtype": "DT_STRING", "string_val": [text.encode(errors="replace")]},
        }
        self._write(info.first_step + 1, time.time(), summary={"value": [config]})

    def _write(self, step: int, when: float, **content: Any) -> None:
        self._writer.add_event(self._events.Event(step=step, wall_time=when, **content))
