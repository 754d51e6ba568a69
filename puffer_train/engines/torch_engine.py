"""The `reference` and `ops` engines: the same PyTorch code on two sets of operators."""

from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from puffer_train import ops
from puffer_train.backend.arrays import Array, tensor
from puffer_train.backend.buffers import Decision, HiddenState, Minibatch, Observed, Rollout
from puffer_train.core.notes import note
from puffer_train.engines import fused_cpu
from puffer_train.engines.base import Engine, Optimizer, RngKey
from puffer_train.engines.optimizer import TorchOptimizer
from puffer_train.ops import reference
from puffer_train.policy.arithmetic import Arithmetic
from puffer_train.policy.encoders import ImageEncoder
from puffer_train.policy.network import Network
from puffer_train.policy.weights import Weights


class TorchEngine(Engine):
    def __init__(
        self, name: str, weights: Weights, optimizer: Optimizer | None, precision: str = "float32"
    ) -> None:
        super().__init__(weights, optimizer)
        self.name, self.ops, self.policy = name, ops if name == "ops" else reference, weights.module
        if optimizer is not None:
            flat = tensor(weights.parameters)
            self._stepper = TorchOptimizer(self.policy.trained(), flat, optimizer)
            self.trained = self._stepper.trained  # what the gradient is of, in its order
            self._coefficients = tensor(optimizer.settings.loss_coefficients)
        self.arithmetic = self._arithmetic_in(precision)
        self.precision = precision if self.arithmetic.image_dtype else "float32"
        # The user's modules may wait for the host, or do more than a graph would repeat.
        self.capturable = name == "ops" and not weights.own_code

    def _arithmetic_in(self, precision: str) -> Arithmetic:
        if precision != "bfloat16":
            return Arithmetic(self.ops)
        if self.weights.device.type == "cpu":  # only convolutions are large enough to gain there
            images = any(isinstance(x, ImageEncoder) for x in self.policy.modules())
            gains = images and self.ops is ops and fused_cpu.has_bfloat16()
            return Arithmetic(self.ops, None, torch.bfloat16 if gains else None)
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return Arithmetic(self.ops, torch.bfloat16)
        note("Computing in float32, as this GPU has no bfloat16 arithmetic.")
        return Arithmetic(self.ops)

    def refresh(self) -> None:
        for weight, place in self._strays():
            place.copy_(weight)

    @torch.no_grad()
    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        observed, hidden, out = observed.tensors(), hidden.tensors(), out.tensors()
        head, value = self._one_step(observed, hidden, hidden.state)
        self.ops.sample_actions(
            head,
            value,
            out.actions,
            out.logprobs,
            out.values,
            rng.seed,
            tensor(rng.step),
            heads=self.policy.layout.heads,
            log_std=self.policy.log_std,
            masks=observed.masks,
            first_row=rng.first_agent,
            greedy=rng.greedy,
        )

    @torch.no_grad()
    def value(self, observed: Observed, hidden: HiddenState, out: Array) -> None:
        tensor(out).copy_(self._one_step(observed.tensors(), hidden.tensors(), None)[1])

    def fixed_weights(self) -> AbstractContextManager[object]:
        return self.arithmetic.holding_weights()

    @torch.enable_grad()
    def gradient(self, rollout: Rollout, minibatch: Minibatch) -> Tensor:
        loss = self.loss(rollout.tensors(), minibatch.tensors())
        parts = torch.autograd.grad(loss, self.trained, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    def loss(self, rollout: Rollout, minibatch: Minibatch) -> Tensor:
        observed, head, value, _ = self.replay(rollout, minibatch.rows)
        return self.ppo_loss(rollout, minibatch, head, value, observed.masks)

    def replay(
        self, rollout: Rollout, rows: Tensor
    ) -> tuple[Observed, Tensor, Tensor, Tensor | None]:
        """These agents' observations, heads and values, and the built-in network's last layer."""
        chosen, policy = partial(_take, rows), self.policy
        observed = rollout.observed.map(chosen)
        inputs = (observed, chosen(rollout.initial_state), chosen(rollout.resets), self.arithmetic)
        if not isinstance(policy.network, Network):
            head, value, _ = policy(*inputs)
            return observed, head, value, None
        hidden, _ = policy.network.embed(policy.scaler, *inputs)
        return observed, *policy.network.decode(hidden, self.arithmetic), hidden

    def ppo_loss(
        self, rollout: Rollout, minibatch: Minibatch, head: Tensor, value: Tensor, masks: Tensor
    ) -> Tensor:
        """It also writes the minibatch's statistics and ratios."""
        chosen = partial(_take, minibatch.rows)
        loss, statistics, ratios = self.ops.ppo_loss(
            head,
            value,
            chosen(rollout.actions),
            chosen(rollout.logprobs),
            chosen(minibatch.advantages),
            minibatch.weights,
            chosen(rollout.values),
            chosen(minibatch.returns),
            minibatch.advantage_moments,
            self._coefficients,
            heads=self.policy.layout.heads,
            log_std=self.policy.log_std,
            masks=masks,
            valid=chosen(rollout.valid),
            valid_count=minibatch.valid_count,
        )
        minibatch.statistics.copy_(statistics)
        if minibatch.ratios is not None:
            minibatch.ratios.index_copy_(0, minibatch.rows, ratios.to(minibatch.ratios.dtype))
        return loss

    def step(self, gradient: Tensor) -> None:
        self._stepper.step(gradient, self.arithmetic.dtype)
        for weight, place in self._strays():
            weight.copy_(place)

    def _strays(self) -> list[tuple[Tensor, Tensor]]:
        return self._stepper.strays() if self._optimizer and self.policy.own_code else []

    def _one_step(
        self, observed: Observed, hidden: HiddenState, state_out: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        inputs = (observed[:, None], hidden.state, hidden.resets[:, None])
        head, value, _ = self.policy(*inputs, self.arithmetic, state_out)
        return head[:, 0], value[:, 0]


def _take(rows: Tensor, array: Tensor) -> Tensor:
    """On a GPU, `index_select` copies up to 16 rows one after the other."""
    return array[rows] if array.is_cuda else array.index_select(0, rows)
