"""Logs a run to TensorBoard and to Weights & Biases.

Each works on a thread of its own, so that one that fails or stalls cannot stop training.
"""

import importlib
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from puffer_train.core import extras
from puffer_train.core.notes import note
from puffer_train.report.base import RunInfo
from puffer_train.report.progress import numbers_in
from puffer_train.report.text import short_name

_MAX_WAITING = 100_000  # calls; it bounds the memory that a stalled logger holds
_THREAD_NAME = "puffer-logger"


def any_is_stalled() -> bool:
    """Once every logger is closed: whether one was given up on, and is still at it."""
    return any(thread.name == _THREAD_NAME for thread in threading.enumerate())


class Background:
    def __init__(self, name: str, patience: float) -> None:
        """`patience` is how many seconds `close` waits for the calls that are left."""
        self._name, self._patience = name, patience
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._failed = False

    def submit(self, call: Callable[[], object]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name=_THREAD_NAME, daemon=True)
            self._thread.start()
        if self._calls.qsize() < _MAX_WAITING:
            self._calls.put(call)
        else:
            self._complain("has fallen too far behind")

    def close(self) -> None:
        if self._thread is None:
            return
        self._calls.put(None)
        self._thread.join(self._patience)
        if not self._thread.is_alive():
            self._thread = None
        else:
            note(
                f"{self._name} had not finished after {self._patience:g} seconds, so it may lack "
                "the end of the run. metrics.jsonl has every report."
            )

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            try:
                call()
            except Exception as error:  # later calls are still tried: the fault may pass
                self._complain(f"failed ({type(error).__name__}: {error})")

    def _complain(self, what: str) -> None:
        if not self._failed:
            self._failed = True
            note(f"{self._name} {what}. Training goes on, and metrics.jsonl has every report.")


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
            lambda: self._run.log({"video": self._wandb.Video(file, format=kind)}, commit=False)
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
