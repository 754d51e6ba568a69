"""One process's share of a sweep: it claims runs, a wave at a time, until none is left."""

import contextlib
import gc
import time

from puffer_train.backend import devices
from puffer_train.backend.lockstep import MOST_RUNS
from puffer_train.core import lazy_torch, notes
from puffer_train.core.device import Device
from puffer_train.core.errors import PufferError, RunError
from puffer_train.core.paths import returning_here
from puffer_train.core.stopping import StopRequest, pass_on
from puffer_train.learn.schedule import CHANGEABLE
from puffer_train.many.wave import train_wave
from puffer_train.sweep.ranking import PruningLimits
from puffer_train.sweep.records import History, Options, Run, Show
from puffer_train.sweep.study import Study
from puffer_train.sweep.trial import Attempt, score_attempts
from puffer_train.trainer import Company, Trainer

POLL_SECONDS = 0.2
_FEWEST_WAVES = 8  # so that the sampler has results to go by
_OF_ONE_SHAPE = set(CHANGEABLE) - {"train.prio_alpha"}  # whose 0 leaves kernels out


class DeviceLostError(RunError):
    """A new process can go on."""


def work(study: Study, options: Options, device: Device, show: Show) -> None:
    with study.folder.as_worker() as name, notes.only(notes.first_of_its_kind("lag", "postmortem")):
        gc.freeze()  # a collection that walks all that is imported takes as long as a short trial
        try:
            most = 1  # runs at once
            while True:
                runs, history = study.claim(name, options, most)
                show(history)
                if runs:
                    with returning_here():
                        most = _train_and_score(runs, study, options, history, device) or most
                    _free_memory(device)
                elif any(run.state == "running" for run in history.runs):
                    time.sleep(POLL_SECONDS)
                else:
                    return
        except BaseException:
            # Opened anew, as a signal may have come in the middle of a change to the old one.
            with contextlib.suppress(PufferError):
                Study(study.folder, study.question).release(name)
            raise
        finally:
            gc.unfreeze()


def _train_and_score(
    runs: list[Run], study: Study, options: Options, history: History, device: Device
) -> int | None:
    """Returns how many runs the next wave can have, if these have shown it."""
    limits, stop, most = PruningLimits(), StopRequest(), None
    if options.prune:
        limits = PruningLimits.learned_from(history, study.goal, options)
    first = history.scored[0] if len(runs) > 1 else None
    pace = first.seconds / first.steps if first else None

    def look_at(trainer: Trainer, _: bool) -> None:
        nonlocal most
        keys = study.question.config.sweep.ranges.keys()
        if keys <= _OF_ONE_SHAPE and Company.could_share_launches(trainer):
            most = max(1, min(options.trials // _FEWEST_WAVES, MOST_RUNS))

    with contextlib.ExitStack() as stack:
        waiting = [Attempt(run, study, options, limits, pace) for run in runs]
        for attempt in waiting:
            stack.callback(attempt.close)
        while waiting:
            taken = train_wave(waiting, stop, on_first=look_at)
            if stop.received:
                pass_on(stop.received)
            wave, waiting = waiting[:taken], waiting[taken:]
            score_attempts(wave, study.question, device)
            for attempt in wave:
                attempt.record(history)
    if most and most > 1 and (history.scored or runs[0].state == "scored"):
        notes.note(
            f"The trials have one shape, so up to {most} train together. Each one's seconds are "
            "its steps at the speed of the first, which trained apart."
        )
        return most
    return None


def _free_memory(device: Device) -> None:
    gc.collect()  # a Trainer has cycles, and the collector does not know how much they hold
    if device.type != "cuda":
        return
    try:
        devices.synchronize(device)
    except RuntimeError as error:
        raise DeviceLostError(
            f"A trial has left {device} unusable by this process ({str(error).splitlines()[0]}). "
            "Run the command again to go on."
        ) from error
    if not (torch := lazy_torch.on_gpu()):
        return
    # Each finished trial's graphs leave a pool that nothing else can use. Emptying takes time.
    total = torch.cuda.get_device_properties(device).total_memory
    if torch.cuda.memory_reserved(device) > total / 8:
        torch.cuda.empty_cache()
