"""`puffer check` for `vec.capture`: the same play with a simulator in a graph and without."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Decision, HiddenState, Observed
from puffer_train.check import CheckReport
from puffer_train.collect.choice import make_collector
from puffer_train.core import notes
from puffer_train.core.environment import EnvOptions
from puffer_train.core.spaces import Layout
from puffer_train.engines.base import ActingEngine, RngKey
from puffer_train.environments.placement import open_python_environment

HORIZON = 32
FEWEST_ROLLOUTS = 4  # the first is plain, and the second still has Python's true values


class CyclingPlayer(ActingEngine):
    """Its actions follow from the step's number, on the device."""

    name, capturable = "cycling", True

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        layout, actions, step = self.layout, arrays.tensor(out.actions), arrays.tensor(rng.step)
        places = torch.arange(len(actions) * layout.head_size, device=actions.device)
        noise = torch.sin(1.7 * places + 0.37 * step).reshape(len(actions), -1)
        if layout.masked:
            noise[:, : layout.logits] += 3 * arrays.tensor(observed.masks)
        *heads, continuous = noise.split([*layout.heads, layout.head_size - layout.logits], 1)
        actions.copy_(torch.column_stack([*(head.argmax(1) for head in heads), continuous]))
        step += 1

    def value(self, observed: Observed, hidden: HiddenState, out: Array) -> None:
        arrays.tensor(out).zero_()


def check_capture(report: CheckReport, source: Any, env_options: EnvOptions, steps: int) -> None:
    rollouts = max(FEWEST_ROLLOUTS, steps // HORIZON)
    with notes.silenced():
        plain, graphed = (
            _play(source, replace(env_options, capture=on), rollouts) for on in (False, True)
        )
    differs = ~np.isclose(plain, graphed, rtol=1e-4, atol=1e-5).all((0, 2))
    if differs.any():
        report.error(
            "capture",
            f"captured steps differ from plain ones, from step {differs.argmax() + 1} on.",
            "Keep all state in tensors on the GPU, as Python runs only once. Or set vec.capture = "
            "false.",
        )
    else:
        report.facts["capture"] = f"{len(differs):,} captured steps equal plain ones"


def _play(source: Any, env_options: EnvOptions, rollouts: int) -> np.ndarray:
    """(agents, steps, numbers)"""
    with closing(open_python_environment(source, env_options)) as environment:
        device, player = env_options.device, CyclingPlayer(environment.spaces.layout)
        rng = RngKey(0, arrays.full((1,), "int64", device))
        state = arrays.full((environment.num_agents, 1), "float32", device)
        collector, played = make_collector(environment, player, rng, state, HORIZON), []
        for _ in range(rollouts):
            rollout = collector.collect().map(arrays.on_host)
            seen = rollout.observed
            played.append(np.dstack([seen.features, seen.pixels, rollout.rewards, rollout.ended]))
        return np.concatenate(played, 1)
