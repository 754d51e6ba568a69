"""Measure the figures in the docs on this machine."""

import argparse
import importlib
from typing import Any

from puffer_train import bench
from puffer_train.cli import flags
from puffer_train.cli.discovery import commands_in
from puffer_train.cli.parser import run_command
from puffer_train.config.names import suggestion
from puffer_train.core.errors import UsageError

_WITHOUT_A_NAME = ("ops", "envs", "train")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listing = "\n".join(f"  {name:12}{summary}" for name, summary in commands_in(bench).items())
    parser.epilog = f"benchmarks (`puffer bench NAME --help` describes one):\n{listing}"
    parser.add_argument("name", nargs="?", help=f"without one: {', '.join(_WITHOUT_A_NAME)}")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="the benchmark's own")
    flags.accept_keys(parser)


def run(args: argparse.Namespace) -> Any:
    known = commands_in(bench)
    if args.name is None:
        return {name: _run_one(name, args) for name in _WITHOUT_A_NAME if name in known}
    if args.name not in known:
        advice = suggestion(args.name, known) or f" The benchmarks are {', '.join(known)}."
        raise UsageError(f"unknown benchmark {args.name!r}.{advice}")
    return _run_one(args.name, args)


def _run_one(name: str, args: argparse.Namespace) -> Any:
    module = importlib.import_module(f"{bench.__name__}.{name}")
    status, result = run_command(module, f"puffer bench {name}", args.options, args.keys, args.json)
    args.exit_status = args.exit_status or status
    return result
