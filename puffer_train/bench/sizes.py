"""The yardstick with larger policies on a GPU, beside `ops` and beside cuBLAS alone."""

import gc
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from puffer_train.backend import driver, graphs
from puffer_train.bench.measuring import bare_trainer, seconds_a_call
from puffer_train.config import Config
from puffer_train.core.device import Device
from puffer_train.engines.optimizer import NEWTON_SCHULZ
from puffer_train.learn.schedule import Plan

# Width, layers and cell.
POLICIES = (
    *((width, layers, "mingru") for width, layers in ((32, 2), (64, 2), (64, 4), (128, 2))),
    *((width, layers, "mingru") for width, layers in ((128, 4), (256, 2), (512, 4), (1024, 4))),
    (64, 2, "gated_delta"),
)
_ITERATIONS = 16
_ALIGNMENT = 8  # of a row, for cuBLAS's fast kernels


def compare(config_for: Callable[[str, dict[str, Any]], Config], device: Device) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for width, layers, cell in POLICIES:
        name = f"{width} × {layers}" + f" {cell}" * (cell != "mingru")
        keys: dict[str, Any] = {"policy.hidden_size": width, "policy.num_layers": layers}
        keys |= {"policy.cell": cell, "train.learning_rate": 0.01}
        for engine in ("fused", "ops"):
            config = config_for(engine, keys)
            steps = config.vec.total_agents * config.train.horizon
            config = config.replace({"train.total_timesteps": _ITERATIONS * steps})
            speed, size, shapes = speed_and_memory(config, device)
            found |= {f"{name}, {engine}, steps/s": speed, f"{name}, {engine}, MB": size / 1e6}
        seconds = _cublas_seconds(iteration_products(shapes, config), device)
        found[f"{name}, cuBLAS alone, steps/s"] = steps / seconds
    return found


def speed_and_memory(config: Config, device: Device) -> tuple[float, int, list[tuple[int, int]]]:
    """With the shapes of the policy's matrices.

    The memory is by how much the GPU's free memory falls, so no other program may be on it. Neither
    engine gives any back during a run.
    """
    gc.collect()  # an earlier Trainer holds its memory in cycles
    torch.cuda.empty_cache()
    before = driver.free_and_total_bytes(device.index)[0]
    with bare_trainer(config) as trainer:
        speed = trainer.run().sps or 0.0
        size = before - driver.free_and_total_bytes(device.index)[0]
        shapes = [(len(x), x.shape[1]) for x in trainer.policy.trained().values() if x.dim() == 2]
    return speed, size, shapes


def iteration_products(
    shapes: list[tuple[int, int]], config: Config
) -> Counter[tuple[int, int, int, int, str]]:
    """How often an iteration takes each: its batch, rows, columns and depth, and for each factor
    whether it lies plain or transposed. The first matrix is the encoder."""
    agents, horizon = config.vec.total_agents, config.train.horizon
    plan = Plan.of(config.train, agents, 1)
    tokens, counts = plan.sequences * horizon, Counter[tuple[int, int, int, int, str]]()
    for number, (rows, columns) in enumerate(shapes):
        counts[1, agents, rows, columns, "pt"] += horizon + 1
        counts[1, tokens, rows, columns, "pt"] += plan.updates
        counts[1, rows, columns, tokens, "tp"] += plan.updates
        counts[1, tokens, columns, rows, "pp"] += plan.updates * (number > 0)
    for shape, alike in Counter(shapes).items():
        short, long = sorted(shape)
        for sizes in (
            (short, short, long, "pt"),
            (short,) * 3 + ("pp",),
            (short, long, short, "pp"),
        ):
            counts[alike, *sizes] += plan.updates * len(NEWTON_SCHULZ)
    return +counts


def _cublas_seconds(products: Counter[tuple[int, int, int, int, str]], device: Device) -> float:
    """In bfloat16, and inside a CUDA graph."""

    def factor(batch: int, rows: int, columns: int, form: str) -> torch.Tensor:
        sizes = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in (rows, columns)]
        x = torch.randn(batch, *sizes[:: 1 if form == "p" else -1], device=device).bfloat16()
        return (x if form == "p" else x.mT).squeeze(0)

    calls = []
    for (batch, rows, columns, depth, forms), count in products.items():
        left, right = factor(batch, rows, depth, forms[0]), factor(batch, depth, columns, forms[1])
        calls += [partial(torch.matmul, left, right, out=left @ right)] * count
    replay = graphs.capture(lambda: [call() for call in calls], preserved=())
    replay()
    return seconds_a_call(replay, 4, on_gpu=True)
