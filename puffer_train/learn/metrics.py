"""Each iteration's figures, kept in a ring on the device until the host asks for them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from puffer_train.backend import cuda
from puffer_train.backend.buffers import Rollout
from puffer_train.core.environment import TOTALS, Environment, metric_sums
from puffer_train.core.results import Evaluation, Summary
from puffer_train.engines.base import STATISTICS
from puffer_train.learn.learner import Learner

Metrics = dict[str, float]

RING_SIZE = 1024
_SHARES, _THREADS = 32, 512  # of the kernel's sums
_PER_ITERATION = (*STATISTICS, "learning_rate", "reward_per_step", "value_mean")
_RESULTS = (*Summary.__annotations__, *Evaluation.__annotations__)
_OURS = {*_PER_ITERATION, *TOTALS, *_RESULTS, "step", "to_dict"}


def metric_key(name: str) -> str:
    """What an environment's own figure is reported as."""
    return f"env_{name}" if name in _OURS or name.endswith("_seconds") else name


class _Mean(float):
    """Remembers how many episodes gave it, so that it can be merged with others."""

    count: float

    @classmethod
    def of(cls, total: float, count: float) -> "_Mean":
        mean = cls(total / count if count else math.nan)
        mean.count = count
        return mean


class MetricsRing:
    """A row is the learner's statistics, its rate and its reward scale, then shares of sums."""

    def __init__(
        self, environment: Environment, learner: Learner, *, use_cuda: bool | None = None
    ) -> None:
        """`use_cuda` runs the kernel whatever the device, as an emulator needs."""
        self.environment, self.learner = environment, learner
        statistics = learner.statistics
        if use_cuda is None:
            use_cuda = statistics.is_cuda and learner.engine.name != "reference"
        self._module = cuda.module("metrics.cu", PT_THREADS=_THREADS) if use_cuda else None
        # Rewards, values and valid rows, and the environment's totals if they are on the device.
        columns = 3 + (environment.totals.shape[1] if environment.on_device else 0)
        self._sums = (_SHARES if use_cuda else 1, columns)
        self._widths = [statistics.numel(), 1, 1, math.prod(self._sums)]
        self._ring = statistics.new_zeros(RING_SIZE, sum(self._widths), dtype=torch.float64)
        self._host_totals: dict[int, Tensor] = {}  # a Python environment's, which may widen

    def record(self, rollout: Rollout) -> None:
        """Write the iteration that the learner has just made, without waiting for the device."""
        learner, ring = self.learner, self._ring
        totals = self.environment.totals if self.environment.on_device else None
        rate, scale = learner.settings["learning_rate"], learner.reward_scaler.scale
        summed = (rollout.rewards, rollout.values, rollout.valid)
        if self._module:
            self._module.launch(
                "record_metrics",
                ring.device,
                self._sums,
                _THREADS,
                *(ring, len(ring), learner.iteration),
                *(learner.statistics, learner.statistics.numel(), rate, scale),
                *(*summed, rollout.valid.numel(), totals, self.environment.num_agents),
            )
            return
        sums = [part.sum(dtype=torch.float32)[None] for part in summed]
        row = torch.cat([learner.statistics.flatten(), rate[None], scale[None], *sums]).double()
        if totals is not None:
            row = torch.cat([row, totals.sum(0)])
            totals.zero_()
        ring.index_copy_(0, learner.iteration % RING_SIZE, row[None])

    def record_on_host(self, iteration: int) -> None:
        if not self.environment.on_device:
            self._host_totals[iteration] = self.environment.totals.sum(0)
            self.environment.totals.zero_()

    def read(self, iterations: range) -> list[Metrics]:
        """Waits for the device."""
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
        statistics = statistics.view(len(rows), self.learner.plan.updates, -1)
        # replay_error, the last, means something only before the first update.
        columns = [statistics[:, :, :-1].mean(1), statistics[:, 0, -1:], rate]
        columns += [rewards / count, values / count / scale]
        sums = totals.tolist()
        if not self.environment.on_device:
            sums = [self._host_totals.pop(iteration).tolist() for iteration in iterations]
        return [
            self._episodes(own_sums) | dict(zip(_PER_ITERATION, own, strict=True))
            for own, own_sums in zip(torch.cat(columns, dim=1).tolist(), sums, strict=True)
        ]

    def _episodes(self, sums: list[float]) -> Metrics:
        means = {
            name: total / sums[0] if sums[0] else math.nan
            for name, total in zip(TOTALS, sums, strict=False)
            if name not in ("episodes", "episode_return_squared", "cut_off")
        }
        for name, (total, count) in metric_sums(self.environment, sums).items():
            means[metric_key(name)] = _Mean.of(total, count)
        return means | {"episodes": round(sums[0])}


def merge_metrics(parts: Sequence[Metrics]) -> Metrics:
    """One report of several iterations or processes. With no episode, their means are NaN."""
    if len(parts) == 1:
        return parts[0]
    merged: Metrics = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        if name == "episodes":
            merged[name] = sum(part[name] for part in parts)
        elif name == "learning_rate":
            merged[name] = parts[-1][name]
        elif name in _PER_ITERATION:
            merged[name] = sum(part[name] for part in parts) / len(parts)
        else:
            pairs = [
                (p[name], getattr(p[name], "count", p["episodes"])) for p in parts if name in p
            ]
            total = sum(x * count for x, count in pairs if count)
            merged[name] = _Mean.of(total, sum(count for _, count in pairs))
    return merged
