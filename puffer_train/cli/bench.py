"""Measure the figures in the docs on this machine."""

import argparse
import importlib
from typing import Any

from puffer_train.cli import flags
from puffer_train.cli.main import run_command

# Each is a module in puffer_train/bench/ or benchmarks/, and has the form of a command.
BENCHMARKS = {
    "acting": "A trained agent's time for a step, also as a C header, beside Stable-Baselines3.",
    "dashboard": "What the dashboard costs, beside plain lines.",
    "envs": "The native games alone: steps a second, and what scripted players score.",
    "evaluation": "What [eval] adds to a run, beside its episodes alone.",
    "games": "The score of each bundled game, trained on its own config.",
    "group": "What the several-device path costs, in a process group of one.",
    "gym": "Scores on Python environments, with the defaults and the bundled configs.",
    "many": "Many seeds as one command, beside the same runs one after another.",
    "ocean": "The games in a checkout of PufferLib: which train, and how fast.",
    "ops": "Each fused operator's time, beside its reference and a plain copy.",
    "python": "Games in Python: speed beside headers, the wait after an edit, and MinAtar.",
    "sb3": "The time to a return on Gymnasium's tasks, beside Stable-Baselines3.",
    "selfplay": "How near self-play comes to the best play, and what a pool of opponents costs.",
    "simulators": "Tensor simulators, Brax and Atari: training's cost, and what it learns.",
    "startup": "The whole of `puffer train` on Breakout, from Enter to its exit.",
    "train": "Breakout on each engine, beside the machine's own limits.",
    "workers": "Training's speed on a Python environment, beside stepping it at random.",
}
_WITHOUT_A_NAME = ("ops", "envs", "train")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listing = "\n".join(f"  {name:12}{summary}" for name, summary in BENCHMARKS.items())
    parser.epilog = f"benchmarks (`puffer bench NAME --help` describes one):\n{listing}"
    parser.add_argument("name", nargs="?", help=f"without one: {', '.join(_WITHOUT_A_NAME)}")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="the benchmark's own")
    flags.accept_keys(parser)


def run(args: argparse.Namespace) -> Any:
    if args.name is None:
        return {name: _run_one(name, args) for name in _WITHOUT_A_NAME}
    flags.check_name(args.name, BENCHMARKS, "benchmark")
    return _run_one(args.name, args)


def _run_one(name: str, args: argparse.Namespace) -> Any:
    module = importlib.import_module(f"puffer_train.bench.{name}")
    return run_command(module, f"puffer bench {name}", args.options, args.keys, args.json)[1]
