"""The `reference` and `ops` engines: the same PyTorch code on two sets of operators."""

from contextlib import AbstractContextManager
from types import ModuleType

import torch
from torch import Tensor

from puffer_train.backend.buffers import Decision, HiddenState, Minibatch, Observed, Rollout
from puffer_train.engines.base import Engine, RngKey
from puffer_train.engines.optimizer import Optimizer
from puffer_train.policy import Policy
from puffer_train.policy.arithmetic import Arithmetic


class TorchEngine(Engine):
    def __init__(
        self,
        name: str,
        ops: ModuleType,
        policy: Policy,
        optimizer: Optimizer | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(policy, optimizer)
        self.name, self.ops = name, ops
        self.arithmetic = Arithmetic(ops, dtype)
        # The user's modules may wait for the host, or do more than a graph would repeat.
        self.capturable = name == "ops" and not policy.own_code

    def refresh(self) -> None:
        for weight, place in self._strays():
            place.copy_(weight)

    @torch.no_grad()
    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        head, value = self._one_step(observed, hidden, hidden.state)
        self.ops.sample_actions(
            head,
            value,
            out.actions,
            out.logprobs,
            out.values,
            rng.seed,
            rng.step,
            heads=self.policy.layout.heads,
            log_std=self.policy.log_std,
            masks=observed.masks,
            first_row=rng.first_agent,
            greedy=rng.greedy,
        )

    @torch.no_grad()
    def value(self, observed: Observed, hidden: HiddenState, out: Tensor) -> None:
        out.copy_(self._one_step(observed, hidden, None)[1])

    def fixed_weights(self) -> AbstractContextManager[object]:
        return self.arithmetic.holding_weights()

    @torch.enable_grad()
    def gradient(self, rollout: Rollout, minibatch: Minibatch) -> Tensor:
        def chosen(x: Tensor) -> Tensor:
            return x.index_select(0, minibatch.rows)

        observed = rollout.observed.map(chosen)
        state, resets = chosen(rollout.initial_state), chosen(rollout.resets)
        head, value, _ = self.policy(observed, state, resets, self.arithmetic)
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
            self.optimizer.settings.loss_coefficients,
            heads=self.policy.layout.heads,
            log_std=self.policy.log_std,
            masks=observed.masks,
            valid=chosen(rollout.valid),
            valid_count=minibatch.valid_count,
        )
        minibatch.statistics.copy_(statistics)
        if minibatch.ratios is not None:
            minibatch.ratios.index_copy_(0, minibatch.rows, ratios.to(minibatch.ratios.dtype))
        parts = torch.autograd.grad(loss, self.optimizer.trained, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    def step(self, gradient: Tensor) -> None:
        self.optimizer.step(gradient, self.arithmetic.dtype)
        for weight, place in self._strays():
            weight.copy_(place)

    def _strays(self) -> list[tuple[Tensor, Tensor]]:
        return self.optimizer.strays() if self._optimizer and self.policy.own_code else []

    def _one_step(
        self, observed: Observed, hidden: HiddenState, state_out: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        inputs = (observed[:, None], hidden.state, hidden.resets[:, None])
        head, value, _ = self.policy(*inputs, self.arithmetic, state_out)
        return head[:, 0], value[:, 0]
