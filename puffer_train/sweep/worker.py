"""One process's share of a sweep: runs one after another, until none is left."""

import contextlib
import gc
import logging
import re
import time
import traceback
from collections.abc import Callable, Iterator

import torch

from puffer_train.core import notes
from puffer_train.core.errors import PufferError, RunError, UsageError
from puffer_train.core.paths import returning_here
from puffer_train.report.loggers import WandbLogger
from puffer_train.sweep.folder import FAILURES
from puffer_train.sweep.pruning import PruningLimits
from puffer_train.sweep.records import History, Options, Run
from puffer_train.sweep.study import Study
from puffer_train.sweep.trial import UnknownMetricError, perform
from puffer_train.trainer import Trainer

POLL_SECONDS = 0.2
_HOPELESS = 10  # failures with no success


class DeviceLostError(RunError):
    """A new process can go on."""


def work(
    study: Study, options: Options, device: torch.device, show: Callable[[History], None]
) -> None:
    with study.folder.as_worker() as name, _each_note_once(), _older_objects_set_aside():
        try:
            while True:
                run, history = study.claim(name, options)
                show(history)
                if run is not None:
                    _attempt(run, study, options, history)
                    _free_memory(device)
                elif any(run.state == "running" for run in history.trials + history.reruns):
                    time.sleep(POLL_SECONDS)
                else:
                    return
        except BaseException:
            # Opened anew, as a signal may have come in the middle of a change to the old one.
            with contextlib.suppress(PufferError):
                Study(study.folder, study.question).release(name)
            raise


def _attempt(run: Run, study: Study, options: Options, history: History) -> None:
    """A failure is the run's own, unless it shows that no run can succeed."""
    prunable = options.prune and run.rerun is None
    limits = (
        PruningLimits.learned_from(history, study.goal, options) if prunable else PruningLimits()
    )
    logger = WandbLogger(**options.wandb) if options.wandb else None
    try:
        with returning_here():
            perform(run, study.question, limits, logger, study.folder.path / "wandb" / run.name)
    except Exception as error:
        untried = not history.scored
        if untried and (isinstance(error, UnknownMetricError) or _is_the_configs(error, study)):
            raise
        run.state, run.reason = "failed", str(error)
        if not isinstance(error, PufferError):
            run.reason = f"{type(error).__name__}: {error}"
        study.folder.write(f"{FAILURES}/{run.name}.txt", traceback.format_exc().encode())
        study.finish(run)
        if untried and _is_hopeless(study.history(), min(_HOPELESS, options.trials)):
            notes.note("No trial has worked. The last one failed like this:")
            raise
    else:
        study.finish(run)
    finally:
        if logger:
            figures = {"sweep_score": run.score, "trial": run.trial, "rerun": run.rerun}
            if run.engine:
                logger.finish(figures | {"seconds": run.seconds, "steps": run.steps})
            logger.close()


def _is_hopeless(history: History, enough: int) -> bool:
    first = [trial.state for trial in history.trials[:enough]]
    return not history.scored and first == ["failed"] * enough


def _is_the_configs(error: Exception, study: Study) -> bool:
    """Whether the config makes the same mistake without any of the trial's values."""
    if not isinstance(error, UsageError):
        return False
    try:
        with returning_here():
            Trainer(study.question.config, reporters=[], run_folder=False).close()
    except Exception as own:
        return str(own) == str(error)
    return False


def _free_memory(device: torch.device) -> None:
    gc.collect()  # a Trainer has cycles, and the collector does not know how much they hold
    if device.type != "cuda":
        return
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise DeviceLostError(
            f"A trial has left {device} unusable by this process ({str(error).splitlines()[0]}). "
            "Run the command again to go on."
        ) from error
    # Each finished trial's graphs leave a pool that nothing else can use. Emptying takes time.
    total = torch.cuda.get_device_properties(device).total_memory
    if torch.cuda.memory_reserved(device) > total / 8:
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _older_objects_set_aside() -> Iterator[None]:
    """A collection that walks all of torch's objects takes as long as a short trial."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def _each_note_once() -> Iterator[None]:
    """Notes that differ only in their numbers count as one."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(seen)
        seen.add(re.sub(r"\d[\d,.]*", "", record.getMessage()))
        return len(seen) > before

    notes.logger.addFilter(is_new)
    try:
        yield
    finally:
        notes.logger.removeFilter(is_new)
