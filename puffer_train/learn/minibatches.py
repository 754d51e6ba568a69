"""Which sequences each of an iteration's updates is made on."""

from dataclasses import replace

import numpy as np

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arguments import pack, view
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Minibatch, Rollout, Settings
from puffer_train.backend.group import Group
from puffer_train.config import TrainConfig
from puffer_train.core.schema import STATISTICS
from puffer_train.learn.schedule import Plan
from puffer_train.learn.targets import BLOCK

_GOLDEN = 2_654_435_769  # 2³² over the golden ratio
_TICKETS = 2**30  # of the likeliest sequence


class Minibatches:
    """One `Minibatch` for each update. They share all but their rows, counts and statistics."""

    def __init__(self, plan: Plan, settings: Settings, iteration: Array, group: Group) -> None:
        self._plan, self._settings, self._iteration, self._group = plan, settings, iteration, group
        self._device = device = arrays.device_of(settings.data)
        sizes = {"agents": plan.agents, "horizon": plan.horizon, "sequences": plan.sequences}
        self._shared = Minibatch.of_sizes(sizes, device)
        self._rows = arrays.full((plan.updates, plan.sequences), "int64", device)
        self._counts = arrays.full((plan.updates,), "float32", device)
        self.statistics = arrays.full((plan.updates, len(STATISTICS)), "float32", device)
        self._kernels = cuda.module("learner.cu") if cuda.serves(device) else None
        if self._kernels:
            self._sizes = arrays.full((plan.agents,), "float32", device)
            self._ends = arrays.full((plan.agents,), "int64", device)
        else:
            self._order = arrays.placed(np.arange(arrays.size(self._rows)), device)
        self.each: list[Minibatch] = []

    def reset(self, train: TrainConfig) -> None:
        """Put in what holds until an update writes otherwise."""
        shared, plan = self._shared, self._plan
        arrays.fill(shared.weights, 1)
        arrays.fill(self._counts, plan.sequences * plan.horizon)
        arrays.copy(shared.advantage_moments, np.array([0, 1], np.float32))
        shared.ratios = arrays.clone(shared.returns) if train.vtrace else None
        self.each = [
            replace(
                shared,
                rows=self._rows[number],
                valid_count=self._counts[number : number + 1],
                statistics=self.statistics[number],
            )
            for number in range(plan.updates)
        ]

    def begin(self) -> None:
        """Go round the agents, from where the last iteration stopped."""
        count, agents = arrays.size(self._rows), self._plan.agents
        if self._kernels:
            arguments = (self._iteration, count, agents, self._rows)
            self._kernels.launch_over(count, "rows_in_turn", self._device, *arguments)
        else:
            turns = (self._iteration * count + self._order) % agents
            self._rows[...] = turns.reshape(self._rows.shape)
        if self._shared.ratios is not None:
            arrays.fill(self._shared.ratios, 1)

    def prioritize(self, number: int) -> None:
        """Draw an update's rows anew, each with P ∝ (Σ|A|)^α and the weight (N · P)^−β.

        The draws are evenly spaced along the cumulative distribution, from a start that moves on
        with each update. That keeps each row's expected share, with less noise than independent
        draws have. The sums are of whole numbers, so that their order does not matter.
        """
        batch, plan, settings, device = self.each[number], self._plan, self._settings, self._device
        if self._kernels:
            sums = (batch.advantages, plan.agents, plan.horizon, self._sizes)
            self._kernels.launch_over(plan.agents * cuda.WARP, "sum_magnitudes", device, *sums)
            counts = (plan.agents, plan.sequences, plan.updates, number, _TICKETS, _GOLDEN)
            own = pack(self._sizes, self._ends, self._iteration, settings.data, *counts)
            self._kernels.launch("draw_by_priority", device, 1, BLOCK, own, view(batch))
            return
        xp, sizes = arrays.namespace(batch.rows), abs(batch.advantages).sum(1)
        shares = xp.nan_to_num(sizes / sizes.max(), nan=1.0) ** settings["prio_alpha"]
        tickets = xp.asarray(shares * _TICKETS, dtype=xp.int64)
        ends = tickets.cumsum(0)
        draw = self._iteration * plan.updates + number
        start = xp.asarray((draw + 1) * _GOLDEN % 2**32, dtype=xp.float64) / 2**32
        points = (self._order[: plan.sequences] + start) / plan.sequences * ends[-1]
        rows = xp.searchsorted(ends, xp.asarray(points, dtype=xp.int64), side="right")
        batch.rows[...] = rows.clip(max=plan.agents - 1)
        odds = xp.asarray(tickets[batch.rows], dtype=xp.float64) * plan.agents / ends[-1]
        batch.weights[...] = odds ** -settings["prio_beta"]

    def count_valid(self, numbers: slice, rollout: Rollout) -> None:
        """The processes' mean count, as it is their mean gradient that is applied."""
        rows, counts, processes = self._rows[numbers], self._counts[numbers], self._group.size
        least = int(processes == 1)
        if self._kernels:
            arguments = (rollout.valid, rollout.horizon, rows, counts, rows.shape[1], least)
            self._kernels.launch("count_valid", self._device, len(rows), BLOCK, *arguments)
        else:
            counts[...] = rollout.valid[rows].sum((1, 2)).clip(min=least)
        self._group.sum_(counts)
        if processes > 1:
            arrays.tensor(counts).clamp_(min=1).div_(processes)
