"""What the several-device path costs: the same runs alone and in a process group of one."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch.distributed as dist

from puffer_train.bench.measuring import (
    add_pair_arguments,
    bare_trainer,
    in_pairs,
    show_over_seeds,
    spread,
    spread_text,
)
from puffer_train.cli import flags
from puffer_train.config import load_config
from puffer_train.core.errors import UsageError
from puffer_train.runs.ranks import leave_at_exit

add_arguments = add_pair_arguments


def run(args: argparse.Namespace) -> dict[str, Any]:
    if "RANK" in os.environ:
        raise UsageError("this benchmark makes its own group. Run it without torchrun.")
    config = load_config(None, flags.flag_entries(args))
    facts: dict[str, Any] = {}

    def speed(kind: str, seed: int) -> float:
        with (
            _as_under_torchrun() if kind == "group" else contextlib.nullcontext(),
            bare_trainer(config.replace({"base.seed": seed})) as trainer,
        ):
            summary = trainer.run()
        size = sum(weight.nbytes for weight in trainer.policy.trained().values())
        facts.update(engine=summary.engine, device=summary.device, gradient_bytes=size)
        return summary.steps / summary.seconds

    speeds, ratios = in_pairs(speed, "alone", "group", args.pairs)
    ratio, *limits = spread(ratios).values()
    return facts | {"sps": speeds, "ratio": ratio, "ratio_range": limits}


def show(result: dict[str, Any]) -> None:
    print(f"{result['engine']} on {result['device']}; a gradient of {result['gradient_bytes']:,} B")
    show_over_seeds({f"{kind}, steps/s": speeds for kind, speeds in result["sps"].items()})
    print("ratio", spread_text([result["ratio"], *result["ratio_range"]]))


@contextlib.contextmanager
def _as_under_torchrun() -> Iterator[None]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    with mock.patch.dict(os.environ, variables):
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            leave_at_exit()
        yield
