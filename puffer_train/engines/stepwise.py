"""A native game's rollout, made of an engine's single policy steps."""

from typing import TYPE_CHECKING

import torch

from puffer_train.backend.buffers import Rollout
from puffer_train.engines.base import Engine, HiddenState, RngKey

if TYPE_CHECKING:
    from puffer_train.games.environment import NativeEnvironment


def collect_stepwise(
    engine: Engine, game: "NativeEnvironment", hidden: HiddenState, rng: RngKey, rollout: Rollout
) -> None:
    rollout.initial_state.copy_(hidden.state)
    rollout.resets[:, 0] = hidden.resets
    rollout.next_values.zero_()
    unreset = HiddenState(hidden.state, torch.zeros_like(hidden.resets))
    values = torch.empty_like(game.rewards)
    resets = hidden.resets
    rollout.observed[:, 0].copy_(game.observed)
    for step in range(rollout.horizon):
        decision = rollout.decision(step)
        engine.act(rollout.observed[:, step], HiddenState(hidden.state, resets), rng, decision)
        if not game.all_rows_valid:
            rollout.valid[:, step] = game.valid
        following = rollout.observed[:, step + 1] if step + 1 < rollout.horizon else None
        game.step(decision.actions, rollout.rewards[:, step], following)
        resets = torch.logical_or(game.terminated, game.truncated, out=rollout.ended[:, step])
        if not game.all_rows_valid:
            resets |= ~rollout.valid[:, step]
        # Asking whether any episode was cut off would make the host wait for a GPU.
        if game.has_time_limit and (values.is_cuda or game.truncated.any()):
            engine.value(game.final_observed, unreset, values)
            rollout.next_values[:, step] = torch.where(game.truncated, values, 0.0)

    hidden.resets.copy_(resets)
    engine.value(game.observed, hidden, values)
    later = torch.cat([rollout.values[:, 1:], values[:, None]], dim=1)
    torch.where(rollout.ended, rollout.next_values, later, out=rollout.next_values)
    rollout.resets[:, 1:] = rollout.ended[:, :-1]
    if not game.all_rows_valid:
        for numbers in (rollout.rewards, rollout.values, rollout.next_values):
            numbers.masked_fill_(~rollout.valid, 0.0)
