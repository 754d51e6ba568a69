"""What a sweep keeps: its question, its runs, and the folder that holds them."""

import contextlib
import hashlib
import json
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import filelock

from puffer_train.config import Config, parse_config
from puffer_train.config.sections import ADDED_KEYS
from puffer_train.core.atomic import write_atomically
from puffer_train.core.errors import UsageError
from puffer_train.runs.folder import CONFIG, folder_stem

State = Literal["running", "scored", "pruned", "failed", "stopped"]
FORMAT_VERSION = 1
MANIFEST, JOURNAL, BEST, PLOT = "sweep.json", "study.journal", "best.ini", "sweep.png"
FAILURES, _WORKERS = "failures", "workers"
# Processes of one sweep may differ in these.
_LOCAL_KEYS = ("base.run_dir", "base.device", "vec.num_threads", "vec.num_workers", "play.keys")


@dataclass(frozen=True)
class Options:
    """These may differ between two commands that work on one sweep."""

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
    def runs(self) -> list[Run]:
        return self.trials + self.reruns

    @property
    def scored(self) -> list[Run]:
        return [trial for trial in self.trials if trial.state == "scored"]

    def count(self, state: State) -> int:
        return sum(trial.state == state for trial in self.trials)


Show = Callable[[History], None]


@dataclass(frozen=True)
class Question:
    """All that decides whether two trials can be compared."""

    config: Config  # with its ranges, and the device's sections folded in
    device_type: str
    episodes: int | None
    greedy: bool

    def facts(self) -> dict[str, Any]:
        # The facts name the folder, and a sweep that an earlier release began must be found again.
        unused = [key for key in ADDED_KEYS if self.config[key] == Config()[key]]
        keys = {k: v for k, v in self.config.to_flat().items() if k not in (*_LOCAL_KEYS, *unused)}
        for name, bounds in self.config.sweep.ranges.items():
            keys[f"[sweep.{name}]"] = f"{bounds.distribution} from {bounds.min} to {bounds.max}"
        flags = {"--device": self.device_type, "--episodes": self.episodes, "--greedy": self.greedy}
        return keys | flags


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.lock = filelock.FileLock(self.path / ".lock")

    @classmethod
    def of(cls, question: Question) -> "SweepFolder":
        """Unless one is chosen it is named by the question, so the same command finds it again."""
        base = question.config.base
        digest = hashlib.sha256(json.dumps(question.facts(), sort_keys=True).encode()).hexdigest()
        name = folder_stem(base.env_name or "")
        return cls(Path(base.run_dir or f"runs/sweep-{name}-{digest[:8]}"))

    def question(self) -> Question | None:
        """What the sweep here is asking, if there is one."""
        path = self.path / MANIFEST
        if not path.exists():
            if any((self.path / name).exists() for name in (CONFIG, JOURNAL, BEST)):
                raise UsageError(f"{self.path} holds other work. Choose another --run-dir.")
            return None
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("format_version")) == FORMAT_VERSION:
                return Question(parse_config(stored.pop("config"), str(path)), **stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{path} is damaged ({error}). Choose another --run-dir.") from None
        raise UsageError(
            f"{path} has format {version!r}, and this puffer-train reads format {FORMAT_VERSION}. "
            "Upgrade it, or choose another --run-dir."
        )

    def begin(self, question: Question) -> None:
        text = question.config.to_ini(without=["base.run_dir"])
        manifest = {"format_version": FORMAT_VERSION, **vars(question), "config": text}
        for old in (self.path / JOURNAL, *self.path.glob(f"{FAILURES}/trial-*.txt")):
            old.unlink(missing_ok=True)
        self.write(MANIFEST, json.dumps(manifest, indent=1).encode())
        self.write(CONFIG, text.encode())

    def write(self, name: str, content: bytes) -> Path:
        path = self.path / name
        with self.writing():
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, content)
        return path

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"Cannot write to {self.path}: {error.strerror or error}. Make room, restore write "
                "access or choose another --run-dir."
            ) from error

    @contextlib.contextmanager
    def as_worker(self) -> Iterator[str]:
        """A name that `is_alive` until this ends, or the process does."""
        name = uuid.uuid4().hex
        path = self.path / _WORKERS / name
        path.parent.mkdir(exist_ok=True)
        try:
            with filelock.FileLock(path):
                yield name
        finally:
            path.unlink(missing_ok=True)

    def is_in_use(self) -> bool:
        return any(self.is_alive(path.name) for path in list(self.path.glob(f"{_WORKERS}/*")))

    def is_alive(self, worker: str) -> bool:
        path = self.path / _WORKERS / worker
        if not (worker.isalnum() and path.exists()):
            return False
        try:
            with filelock.FileLock(path, blocking=False):
                pass
        except filelock.Timeout:
            return True
        path.unlink(missing_ok=True)
        return False
