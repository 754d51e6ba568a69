"""Trains Breakout on each engine, and times it beside the machine's own limits."""

import argparse
from typing import Any

from puffer_train.backend.devices import choose_device
from puffer_train.bench import figures, train_cpu, train_cuda
from puffer_train.core.errors import UsageError

show = figures.show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", metavar="auto|cpu|cuda[:N]")
    parser.add_argument("--seeds", type=int, default=3, help="runs for each figure (default: 3)")
    parser.add_argument("--first-seed", type=int, default=1000, metavar="N", help="default: 1000")
    parser.add_argument("--threads", type=int, help="on a CPU (default: all that are allowed)")
    train_cpu.add_arguments(parser)
    train_cuda.add_arguments(parser)


def run(args: argparse.Namespace) -> dict[str, list[Any]]:
    if args.seeds < 1 or (args.threads is not None and args.threads < 1):
        raise UsageError("--seeds and --threads must be at least 1.")
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    device = choose_device(args.device)
    if device.type == "cuda":
        return train_cuda.measure(seeds, args.gpu_parts, device)
    return train_cpu.measure(seeds, args.cpu_parts, args.threads)
