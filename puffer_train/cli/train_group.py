"""`puffer train` of many runs: --seeds, --vary, and --resume of a group."""

import argparse
import signal
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from puffer_train.cli import flags
from puffer_train.config import Config
from puffer_train.config.ini import Written
from puffer_train.core.errors import UsageError
from puffer_train.report import can_draw_live
from puffer_train.report.text import count, duration, rounded, shell_path
from puffer_train.runs.group import MANIFEST


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seeds", type=flags.count, metavar="N", help="train seed, seed + 1, ... as one group")
    add("--vary", action="append", metavar="KEY=A,B", help="and each with each of these values")
    add("--jobs", type=flags.count, metavar="N", help="processes that train a group's runs")


def is_asked_for(args: argparse.Namespace) -> bool:
    if args.resume and (args.seeds or args.vary):
        raise UsageError("--resume keeps a group's own runs: drop --seeds and --vary.")
    resumes = args.resume and (Path(args.resume).expanduser() / MANIFEST).is_file()
    if args.jobs and not (resumes or args.seeds or args.vary):
        raise UsageError("--jobs shares out a group's runs. Add --seeds N.")
    return bool(resumes or args.seeds or args.vary)


def run(args: argparse.Namespace, config: Config | None) -> dict[str, Any]:
    from puffer_train.many.status import group_dashboard, group_lines
    from puffer_train.many.training import GroupPlan

    if config is None:
        overrides = {entry.name: entry.value for entry in flags.flag_entries(args)}
        plan = GroupPlan.resumed(Path(args.resume), overrides)
    else:
        seeds = range(config.base.seed, config.base.seed + (args.seeds or 1))
        plan = GroupPlan.new(config, seeds, _varied(args.vary or []), args.init)
    display = group_dashboard if can_draw_live() and not args.plain else group_lines
    logging = args.tensorboard, flags.wandb_options_from(args)
    result = plan.train(args.jobs, {}, display, *logging, may_fork=True)
    if result["stopped_by"]:
        args.exit_status = 128 + signal.Signals[result["stopped_by"]]
    return result


def _varied(given: list[str]) -> dict[str, list[Written]]:
    varied = {}
    for text in given:
        key, _, values = text.partition("=")
        if not values or key in varied:
            raise UsageError(f"--vary takes each key once, as train.gamma=0.9,0.99, not {text!r}.")
        varied[key] = [Written(value) for value in values.split(",")]
    return varied


def show(result: Mapping[str, Any]) -> None:
    runs, folder, program = result["runs"], shell_path(result["run_dir"]), flags.program()
    steps, failed = sum(run["steps"] for run in runs), result["failed"]
    outcome = "Stopped" if result["stopped_by"] else "Trained"
    print(f"{outcome} {len(runs)} runs, {count(steps)} steps, in {duration(result['seconds'])}.")
    if failed:
        print(f"{failed} failed, each with a failure.txt. The figures below leave them out.")
    is_varied = any(run["settings"] for run in runs)
    returns = [x for run in runs if not run["failure"] and (x := run["episode_return"]) is not None]
    if len(returns) > 1 and not is_varied:
        mean, low, high = map(rounded, (result["episode_return"], *result["episode_return_ci95"]))
        ends = map(rounded, (min(returns), statistics.median(returns), max(returns)))
        print(f"episode_return in training was {mean} (95% interval {low} to {high}).")
        print("The lowest run had {}, the median {} and the highest {}.".format(*ends))
    if result["stopped_by"]:
        print(f"Go on:      {program} train --resume {folder}")
        return
    print(
        f"Compare:    {program} compare {folder}"
        if is_varied
        else f"Score them: {program} eval {folder}"
    )
    print(f"Plot them:  {program} plot {folder}")
