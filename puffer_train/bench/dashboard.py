"""What the dashboard costs: the same run in a terminal, with it and with plain lines."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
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
