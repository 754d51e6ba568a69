"""A trained policy on its own: raw observations in, the environment's own actions out."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from puffer_train.backend.buffers import Observed
from puffer_train.backend.devices import own_defaults
from puffer_train.config import Config
from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import SpaceError, Spaces
from puffer_train.ops import reference
from puffer_train.policy import Code, Policy
from puffer_train.runs.saved import RunPath, TrainedPolicy, open_run


class Agent(TrainedPolicy):
    """Acts in plain PyTorch on the CPU. `seed` keys its sampled actions."""

    def __init__(self, policy: Policy, spaces: Spaces, config: Config, seed: int = 0) -> None:
        super().__init__(policy.eval(), spaces, config)
        self._seed, self._step = seed, torch.zeros(1, dtype=torch.int64, device="cpu")

    @property
    def observation_space(self) -> Any:
        return self.spaces.observation_space

    @property
    def action_space(self) -> Any:
        return self.spaces.action_space

    @torch.no_grad()
    @own_defaults()
    def act(
        self, observation: Any, state: Any = None, *, greedy: bool = False, mask: Any = None
    ) -> tuple[Any, Tensor]:
        """One agent's action and its next state. `state` is None when an episode begins."""
        observed = self._encode(observation, mask)
        head, state = self.policy.step(observed, self._checked(state))
        layout = self.spaces.layout
        row, unused = torch.empty(1, layout.action_size), torch.empty(2, 1)
        reference.sample_actions(
            head,
            torch.zeros(1),
            row,
            unused[0],
            unused[1],
            self._seed,
            self._step,
            heads=layout.heads,
            log_std=self.policy.log_std,
            masks=observed.masks,
            greedy=greedy,
        )
        return self.spaces.decode(row[0].numpy()), state

    def _encode(self, observation: Any, mask: Any) -> Observed:
        try:
            rows = self.spaces.encode(observation, mask)
        except SpaceError as error:
            raise UsageError(f"The agent cannot act: {error}") from error
        if not np.isfinite(rows.features).all():
            raise UsageError("The agent cannot act: the observation is not finite.")
        ends = np.cumsum(self.spaces.layout.heads)[:-1]
        if rows.masks.size and not all(part.any() for part in np.split(rows.masks, ends)):
            raise UsageError("The agent cannot act: the mask leaves no legal action.")
        return Observed(*(torch.from_numpy(row)[None] for row in rows))

    def _checked(self, state: Any) -> Tensor:
        initial = self.policy.initial_state(1)
        if state is None:
            return initial
        advice = "Pass the second value that `act` returned, or None when an episode begins."
        try:
            given = torch.as_tensor(state, dtype=initial.dtype)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"The state is no array of numbers. {advice}") from None
        if given.numel() != initial.numel():
            raise UsageError(
                f"The state has {given.numel()} numbers, not {initial.numel()}. {advice}"
            )
        return given.reshape(initial.shape).clone()


def load_agent(run: RunPath, *, encoder: Code = None, policy: Code = None, seed: int = 0) -> Agent:
    """From a run folder or a checkpoint file. It needs no environment, compiler or GPU."""
    trained = open_run(run).load_policy(encoder, policy)
    agent = Agent(trained.policy, trained.spaces, trained.config, seed)
    agent.config_file = trained.config_file
    return agent
