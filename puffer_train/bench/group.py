"""What the several-device path costs: the same runs alone and in a process group of one."""

import argparse
import contextlib
import os
import statistics
import sys
from collections.abc import Iterator
from typing import Any

from puffer_train.cli import flags
from puffer_train.config import load_config
from puffer_train.core.errors import UsageError
from puffer_train.report.text import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", nargs="?", default="breakout", metavar="ENV")
    parser.add_argument("--pairs", type=int, default=5, help="runs of each kind (default: 5)")
    flags.accept_keys(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    from puffer_train.trainer import Trainer

    if "RANK" in os.environ:
        raise UsageError("this benchmark makes its own group. Run it without torchrun.")
    config = load_config(None, flags.flag_entries(args))
    speeds: dict[str, list[float]] = {"alone": [], "group": []}
    for seed in range(max(1, args.pairs)):
        for kind in sorted(speeds, reverse=seed % 2 == 1):  # neither always goes first
            with (
                _as_under_torchrun() if kind == "group" else contextlib.nullcontext(),
                Trainer(config.replace({"base.seed": seed}), run_folder=False) as trainer,
            ):
                summary = trainer.run()
            speeds[kind].append(summary.steps / summary.seconds)
    ratios = [group / alone for alone, group in zip(*speeds.values(), strict=True)]
    return {
        "engine": summary.engine,
        "device": summary.device,
        "gradient_bytes": 4 * sum(weight.numel() for weight in trainer.policy.trained().values()),
        "sps": speeds,
        "ratio": statistics.median(ratios),
        "ratio_range": [min(ratios), max(ratios)],
    }


def show(result: dict[str, Any]) -> None:
    print(f"{result['engine']} on {result['device']}; a gradient of {result['gradient_bytes']:,} B")
    for kind, speeds in result["sps"].items():
        middle, low, high = (count(pick(speeds)) for pick in (statistics.median, min, max))
        print(f"{kind:6} {middle} steps/s ({low} to {high})")
    low, high = result["ratio_range"]
    print(f"{'ratio':6} {result['ratio']:.3f} ({low:.3f} to {high:.3f})")


@contextlib.contextmanager
def _as_under_torchrun() -> Iterator[None]:
    import torch.distributed as dist

    from puffer_train.runs.ranks import leave_at_exit

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            leave_at_exit()
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
