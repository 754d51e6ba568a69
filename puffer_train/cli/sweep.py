"""Search for better settings, and write the best as a config."""

import argparse
import math
import signal
from collections.abc import Mapping
from typing import Any

from puffer_train.backend import devices
from puffer_train.cli import flags
from puffer_train.cli.flags import program
from puffer_train.core import extras
from puffer_train.core.errors import UsageError
from puffer_train.report.text import aligned, count, duration, printable, rounded, shell_path

_COUNTS = {
    "trials": (50, "how many trials the study is to hold, earlier ones included"),
    "jobs": (1, "processes that run trials, each with a GPU or a share of the cores"),
    "leaders": (3, "how many of the best trials are run again"),
    "seeds": (3, "fresh seeds that each leader is run on"),
    "episodes": (None, "episodes that score a trial; as many as in `puffer eval` unless given"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config_arguments(parser)
    for name, (default, meaning) in _COUNTS.items():
        meaning += f" ({default})" if default else ""
        parser.add_argument(
            f"--{name}", type=flags.count, default=default, metavar="N", help=meaning
        )
    parser.add_argument(
        "--max-seconds", type=float, metavar="S", help="after this long, go on to the leaders"
    )
    parser.add_argument("--greedy", action="store_true", help="score the likeliest actions")
    parser.add_argument("--no-prune", action="store_true", help="train every trial to its end")
    parser.add_argument("--plain", action="store_true", help="print lines, not the live table")
    flags.add_wandb_arguments(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    if args.max_seconds is not None and not 0 <= args.max_seconds < math.inf:
        raise UsageError(f"--max-seconds must be 0 or more, not {args.max_seconds}.")
    config = flags.config_from(args)
    flags.require_environment(config, "sweep")
    devices.open_meanwhile(config.base.device if args.jobs == 1 else None)  # jobs open their own
    extras.require("optuna", extra="sweep", purpose="A sweep")
    if (wandb := flags.wandb_options_from(args)) is not None:
        extras.require("wandb", extra="wandb", purpose="Logging to wandb")
    from puffer_train.sweep.records import Options
    from puffer_train.sweep.search import search

    result = search(
        config,
        Options(args.trials, args.leaders, args.seeds, prune=not args.no_prune, wandb=wandb),
        jobs=min(args.jobs, max(args.trials, args.leaders * args.seeds)),
        max_seconds=args.max_seconds,
        episodes=args.episodes,
        greedy=args.greedy,
        plain=args.plain,
    )
    if result["stopped_by"]:
        args.exit_status = 128 + signal.Signals[result["stopped_by"]]
    return result


def show(result: Mapping[str, Any]) -> None:
    metric, states = result["metric"], [trial["state"] for trial in result["trials"]]
    tally = ", ".join(f"{states.count(state)} {state}" for state in ("scored", "pruned", "failed"))
    spent = (duration(result[f"{part}_seconds"]) for part in ("training", "scoring"))
    print(f"{len(states)} trials: {tally}. Training took {next(spent)} and scoring {next(spent)}.")
    if result["front"]:
        rows = [["trial", metric, "seconds", "steps"]] + [
            [str(run["trial"]), rounded(run["score"]), rounded(run["seconds"]), count(run["steps"])]
            for run in result["front"]
        ]
        print("\nThe front, on one seed each:", *aligned(rows), sep="\n  ")
    if result["stopped_by"]:
        print("\nThe same command goes on. With --max-seconds 0 it names the best so far.")
        return
    rows = [["trial", metric, "worst", "best", "seconds"]]
    for leader in result["leaders"]:
        scores = sorted(leader["scores"], reverse=result["goal"] == "minimize")
        numbers = (leader["score"], scores[0], scores[-1], leader["seconds"])
        rows.append([str(leader["trial"]), *map(rounded, numbers)])
    best = result["best"]
    print(f"\nThe leaders, on {len(best['scores'])} fresh seeds:", *aligned(rows), sep="\n  ")
    if best["reached_target"] is False:
        print(f"\nNone reached {result['target']:g} on every seed, so the best score is named.")
    values = (printable(f"{key} = {value}") for key, value in best["values"].items())
    print(f"\nThe best is trial {best['trial']}:", *values, sep="\n  ")
    if result["plot"]:
        print(f"\nPlot:     {shell_path(result['plot'])}", end="")
    print(f"\nTrain it: {program()} train --config {shell_path(result['best_config'])}")
