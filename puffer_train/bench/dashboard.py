"""What the dashboard costs: the same run in a terminal, with it and with plain lines."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
from typing import Any

from puffer_train.cli import flags
from puffer_train.core.errors import RunError
from puffer_train.report.text import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", nargs="?", default="breakout", metavar="ENV")
    parser.add_argument("--pairs", type=int, default=5, help="runs of each kind (default: 5)")
    flags.accept_keys(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    keys = [f"--{entry.name}={entry.value}" for entry in args.keys]
    speeds: dict[str, list[float]] = {"dashboard": [], "plain": []}
    for seed in range(max(1, args.pairs)):
        for kind in sorted(speeds, reverse=seed % 2 == 1):  # neither always goes first
            plain = ["--plain"] if kind == "plain" else []
            speeds[kind].append(_speed([args.env, f"--seed={seed}", *keys, *plain]))
    costs = [1 - ours / plain for ours, plain in zip(*speeds.values(), strict=True)]
    return {"sps": speeds, "cost": statistics.median(costs), "cost_range": [min(costs), max(costs)]}


def show(result: dict[str, Any]) -> None:
    for kind, speeds in result["sps"].items():
        middle, low, high = (count(pick(speeds)) for pick in (statistics.median, min, max))
        print(f"{kind:10} {middle} steps/s ({low} to {high})")
    low, high = result["cost_range"]
    print(f"{'cost':10} {result['cost']:.1%} ({low:.1%} to {high:.1%})")


def _speed(arguments: list[str]) -> float:
    screen, terminal = os.openpty()

    def drain() -> None:
        with contextlib.suppress(OSError):
            while os.read(screen, 1 << 16):
                pass

    reader = threading.Thread(target=drain)
    reader.start()
    try:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "puffer_train", "train", "--json", "--run-dir", folder]
            output = subprocess.run(
                [*command, *arguments],
                stdout=subprocess.PIPE,
                stderr=terminal,
                env=os.environ | {"TERM": "xterm-256color", "PYTHONUTF8": "1"},
                check=False,
            ).stdout
    finally:
        os.close(terminal)
        reader.join()
        os.close(screen)
    result = json.loads(output or '{"error": "it crashed"}')
    if "error" in result:
        raise RunError(f"the run failed: {result['error']}")
    return float(result["sps"])
