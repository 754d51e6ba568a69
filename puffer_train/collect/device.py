"""Fills a rollout from an environment that steps on tensors: a native game, or a simulator."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from puffer_train.backend.buffers import HiddenState
from puffer_train.backend.graphs import Replayed
from puffer_train.collect.base import Collector, bootstrap
from puffer_train.games.environment import NativeEnvironment

if TYPE_CHECKING:  # it loads Gymnasium, which a native game does without
    from puffer_train.environments.simulator import Simulator


class DeviceCollector(Collector):
    """On a GPU it never makes the host wait, so a native game's rollout can be one graph."""

    environment: "NativeEnvironment | Simulator"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        on_gpu = self.hidden.state.is_cuda
        self._steps = Replayed(on_gpu and self.environment.native and self.engine.capturable)

    def warm_up(self) -> None:
        self._steps.capture(self._take_steps)

    def _play(self, restarted: bool) -> None:
        if restarted:
            self.hidden.resets.fill_(True)
        self._steps.run(self._take_steps)

    def _take_steps(self) -> None:
        environment, engine = self.environment, self.engine
        rollout, hidden = self.rollout, self.hidden
        observed, resets = rollout.observed, hidden.resets
        truncated = torch.zeros_like(rollout.ended)
        unseen = None if environment.unseen is None else torch.zeros_like(truncated)
        same_episode = HiddenState(hidden.state, torch.zeros_like(resets))
        rollout.initial_state.copy_(hidden.state)
        rollout.resets[:, 0] = resets
        observed[:, 0].copy_(environment.observed)
        with engine.fixed_weights():
            for step in range(rollout.horizon):
                decision = rollout.decision(step)
                engine.act(observed[:, step], HiddenState(hidden.state, resets), self.rng, decision)
                if not environment.all_rows_valid:
                    rollout.valid[:, step] = environment.valid
                following = observed[:, step + 1] if step + 1 < rollout.horizon else None
                environment.step(decision.actions, rollout.rewards[:, step], following)

                resets = rollout.ended[:, step]
                torch.logical_or(environment.terminated, environment.truncated, out=resets)
                if not environment.all_rows_valid:
                    resets |= ~rollout.valid[:, step]  # whoever sat it out starts afresh too
                if self._may_have_truncated():
                    truncated[:, step] = environment.truncated
                    if unseen is not None:
                        unseen[:, step] = environment.unseen  # type: ignore[assignment]
                    if (final := environment.final_observed) is not None:
                        engine.value(final, same_episode, rollout.next_values[:, step])
            hidden.resets.copy_(resets)
            last_values = rollout.values.new_empty(rollout.agents)
            engine.value(environment.observed, hidden, last_values)
        rollout.resets[:, 1:] = rollout.ended[:, :-1]
        bootstrap(
            rollout, torch.cat([rollout.values[:, 1:], last_values[:, None]], 1), truncated, unseen
        )

    def _may_have_truncated(self) -> bool:
        # Asking a GPU would make the host wait.
        truncated: Tensor = self.environment.truncated
        return self.environment.truncates and (truncated.is_cuda or bool(truncated.any()))


class FusedCollector(DeviceCollector):
    """The engine plays a native game's whole rollout in one call."""

    environment: NativeEnvironment

    def _take_steps(self) -> None:
        self.engine.collect(self.environment, self.hidden, self.rng, self.rollout)
