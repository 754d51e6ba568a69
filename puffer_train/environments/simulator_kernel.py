"""The usual simulator's step in one launch: see csrc/cuda/simulator.cu."""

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
MOST_METRICS = 64
_OUTCOME, _METRICS = struct.Struct("17q"), struct.Struct(f"{1 + 3 * MOST_METRICS}q")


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
        flags = valid.new_zeros(6, len(valid))
        self.terminated, self.truncated, self.unseen = flags[:3]
        self.faulty, self.counted, self.missed_final = flags[3:]
        self._first_fault = torch.full_like(valid, -1, dtype=torch.int64)
        self._held = [observed.features, self.final.features, valid, *flags, *running]
        self._held += [self._first_fault, *streaks.begin_in(self._first_fault, valid)]
        self._ledger = pack(*observed.features.shape, limit, quota, *self._held)

    def launch(
        self, said: list[Tensor | None], written: list[Array | None], totals: Tensor, step: int
    ) -> None:
        """The arrays are those of `Outcome`, in its order."""
        words: list[int] = []
        for array in (*said, *written, totals):
            words += (0, 0) if array is None else (arrays.address(array), arrays.stride(array))
        arguments = _OUTCOME.pack(*words, step), self._ledger
        self._module.launch_over(self._agents * cuda.WARP, "take_outcome", self._device, *arguments)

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

    def take_first_fault(self) -> list[tuple[int, int, str]]:
        """Its step, agent and text, if there has been one since the last call."""
        codes = self._first_fault.cpu().numpy().copy()
        if not len(agents := (codes >= 0).nonzero()[0]):
            return []
        self._first_fault.fill_(-1)
        agent = int(agents[codes[agents].argmin()])
        step, fault = divmod(int(codes[agent]), len(_FAULTS))
        return [(step, agent, _FAULTS[fault])]
