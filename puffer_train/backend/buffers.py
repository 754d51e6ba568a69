"""The preallocated buffers that a collector fills and the learner reads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from puffer_train.core.schema import Layout


@dataclass
class Observed:
    """What agents see, raw, under any leading dimensions. Parts of width 0 are empty tensors."""

    features: Tensor  # (..., features) float32
    pixels: Tensor  # (..., pixels) uint8
    masks: Tensor  # (..., logits) bool, or (..., 0) where every action is always legal

    @classmethod
    def allocate(cls, layout: Layout, shape: tuple[int, ...], device: torch.device) -> "Observed":
        mask_size = layout.logits if layout.masked else 0
        return cls(
            features=torch.zeros(*shape, layout.features, device=device),
            pixels=torch.zeros(*shape, layout.pixels, dtype=torch.uint8, device=device),
            masks=torch.ones(*shape, mask_size, dtype=torch.bool, device=device),
        )

    def __getitem__(
        self, index: int | slice | Tensor | tuple[int | slice | None, ...]
    ) -> "Observed":
        return Observed(self.features[index], self.pixels[index], self.masks[index])

    def copy_(self, other: "Observed") -> None:
        self.features.copy_(other.features)
        self.pixels.copy_(other.pixels)
        self.masks.copy_(other.masks)


@dataclass
class Decision:
    """Where a policy step writes its results. The rows may be strided views of a rollout."""

    actions: Tensor  # (n, action_size) float32
    logprobs: Tensor  # (n,)
    values: Tensor  # (n,)


@dataclass
class Rollout:
    """N agents' sequences of T steps, each contiguous in memory.

    A row that is not `valid` holds finite numbers, a mask that allows its action, and 0 for its
    reward, value and next value. No advantage flows back through it.
    """

    initial_state: Tensor  # (N, state_size) the memory before step 0 and before its reset
    observed: Observed  # (N, T, ...)
    resets: Tensor  # (N, T) bool: the memory was cleared before this step
    actions: Tensor  # (N, T, action_size)
    logprobs: Tensor  # (N, T)
    values: Tensor  # (N, T) in the learner's reward scale
    rewards: Tensor  # (N, T) as the environment paid them
    next_values: Tensor  # (N, T) 0 at termination, the final observation's at a time limit
    ended: Tensor  # (N, T) bool: terminated or cut off
    valid: Tensor  # (N, T) bool
    # (features,) the largest since they were last zeroed, from an engine that finds them cheaply
    magnitudes: Tensor | None = None

    @classmethod
    def allocate(
        cls, layout: Layout, agents: int, horizon: int, state_size: int, device: torch.device
    ) -> "Rollout":
        def numbers(*extra: int) -> Tensor:
            return torch.zeros(agents, horizon, *extra, device=device)

        def flags(value: bool) -> Tensor:
            return torch.full((agents, horizon), value, device=device)

        return cls(
            initial_state=torch.zeros(agents, state_size, device=device),
            observed=Observed.allocate(layout, (agents, horizon), device),
            resets=flags(False),
            actions=numbers(layout.action_size),
            logprobs=numbers(),
            values=numbers(),
            rewards=numbers(),
            next_values=numbers(),
            ended=flags(False),
            valid=flags(True),
        )

    @property
    def agents(self) -> int:
        return self.rewards.shape[0]

    @property
    def horizon(self) -> int:
        return self.rewards.shape[1]

    def decision(self, step: int, agents: slice = slice(None)) -> Decision:
        return Decision(
            self.actions[agents, step], self.logprobs[agents, step], self.values[agents, step]
        )
