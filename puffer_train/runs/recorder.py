"""The hook that keeps a run's folder: its config, its reports and its checkpoints."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

from puffer_train.backend.clock import Clock
from puffer_train.config import Config, recorded
from puffer_train.core.errors import PufferError
from puffer_train.core.hooks import Hook, Report, RunState
from puffer_train.core.notes import note
from puffer_train.runs.assembly import Parts
from puffer_train.runs.checkpoint import Checkpoint, storable, typed_values
from puffer_train.runs.folder import RunFolder
from puffer_train.runs.ranks import Ranks
from puffer_train.runs.resume import Resumption
from puffer_train.runs.saved import SavedRun

BEST_METRICS = ("best_eval_return", "best_eval_step")  # of the folder's best checkpoint


class Recorder(Hook):
    """Rank 0 alone writes. Until `open`, nothing is written."""

    def __init__(
        self,
        parts: Parts,
        run: RunState,
        clock: Clock,
        ranks: Ranks,
        config: Config,
        changes: dict[str, Any],
    ) -> None:
        """`changes` are those that `Trainer.set` has made to `config`."""
        self._parts, self._run, self._clock, self._ranks = parts, run, clock, ranks
        self._first_config, self._changes = config, dict(changes)
        self.config = config.replace(changes)
        interval = config.base.checkpoint_seconds
        self.save_every = math.inf if interval is None else interval
        self.checkpoint: Path | None = None  # the newest
        self._path: Path | None = None
        self._folder: RunFolder | None = None
        self._remarks: list[str] = []
        self._under_way = False
        self._edited = False  # the user has changed the weights since the last checkpoint
        self._saved_at, self._saved_step, self._changed = clock.seconds, 0, False

    @property
    def run_dir(self) -> Path | None:
        return self._folder.path if self._folder else self._path

    def open(self, home: Path, plan: Resumption, init: SavedRun | None) -> None:
        """Take up the folder that is being resumed, or else make one. Paths start from `home`."""
        config, environment = self._first_config, self._parts.environment

        def begin() -> Path:
            self._folder = plan.folder or RunFolder.create(
                home, config.base.run_dir, environment.name
            )
            self._folder.begin(config, self._run.step)
            return self._folder.path

        self._path, self._saved_step = self._ranks.by_first(begin), self._run.step
        self._take_up_best()
        for reason in plan.remarks:
            self.remark(reason)
        if init:
            self.remark(f"it began with the weights of {init.path}")
        for key in self._parts.weights.own_code:
            if config[f"policy.{key}"] is None:
                self.remark(f"its policy.{key} was given from Python")
        if "loss" in self._parts.own_code:
            self.remark("its loss was given from Python")
        for key in config.env:
            self._check_storable(f"env.{key}")
        if init or (plan.saved and not plan.in_place):
            self.save()  # so that the new folder can be resumed without the old one
            self.start(self._run)
        elif plan.saved:
            self.checkpoint = plan.saved.path

    def _take_up_best(self) -> None:
        """The file decides: it may be later than a killed run's newest, and a branch has none."""

        def read() -> Report:
            best = self._folder and self._folder.read_best()
            return {k: x for k, x in best.metrics.items() if k in BEST_METRICS} if best else {}

        others = {k: x for k, x in self._run.latest.items() if k not in BEST_METRICS}
        self._run.latest = others | self._ranks.by_first(read)

    def earlier_reports(self) -> list[Report]:
        return self._folder.read_metrics() if self._folder else []

    def change(self, key: str, config: Config) -> None:
        self.config, self._changes[key], self._changed = config, config[key], True
        self.remark(f"Trainer.set changed {key}")
        self._check_storable(key)

    def weights_edited(self) -> None:
        self._edited = True
        self.remark("its weights were changed from Python")

    def settle(self, values: dict[str, Any]) -> None:
        """Record what keys that were `auto` have come to."""
        self.config = self.config.replace(values)
        self._changes |= {key: x for key, x in values.items() if key in self._changes}
        own = {key: x for key, x in values.items() if self._first_config[key] is None}
        self._first_config = self._first_config.replace(own)
        if self._folder:
            self._folder.record(self._first_config)

    def remark(self, reason: str) -> None:
        """Record why training from config.ini would not repeat this run."""
        if reason not in self._remarks:
            self._remarks.append(reason)
            if self._folder:
                self._folder.remark(reason)

    def start(self, run: RunState) -> None:
        if self._folder:
            self._folder.reclaim()
        self._under_way = True

    def on_reports(self, reports: list[Report]) -> None:
        if reports and self._folder:
            self._folder.append_metrics(reports)

    def after_sync(self, run: RunState) -> None:
        due = self._clock.seconds - self._saved_at >= self.save_every
        if self._path and self._ranks.largest(due) and not run.finished:
            self.save()

    def finish(self, run: RunState) -> None:
        if self._path:
            lacking = self._folder is not None and not self._folder.has(self.checkpoint)
            wanted = self._under_way and (run.step or run.stopped_by)
            if self._unsaved or (wanted and self._ranks.largest(lacking)):
                self.save()
        if self._folder:
            self._folder.wait_for_best()
        self._release()

    def fail(self, run: RunState, error: BaseException) -> None:
        if self._folder:
            with contextlib.suppress(PufferError):  # the first failure is the one to report
                self._folder.wait_for_best()
        if isinstance(error, Exception) and self._folder:
            if run.whole and self._unsaved and self._ranks.size == 1:
                with contextlib.suppress(PufferError):
                    self.save()
            if self.checkpoint:
                note(f"The last good checkpoint is {self.checkpoint}.")
        self._release()

    def close(self) -> None:
        if self._folder:
            if self._edited:
                self._edited = False
                note(
                    "The policy's weights were changed after the last step, and are not saved. "
                    "To keep them, call Trainer.save before closing."
                )
            self._folder.unlock()

    def save(self, *, kept: bool = False) -> Path:
        if self._folder:
            self._folder.reclaim()
        checkpoint = self._checkpoint(kept)

        def write() -> Path:
            assert self._folder is not None
            return self._folder.save(checkpoint, self.config.base.keep_checkpoints, self._edited)

        self.checkpoint = self._ranks.by_first(write)
        self._saved_at, self._saved_step, self._changed = self._clock.seconds, self._run.step, False
        self._edited = False
        if not self._under_way:
            self._release()
        return self.checkpoint

    def save_best(self) -> None:
        """Training goes on meanwhile, unless the user's code or another process may look."""
        if not self._path:
            return
        checkpoint = self._checkpoint(kept=False)

        def write() -> None:
            assert self._folder is not None
            self._folder.save_best(checkpoint)
            if self._run.pauses_at_reports or self._ranks.size > 1:
                self._folder.wait_for_best()

        self._ranks.by_first(write)

    def _checkpoint(self, kept: bool) -> Checkpoint:
        parts, values = self._parts, self.config.to_flat() | {"base.run_dir": None}
        return Checkpoint(
            tensors=self._ranks.gather(parts.saved()),
            step=self._run.step,
            seconds=self._clock.seconds,
            config=storable(values),
            spaces=json.loads(parts.environment.actor_spaces.to_json()),
            environment=parts.environment.name,
            state_layout=parts.environment.state_layout,
            changes=storable(self._changes),
            own_code=parts.own_code,
            metrics=self._run.latest,
            typed=typed_values(values),
            remarks=self._remarks,
            kept=kept,
            teams=[team.to_data() for team in parts.weights.teams],
        )

    @property
    def _unsaved(self) -> bool:
        return self._changed or self._run.step != self._saved_step

    def _release(self) -> None:
        self._under_way = False
        if self._folder:
            self._folder.release()

    def _check_storable(self, key: str) -> None:
        value = self.config[key]
        kind, stored = type(value).__name__, storable({key: value})
        if self._path and not stored:
            note(f"A checkpoint cannot hold {key}, a {kind}: give it again to resume or evaluate.")
        if self._path and not (stored and recorded.holds(value)):
            self.remark(f"its {key} was a Python {kind}")
