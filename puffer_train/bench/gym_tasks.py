"""The Python environments that the defaults are measured on, and what they must reach."""

import argparse
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from puffer_train.core.errors import UsageError
from puffer_train.core.user_code import did_you_mean
from puffer_train.report.text import rounded


@dataclass(frozen=True)
class Task:
    env: str
    with_defaults: float | None  # the score to reach
    with_bundled: float | None
    score: str = "episode_return"


TASKS = {
    "cartpole": Task("gym:CartPole-v1", 475, 500),
    "acrobot": Task("gym:Acrobot-v1", -100, -85),
    "pendulum": Task("gym:Pendulum-v1", -250, -170),
    "lunar_lander": Task("gym:LunarLander-v3", 200, 260),
    "taxi": Task("gym:Taxi-v4", 5, 7.5),
    "repeat_previous": Task("gym:popgym:popgym-RepeatPreviousEasy-v0", 0.9, 0.99),
    "half_cheetah": Task("gym:HalfCheetah-v5", 1500, 4000),
    "minigrid_memory": Task("gym:minigrid:MiniGrid-MemoryS7-v0", None, 0.9, "success"),
    "simple_spread": Task("mpe2.simple_spread_v4:parallel_env", 0.25, None, "cost_saved"),
    "tictactoe": Task("pettingzoo.classic.tictactoe_v3:env", 0.8, None, "wins"),
}


def add_task_arguments(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(names)}")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each (default: 3)")
    parser.add_argument("--first-seed", type=int, default=1, metavar="N")


def chosen_tasks(args: argparse.Namespace, names: Sequence[str]) -> list[str]:
    for name in args.tasks:
        if name not in names:
            advice = did_you_mean(name, names) or f" The tasks are {', '.join(names)}."
            raise UsageError(f"unknown task '{name}'.{advice}")
    if args.seeds < 1:
        raise UsageError(f"--seeds must be at least 1, not {args.seeds}.")
    return args.tasks or list(names)


def seeds_of(args: argparse.Namespace) -> range:
    return range(args.first_seed, args.first_seed + args.seeds)


def spread(values: Sequence[float]) -> str:
    return (
        f"{rounded(statistics.median(values))} ({rounded(min(values))} to {rounded(max(values))})"
    )


def cpu_seconds() -> float:
    """Of this process and its live workers. Other programs on the machine hardly change it."""
    workers = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)
