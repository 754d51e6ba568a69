"""What the dashboard costs: the same run in a terminal, with it and with plain lines."""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from subprocess import PIPE, Popen
from typing import Any

from puffer_train.bench.measuring import (
    add_pair_arguments,
    in_pairs,
    show_over_seeds,
    spread,
    spread_text,
)
from puffer_train.core.errors import RunError

add_arguments = add_pair_arguments


def run(args: argparse.Namespace) -> dict[str, Any]:
    def speed(kind: str, seed: int) -> float:
        keys = [f"--{entry.name}={entry.value}" for entry in args.keys]
        return _speed([args.env, f"--seed={seed}", *keys, *["--plain"] * (kind == "plain")])

    speeds, ratios = in_pairs(speed, "plain", "dashboard", args.pairs)
    cost, *limits = spread([1 - ratio for ratio in ratios]).values()
    return {"sps": speeds, "cost": cost, "cost_range": limits}


def show(result: dict[str, Any]) -> None:
    show_over_seeds({f"{kind}, steps/s": speeds for kind, speeds in result["sps"].items()})
    print("cost", spread_text([result["cost"], *result["cost_range"]], "{:.1%}".format))


def _speed(arguments: list[str]) -> float:
    screen, terminal = os.openpty()
    variables = os.environ | {"TERM": "xterm-256color", "PYTHONUTF8": "1"}
    with tempfile.TemporaryDirectory() as folder, os.fdopen(screen, "rb", 0) as shown:
        command = [sys.executable, "-m", "puffer_train", "train", "--json", "--run-dir", folder]
        with Popen([*command, *arguments], stdout=PIPE, stderr=terminal, env=variables) as run:
            os.close(terminal)
            with contextlib.suppress(OSError):  # how a terminal says that its last writer has gone
                while shown.read(1 << 16):
                    pass
            output = run.communicate()[0]
    result = json.loads(output or '{"error": "it crashed"}')
    if "error" in result:
        raise RunError(f"the run failed: {result['error']}")
    return float(result["sps"])
