"""Training on the user's own loss (docs/own-loss.md): what it is given, and its own parameters."""

from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from puffer_train.backend.arrays import Array, tensor
from puffer_train.backend.buffers import Minibatch, Observed, Rollout
from puffer_train.backend.group import Group
from puffer_train.core.errors import RunError, UsageError
from puffer_train.core.notes import note
from puffer_train.core.spaces.tensors import TensorCodec
from puffer_train.engines.base import Optimizer
from puffer_train.engines.optimizer import TorchOptimizer
from puffer_train.engines.torch_engine import TorchEngine
from puffer_train.ops import reference
from puffer_train.policy import Loss
from puffer_train.policy.module import Policy, flatten
from puffer_train.policy.weights import Weights


@dataclass
class Batch:
    """B sequences of T steps. Each field is (B, T), but for the (B, T, width) actions."""

    _observed: Observed
    _policy: Policy
    _codec: TensorCodec
    _count: Tensor  # of the valid steps
    actions: Tensor
    logprobs: Tensor
    values: Tensor
    rewards: Tensor
    advantages: Tensor
    returns: Tensor
    resets: Tensor
    ended: Tensor
    valid: Tensor

    @cached_property
    def observations(self) -> Any:
        """As the environment gave them, nested as its space is."""
        return self._codec.restore(*self._observed.arrays().values())

    @cached_property
    def features(self) -> Tensor:
        """(B, T, F): flat and scaled, as the policy sees them."""
        return self._policy.scaler(self._observed.features)

    @property
    def masks(self) -> Tensor | None:
        return self._observed.masks if self._observed.masks.shape[-1] else None

    def mean(self, values: Tensor) -> Tensor:
        """Of (B, T) numbers, over the valid steps, as PPO's terms are averaged."""
        if values.shape != self.valid.shape:
            raise UsageError(
                f"batch.mean takes one number for each step, {tuple(self.valid.shape)}, not "
                f"{tuple(values.shape)}."
            )
        return values.where(self.valid, 0).sum() / self._count[0]


class BatchOutputs:
    """What the policy makes of the batch now, with gradients. What it lacks is None."""

    def __init__(self, batch: Batch, head: Tensor, value: Tensor, hidden: Tensor | None) -> None:
        self._batch, self._head, layout = batch, head.float(), batch._policy.layout
        self._heads, self.log_std = layout.heads, batch._policy.log_std
        self.value, self.hidden = value.float(), None if hidden is None else hidden.float()
        self.logits = self._head[..., : layout.logits] if layout.heads else None
        self.mean = self._head[..., layout.logits :] if layout.continuous else None
        self.std = None if self.log_std is None else self.log_std.exp()

    def logprob(self, actions: Tensor | None = None) -> Tensor:
        """(B, T), of the actions that were played, or of others in the same form."""
        played = self._batch.actions
        if actions is not None and actions.shape not in (played.shape, played.squeeze(-1).shape):
            raise UsageError(
                f"outputs.logprob takes actions of shape {tuple(played.shape)}, as batch.actions "
                f"has, not {tuple(actions.shape)}."
            )
        return self._judged(played if actions is None else actions.reshape_as(played))[0]

    @property
    def entropy(self) -> Tensor:
        return self._judged(self._batch.actions)[1]

    def _judged(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        distribution = (self._heads, self.log_std, self._batch.masks)
        return reference.logprob_and_entropy(self._head, actions.float(), *distribution)


class OwnLossEngine(TorchEngine):
    """The loss's parameters have an optimiser of their own, under the same settings."""

    def __init__(
        self, name: str, weights: Weights, optimizer: Optimizer, precision: str, loss: Loss
    ) -> None:
        super().__init__(name, weights, optimizer, precision)
        if isinstance(loss, type) or not callable(loss):
            raise UsageError(
                "loss must be a function of (batch, outputs, ppo), or a torch.nn.Module whose "
                f"forward takes those, not {loss!r:.80}."
            )
        self.capturable, self._loss, self._looked = False, loss, False
        self._codec = TensorCodec(weights.spaces).to(weights.device)
        self._module = (loss if isinstance(loss, nn.Module) else nn.Module()).to(weights.device)
        own = {k: x for k, x in self._module.named_parameters() if x.requires_grad}
        self._own: TorchOptimizer | None = None
        for key, weight in own.items():
            if nn.parameter.is_lazy(weight) or weight.dtype != torch.float32:
                raise UsageError(f"The loss's parameter {key} must be float32, and not lazy.")
        if own:
            flat = flatten([*own.values()])
            second = Optimizer(
                optimizer.kind, SimpleNamespace(device=weights.device, parameters=flat)
            )
            second.settings, self._state = optimizer.settings, second.state
            self._own = TorchOptimizer(own, flat, second)
            self.trained = [*self.trained, *own.values()]

    def agree(self, group: Group) -> None:
        if self._own:
            group.sum_(self._own.parameters.mul_(group.rank == 0))

    def saved(self) -> dict[str, Array]:
        moments = self._state.saved() if self._own else {}
        own = {f"module.{name}": x for name, x in self._module.state_dict().items()}
        return super().saved() | {f"loss.{name}": x for name, x in (own | moments).items()}

    def loss(self, rollout: Rollout, minibatch: Minibatch) -> Tensor:
        observed, head, value, hidden = self.replay(rollout, minibatch.rows)
        ppo = self.ppo_loss(rollout, minibatch, head, value, observed.masks)
        steps = {name: x[minibatch.rows] for name, x in _by_step(rollout, minibatch).items()}
        batch = Batch(observed, self.policy, self._codec, minibatch.valid_count, **steps)
        return self._checked(self._loss(batch, BatchOutputs(batch, head, value, hidden), ppo))

    def step(self, gradient: Tensor) -> None:
        count = len(tensor(self.weights.parameters))
        super().step(gradient[:count])
        if self._own:
            for weight, place in self._own.strays():
                place.copy_(weight)
            self._own.step(gradient[count:], self.arithmetic.dtype)
            for weight, place in self._own.strays():
                weight.copy_(place)

    def _checked(self, total: Any) -> Tensor:
        if not isinstance(total, Tensor) or total.numel() != 1:
            found = f"shape {tuple(total.shape)}" if isinstance(total, Tensor) else repr(total)
            raise UsageError(f"The loss must return a tensor of one number, not {found:.80}.")
        if not total.requires_grad:
            raise UsageError("The loss has no gradient. Compute it from `outputs` or `ppo`.")
        if not total.isfinite():
            raise RunError(f"The loss that was given to Trainer came out as {total.item()}.")
        if not self._looked and {*map(id, _leaves(total))} - {*map(id, self.trained)}:
            note(
                "The loss uses parameters that are not its own, so they are neither trained nor "
                "saved. Make it a torch.nn.Module that holds them, or freeze them."
            )
        self._looked = True
        return total.reshape(())


def _by_step(rollout: Rollout, minibatch: Minibatch) -> dict[str, Any]:
    recorded = ("actions", "logprobs", "values", "rewards", "resets", "ended", "valid")
    targets = {"advantages": minibatch.advantages, "returns": minibatch.returns}
    return {name: getattr(rollout, name) for name in recorded} | targets


def _leaves(total: Tensor) -> list[Tensor]:
    """The tensors that a gradient would reach."""
    seen, waiting = set(), [total.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
