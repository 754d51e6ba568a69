"""The usual simulator's step in one launch: see csrc/cuda/simulator.cu."""

import ctypes
import struct

import torch
from torch import Tensor

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arguments import pack
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Observed
from puffer_train.core.device import Device
from puffer_train.core.spaces import Spaces
from puffer_train.core.spaces.tensors import NOT_FINITE
from puffer_train.environments.adapters.gym import DoneStreaks

BAD_REWARD, IN_FINAL_STEP = "the reward is not finite", "in the final step, {}"
_FAULTS = (NOT_FINITE, BAD_REWARD, IN_FINAL_STEP.format(NOT_FINITE))
MOST_METRICS, _MOST_PARTS = 64, 4
_OUTCOME = struct.Struct(f"{2 * 3 * _MOST_PARTS + 13}q")
_METRICS = struct.Struct(f"{1 + 3 * MOST_METRICS}q")


def suits(spaces: Spaces, device: Device) -> bool:
    numbers = all(part.leaf.use == "numbers" for part in spaces.observation_parts)
    return numbers and not spaces.layout.masked and cuda.serves(device)


class OutcomeKernel:
    """It changes the arrays that it is given in place, and shows each step in its attributes."""

    def __init__(
        self,
        device: Device,
        observed: Observed,
        valid: Tensor,
        running: tuple[Tensor, Tensor, Tensor],
        streaks: DoneStreaks,
        limit: int | None,
        quota: int | None,
    ) -> None:
        """`running` are each agent's return, its length and its count of finished episodes."""
        self._device, self._module, self._agents = device, cuda.module("simulator.cu"), len(valid)
        self.final = Observed(observed.features.clone(), observed.pixels, observed.masks)
        flags = valid.new_zeros(5, len(valid))
        self.terminated, self.truncated, self.unseen = flags[:3]
        self.faulty, self.counted = flags[3:]
        # Each agent's first fault, and then whether a final observation was missed.
        self._findings = torch.full((len(valid) + 1,), -1, dtype=torch.int64, device=valid.device)
        self._held = [observed.features, self.final.features, valid, *flags, *running]
        self._held += [self._findings, *streaks.begin_in(running[2], valid)]
        ledger = pack(*observed.features.shape, limit, quota, *self._held)
        self._outcome = ctypes.create_string_buffer(_OUTCOME.size)
        self._launch = self._module.prepared_over(
            self._agents * cuda.WARP, "take_outcome", device, self._outcome, ledger
        )

    def launch(
        self,
        observations: tuple[list[Tensor], list[Tensor]],
        columns: tuple[Tensor, Tensor, Tensor],
        written: tuple[Array | None, Array],
        totals: Tensor,
        step: int,
    ) -> None:
        """The arrays are those of `Outcome`, in its order."""
        words: list[int] = []
        held = [x if len(x) <= _MOST_PARTS else [torch.cat(x, 1)] for x in observations]
        for parts in held:
            for part in parts:
                words += part.data_ptr(), part.stride()[0], part.shape[1]
            words += (0, 0, 0) * (_MOST_PARTS - len(parts))
        for column in columns:
            words += column.data_ptr(), column.stride()[0]
        for array in written:
            view = None if array is None else arrays.tensor(array)
            words += (0, 0) if view is None else (view.data_ptr(), view.stride()[0])
        _OUTCOME.pack_into(self._outcome, 0, *words, totals.data_ptr(), totals.stride()[0], step)
        self._launch()

    def count(
        self, values: list[Tensor], columns: list[int], totals: Tensor, infinite: Tensor
    ) -> None:
        """Metrics of the episodes that have just ended: float32, and one for each agent or all."""
        words = [len(values)]
        for x, column in zip(values, columns, strict=True):
            words += x.data_ptr(), x.stride(0) if x.numel() > 1 else 0, column
        metrics = _METRICS.pack(*words, *[0] * (3 * (MOST_METRICS - len(values))))
        arguments = metrics, self.counted, totals, totals.stride(0), infinite, self._agents
        self._module.launch_over(self._agents, "count_metrics", self._device, *arguments)

    def take_findings(self) -> tuple[list[tuple[int, int, str]], bool]:
        """Since the last call: the step, agent and text of the first fault, if there has been one,
        and whether an episode was truncated without a final observation."""
        findings = self._findings.cpu().numpy().copy()
        if findings.max() < 0:
            return [], False
        self._findings.fill_(-1)
        codes, missed_final = findings[:-1], bool(findings[-1] >= 0)
        if not len(agents := (codes >= 0).nonzero()[0]):
            return [], missed_final
        agent = int(agents[codes[agents].argmin()])
        step, fault = divmod(int(codes[agent]), len(_FAULTS))
        return [(step, agent, _FAULTS[fault])], missed_final
