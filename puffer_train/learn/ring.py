"""Each iteration's sums, kept in a ring on the device until the host asks for them."""

import math
from collections import deque

import numpy as np

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Rollout
from puffer_train.core.environment import Environment
from puffer_train.core.schema import STATISTICS

RING_SIZE = 1024
MEANS = (*STATISTICS, "learning_rate", "reward_per_step", "value_mean")
_SHARES, _THREADS = 32, 512  # of the kernel's sums


class MetricsRing:
    """A row is the learner's statistics, its rate and its values' units, then shares of sums."""

    def __init__(self, environment: Environment, statistics: Array) -> None:
        """`statistics` is the learner's, with a row for each update."""
        self._environment, self._statistics = environment, statistics
        self._device = device = arrays.device_of(statistics)
        on_gpu = cuda.serves(device)
        self._kernels = cuda.module("metrics.cu", PT_THREADS=_THREADS) if on_gpu else None
        # Rewards, values and valid rows, and a native game's totals.
        columns = 3 + (environment.totals.shape[1] if environment.native else 0)
        self._sums = (_SHARES if on_gpu else 1, columns)
        width = arrays.size(statistics) + 3 + math.prod(self._sums)
        self._ring = arrays.full((RING_SIZE, width), "float64", device)
        self._python_totals: deque[Array] = deque()  # which may widen, so no graph can take them

    def record(
        self, iteration: Array, rollout: Rollout, rate: Array, scale: Array, offset: Array
    ) -> None:
        """Write the iteration that the learner has just made, without waiting for the device.

        In the environment's units, a value is itself over `scale`, plus `offset`.
        """
        ring, statistics = self._ring, self._statistics
        totals = self._environment.totals if self._environment.native else None
        summed = (rollout.rewards, rollout.values, rollout.valid)
        if self._kernels:
            self._kernels.launch(
                "record_metrics",
                self._device,
                self._sums,
                _THREADS,
                *(ring, len(ring), iteration, statistics, arrays.size(statistics)),
                *(rate, scale, offset, *summed, arrays.size(rollout.valid)),
                *(totals, self._environment.num_agents),
            )
            return
        xp = arrays.namespace(ring)
        parts = [statistics, rate, scale, offset, *(x.sum(dtype=xp.float64) for x in summed)]
        if totals is not None:
            parts.append(totals.sum(0))
            totals[...] = 0
        ring[iteration % RING_SIZE] = xp.concatenate([part.reshape(-1) for part in parts])

    def record_python_totals(self) -> None:
        if not self._environment.native:
            self._python_totals.append(self._environment.totals.sum(0))
            self._environment.totals[...] = 0

    @np.errstate(all="ignore")
    def read(self, iterations: range) -> list[tuple[dict[str, float], list[float]]]:
        """Each iteration's MEANS, and its sums of the totals. Waits for the device."""
        if not iterations:
            return []
        first, known = iterations.start % RING_SIZE, arrays.size(self._statistics)
        end = first + len(iterations)
        spans = (self._ring[first:end], self._ring[: max(end - RING_SIZE, 0)])
        rows = np.concatenate([arrays.on_host(span) for span in spans])
        statistics = rows[:, :known].reshape(len(rows), *self._statistics.shape)
        rate, scale, offset = rows[:, known : known + 3].T
        shares = rows[:, known + 3 :].reshape(len(rows), *self._sums).sum(1)
        (rewards, values, count), sums = shares[:, :3].T, shares[:, 3:].tolist()
        # replay_error, the last, means something only before the first update.
        columns = [statistics[:, :, :-1].mean(1), statistics[:, 0, -1], rate]
        columns += [rewards / count, values / count / scale + offset]
        if not self._environment.native:
            sums = [self._python_totals.popleft().tolist() for _ in iterations]
        means = [dict(zip(MEANS, row, strict=True)) for row in np.column_stack(columns).tolist()]
        return list(zip(means, sums, strict=True))
