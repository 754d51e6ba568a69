"""Many runs as one command, beside the same runs as one command after another.

Every time is a whole command's, with each folder written. Only a sample of the runs is trained in
turn: its median stands for all, and each must have the bits that it has in the group.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from puffer_train.bench import measuring
from puffer_train.cli import flags
from puffer_train.core.errors import RunError
from puffer_train.runs.checkpoint import read_checkpoint

_LOOK_SECONDS = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", nargs="?", default="cartpole", metavar="ENV", help="a game with a sweep.target")
    add("--runs", type=flags.count, default=16, metavar="N", help="of a group (default: 16)")
    add("--in-turn", type=flags.count, default=2, metavar="N", help="the sample (default: 2)")
    add("--jobs", type=flags.count, metavar="N", help="as for `puffer train`")
    add("--device", default="auto", metavar="auto|cpu|cuda[:N]")
    add("--score", action="store_true", help="count the runs that reach the target")
    add("--groups", type=flags.count, default=3, metavar="N", help="on other seeds (default: 3)")
    add("--first-seed", type=int, default=10_000, metavar="N", help="default: 10000")
    flags.accept_keys(parser)


def run(args: argparse.Namespace) -> dict[str, list[Any]]:
    results: dict[str, list[Any]] = {}
    for number in range(args.groups):
        with tempfile.TemporaryDirectory() as folder:
            for name, value in _measure(args, args.first_seed + number * args.runs, folder).items():
                results.setdefault(name, []).append(value)
    return results


show = measuring.show_over_seeds


def _measure(args: argparse.Namespace, first: int, folder: str) -> dict[str, Any]:
    train = ["train", args.env, f"--device={args.device}"]
    train += [f"--{entry.name}={entry.value}" for entry in args.keys]
    own = [f"--seed={first}", f"--seeds={args.runs}", f"--run-dir={folder}/group"]
    group, seconds, memory = _command([*train, *own, *[f"--jobs={args.jobs}"] * bool(args.jobs)])
    sample, alone, same = group["runs"][:: -(-args.runs // args.in_turn)], [], []
    for run in sample:
        own = [f"--seed={run['seed']}", f"--run-dir={folder}/{run['seed']}"]
        single, took, _ = _command([*train, *own], OMP_NUM_THREADS="1")
        alone.append(took)
        same.append(_bits(single["checkpoint"]) == _bits(run["checkpoint"]))
    found = {
        "device": sample[0]["device"],
        "the group, seconds": seconds,
        "its processes' peak memory, MB": memory / 1e6,
        "one run on one core, seconds": statistics.median(alone),
        "times as fast as in turn": args.runs * statistics.median(alone) / seconds,
        "the same bits as alone": all(same),
        "failed": group["failed"],
    }
    return found | ({"solved": _solved(group["runs"])} if args.score else {})


def _command(words: list[str], **variables: str) -> tuple[Any, float, int]:
    """Its result, its seconds, and the most that its processes held in memory together."""
    command, memory = [sys.executable, "-m", "puffer_train", *words, "--json"], 0
    began, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, env=os.environ | variables) as process:
        while True:
            try:
                printed, said = process.communicate(timeout=_LOOK_SECONDS)
                break
            except subprocess.TimeoutExpired:
                memory = max(memory, _resident_bytes(process.pid))
    if process.returncode:
        raise RunError(f"puffer {' '.join(words)} failed:\n{said.decode(errors='replace')[-2000:]}")
    return json.loads(printed), time.perf_counter() - began, memory


def _resident_bytes(identifier: int) -> int:
    try:
        first = psutil.Process(identifier)
        return sum(x.memory_info().rss for x in (first, *first.children(recursive=True)))
    except psutil.NoSuchProcess:
        return 0


def _bits(checkpoint: str) -> dict[str, bytes]:
    return {name: x.tobytes() for name, x in read_checkpoint(Path(checkpoint)).tensors.items()}


def _solved(runs: list[dict[str, Any]]) -> int:
    from puffer_train.evaluation.group import evaluate_runs
    from puffer_train.runs.saved import open_run

    whole = [run for run in runs if not run["failure"]]
    goal = open_run(whole[0]["run_dir"]).config.sweep
    scores = evaluate_runs([Path(run["run_dir"]) for run in whole], device=whole[0]["device"])
    return sum(score[goal.metric] >= goal.target for score in scores)
