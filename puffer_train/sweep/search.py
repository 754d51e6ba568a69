"""A sweep, from its config to best.ini."""

import dataclasses
import importlib.util
import os
import signal
import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from puffer_train.backend.devices import choose_device, count_gpus
from puffer_train.config import Config
from puffer_train.core.device import Device
from puffer_train.core.errors import RunError, UsageError
from puffer_train.core.notes import note
from puffer_train.environments import is_native
from puffer_train.report import can_draw_live
from puffer_train.report.text import printable, rounded, short_name, short_path
from puffer_train.sweep import records
from puffer_train.sweep.display import live_table, plain_lines, plot
from puffer_train.sweep.jobs import devices_for, sigterm_as_exit, work_in_jobs
from puffer_train.sweep.ranking import Leader, Standings
from puffer_train.sweep.records import History, Options, Question, Run, Show, SweepFolder
from puffer_train.sweep.space import with_ranges, with_values
from puffer_train.sweep.study import Study, open_study
from puffer_train.sweep.worker import work


def search(
    config: Config,
    options: Options,
    *,
    jobs: int = 1,
    max_seconds: float | None = None,
    episodes: int | None = None,
    greedy: bool = False,
    plain: bool = False,
) -> dict[str, Any]:
    """The fields of `sweep --json`."""
    began = time.perf_counter()
    if "LOCAL_RANK" in os.environ and "MASTER_ADDR" in os.environ:
        raise UsageError("A sweep does not run under torchrun. Use --jobs for several devices.")
    device = choose_device(config.base.device, native_game=is_native(config.base.env_name))
    config = config.taken_whole()  # or a trial would differ from the config that records it
    question = Question(with_ranges(config.for_device(device)), device.type, episodes, greedy)
    folder = SweepFolder.of(question)
    if max_seconds is not None:
        options = dataclasses.replace(options, deadline=time.time() + max_seconds)
    if options.wandb and not options.wandb["group"]:
        options = dataclasses.replace(options, wandb=options.wandb | {"group": folder.path.name})
    with open_study(folder, question) as study:
        stopped_by = _run_trials(study, options, jobs, device, plain)
        result = _conclude(Study(folder, question) if stopped_by else study, options, stopped_by)
    return result | {"wall_seconds": time.perf_counter() - began}


def _run_trials(
    study: Study, options: Options, jobs: int, device: Device, plain: bool
) -> str | None:
    """The name of the signal that stopped them, if one did."""
    base, earlier = study.question.config.base, study.history()
    _introduce(study, earlier)
    display: AbstractContextManager[Show] = nullcontext(plain_lines(study.goal, earlier))
    if can_draw_live() and not plain:
        display = live_table(short_name(base.env_name or ""), study.goal, options)
    try:
        with display as show, sigterm_as_exit():
            if jobs == 1:
                work(study, options, device, show)
            else:
                devices = devices_for(
                    jobs, base.device, device, count_gpus() if device != "cpu" else 0
                )
                work_in_jobs(study, options, devices, show)
    except KeyboardInterrupt:
        return "SIGINT"
    except SystemExit as stop:
        if stop.code != 128 + signal.SIGTERM:
            raise
        return "SIGTERM"
    return None


def _introduce(study: Study, earlier: History) -> None:
    place, sweep = short_path(study.folder.path), study.question.config.sweep
    if earlier.trials:
        note(f"Going on with the {len(earlier.trials)} trials in {place}.")
    else:
        note(f"Seeking {study.goal}, in {place}. Its config.ini has the ranges.")
    if sweep.target is not None and "train.total_timesteps" not in sweep.ranges:
        note("All trials take the same steps. Add [sweep.train.total_timesteps] to seek fewer.")


def _conclude(study: Study, options: Options, stopped_by: str | None) -> dict[str, Any]:
    history, goal, config = study.history(), study.goal, study.question.config
    leaders = [] if stopped_by else Standings(history, goal, options).leaders()
    if not (leaders or stopped_by):
        failed = [run for run in history.runs if run.state == "failed"]
        raise RunError(
            f"No trial worked{' on every fresh seed' if history.scored else ''}. "
            + (f"{failed[-1].name} failed: {failed[-1].reason}\n" if failed else "")
            + "Narrow the ranges, or raise --trials."
        )
    return {
        "run_dir": str(study.folder.path),
        "metric": goal.metric,
        "goal": config.sweep.goal,
        "target": goal.target,
        "stopped_by": stopped_by,
        "best_config": _write_best(study, leaders[0]) if leaders else None,
        "plot": _write_plot(study, history, leaders[0]) if leaders else None,
        "best": _leader(leaders[0], study) if leaders else None,
        "leaders": [_leader(leader, study) for leader in leaders],
        "front": [_run(run) for run in goal.front(history.scored)],
        "trials": [_run(run) for run in history.trials],
        "reruns": [_run(run) for run in history.reruns],
        "training_seconds": sum(run.seconds for run in history.runs),
        "scoring_seconds": sum(run.scoring_seconds for run in history.runs),
    }


def _run(run: Run) -> dict[str, Any]:
    return {name: value for name, value in vars(run).items() if name != "worker"}


def _leader(leader: Leader, study: Study) -> dict[str, Any]:
    return {
        "trial": leader.trial.trial,
        "score": leader.score,
        "scores": leader.scores,
        "seconds": leader.seconds,
        "reached_target": None if study.goal.target is None else leader.reached,
        "values": leader.trial.values,
    }


def _write_best(study: Study, best: Leader) -> str:
    heading = (
        f"# Trial {best.trial.trial} of a sweep for {study.goal}. On fresh seeds it scored "
        f"{', '.join(map(rounded, best.scores))}, in {best.seconds:.3g} s on {best.trial.device}."
    )
    config = with_values(study.question.config, best.trial.values)
    text = f"{printable(heading)}\n\n{config.to_ini(without=['base.run_dir'])}"
    return str(study.folder.write(records.BEST, text.encode()))


def _write_plot(study: Study, history: History, best: Leader) -> str | None:
    if importlib.util.find_spec("matplotlib") is None:
        note('There is no plot without matplotlib. In a clone, run: pip install ".[sweep]"')
        return None
    picture = plot(study.question.config, study.goal, history.scored, best)
    return str(study.folder.write(records.PLOT, picture))
