"""Each iteration's sums, kept in a ring on the device until the host asks for them."""

import math
from collections import deque

import torch
from torch import Tensor

from puffer_train.backend import cuda
from puffer_train.backend.buffers import Rollout
from puffer_train.core.environment import Environment
from puffer_train.core.schema import STATISTICS

RING_SIZE = 1024
MEANS = (*STATISTICS, "learning_rate", "reward_per_step", "value_mean")
_SHARES, _THREADS = 32, 512  # of the kernel's sums


class MetricsRing:
    """A row is the learner's statistics, its rate and its reward scale, then shares of sums."""

    def __init__(self, environment: Environment, statistics: Tensor, *, use_cuda: bool) -> None:
        """`statistics` is the learner's, with a row for each update."""
        self._environment, self._statistics = environment, statistics
        self._module = cuda.module("metrics.cu", PT_THREADS=_THREADS) if use_cuda else None
        # Rewards, values and valid rows, and a native game's totals.
        columns = 3 + (environment.totals.shape[1] if environment.native else 0)
        self._sums = (_SHARES if use_cuda else 1, columns)
        self._widths = [statistics.numel(), 1, 1, math.prod(self._sums)]
        self._ring = statistics.new_zeros(RING_SIZE, sum(self._widths), dtype=torch.float64)
        self._python_totals: deque[Tensor] = deque()  # which may widen, so no graph can take them

    def record(self, iteration: Tensor, rollout: Rollout, rate: Tensor, scale: Tensor) -> None:
        """Write the iteration that the learner has just made, without waiting for the device."""
        ring, statistics = self._ring, self._statistics
        totals = self._environment.totals if self._environment.native else None
        summed = (rollout.rewards, rollout.values, rollout.valid)
        if self._module:
            self._module.launch(
                "record_metrics",
                ring.device,
                self._sums,
                _THREADS,
                *(ring, len(ring), iteration, statistics, statistics.numel(), rate, scale),
                *(*summed, rollout.valid.numel(), totals, self._environment.num_agents),
            )
            return
        sums = [part.sum(dtype=torch.float32)[None] for part in summed]
        row = torch.cat([statistics.flatten(), rate[None], scale[None], *sums]).double()
        if totals is not None:
            row = torch.cat([row, totals.sum(0)])
            totals.zero_()
        ring.index_copy_(0, iteration % RING_SIZE, row[None])

    def record_python_totals(self) -> None:
        if not self._environment.native:
            self._python_totals.append(self._environment.totals.sum(0))
            self._environment.totals.zero_()

    def read(self, iterations: range) -> list[tuple[dict[str, float], list[float]]]:
        """Each iteration's MEANS, and its sums of the totals. Waits for the device."""
        if not iterations:
            return []
        # Plain copies: indexing would have a GPU load another kernel in the middle of the run.
        first = iterations.start % RING_SIZE
        end = first + len(iterations)
        rows = self._ring[first:end].cpu()
        if end > RING_SIZE:
            rows = torch.cat([rows, self._ring[: end - RING_SIZE].cpu()])
        statistics, rate, scale, shares = rows.split(self._widths, dim=1)
        rewards, values, count, totals = (
            shares.unflatten(1, self._sums).sum(1).tensor_split([1, 2, 3], 1)
        )
        statistics = statistics.view(len(rows), *self._statistics.shape)
        # replay_error, the last, means something only before the first update.
        columns = [statistics[:, :, :-1].mean(1), statistics[:, 0, -1:], rate]
        columns += [rewards / count, values / count / scale]
        sums = totals.tolist()
        if not self._environment.native:
            sums = [self._python_totals.popleft().tolist() for _ in iterations]
        means = [dict(zip(MEANS, row, strict=True)) for row in torch.cat(columns, dim=1).tolist()]
        return list(zip(means, sums, strict=True))
