"""What the tests of one engine against another share."""

import copy
import math
from dataclasses import dataclass, fields

import torch

from puffer_train.backend.buffers import HiddenState, Minibatch, Observed, Rollout, Settings
from puffer_train.config import PolicyConfig
from puffer_train.core.environment import EnvOptions
from puffer_train.core.schema import STATISTICS
from puffer_train.engines.base import ActingEngine, RngKey
from puffer_train.engines.optimizer import Optimizer
from puffer_train.games.environment import NativeEnvironment
from puffer_train.ops.reference import logprob_and_entropy
from puffer_train.policy import build_policy
from puffer_train.policy.arithmetic import PLAIN

CPU = torch.device("cpu")
SETTINGS = {
    "clip_coef": 0.2,
    "vf_clip_coef": 0.3,
    "vf_coef": 0.7,
    "ent_coef": 0.1,
    "learning_rate": 0.5,
    "vector_learning_rate": 0.3,
    "momentum": 0.9,
    "max_grad_norm": 1.5,
}


@dataclass(frozen=True)
class Case:
    game: str
    hidden: int
    layers: int
    cell: str = "mingru"
    agents: int = 37
    horizon: int = 11
    time_limit: int | None = 7

    def __str__(self):
        return f"{self.game}-{self.cell}-{self.hidden}x{self.layers}-T{self.horizon}"

    def open(self, device=CPU, use_cuda=None):
        env_options = EnvOptions(self.agents, 3, device, {}, max_episode_steps=self.time_limit)
        return NativeEnvironment(self.game, env_options, use_cuda=use_cuda)

    def policy(self, spaces):
        config = PolicyConfig(
            self.hidden, self.layers, self.cell, normalize_observations="standard"
        )
        policy = build_policy(spaces, config, seed=1)
        policy.scaler.center.uniform_(-0.2, 0.2)
        policy.scaler.scale.uniform_(0.5, 8)  # enough to reach the clamp
        if policy.log_std is not None:
            policy.log_std.data.uniform_(-1, 0.5)
        return policy


def converted(value, change):
    """A copy with `change` applied to each tensor."""
    if isinstance(value, torch.Tensor):
        return change(value).clone()
    if isinstance(value, Rollout | Observed | Minibatch | HiddenState | RngKey):
        return type(value)(*(converted(getattr(value, f.name), change) for f in fields(value)))
    return value


def widened(value):
    return converted(value, lambda x: x.cpu().double() if x.is_floating_point() else x.cpu())


def optimizer_of(policy, kind="muon"):
    """On the policy's device, and in its type."""
    settings = Settings(CPU)
    for key, value in SETTINGS.items():
        settings[key] = value
    settings.data = settings.data.to(policy.scaler.scale)
    return Optimizer(policy.trained(), kind, settings)


def rng_at(step=0, **more):
    return RngKey(seed=5, step=torch.tensor([step]), first_agent=1000, **more)


class Replay(ActingEngine):
    """An engine that takes recorded actions, and judges them with the plain policy."""

    def __init__(self, policy, actions, arithmetic=PLAIN):
        self.arithmetic = arithmetic
        self.policy, self.actions = copy.deepcopy(policy).double(), iter(actions.unbind(1))

    def forward(self, observed, hidden):
        seen = widened(observed[:, None])
        return self.policy(seen, hidden.state.double(), hidden.resets[:, None], self.arithmetic)

    @torch.no_grad()
    def act(self, observed, hidden, rng, out):
        head, value, state = self.forward(observed, hidden)
        out.actions[:], out.values[:], hidden.state[:] = next(self.actions), value[:, 0], state
        out.logprobs[:] = logprob_and_entropy(
            head[:, 0],
            out.actions.double(),
            heads=self.policy.layout.heads,
            log_std=self.policy.log_std,
            masks=observed.masks,
        )[0]

    @torch.no_grad()
    def value(self, observed, hidden, out):
        out[:] = self.forward(observed, hidden)[1][:, 0]


def minibatch_for(rollout, sequences):
    rows = torch.randint(rollout.agents, (sequences,))
    return Minibatch(
        rows=rows,
        weights=torch.rand(sequences) + 0.5,
        advantages=torch.randn_like(rollout.values),
        returns=rollout.values + torch.randn_like(rollout.values),
        advantage_moments=torch.tensor([0.1, 1.3]),
        valid_count=rollout.valid[rows].sum().float().view(1),
        ratios=torch.full_like(rollout.values, 7.0),
        statistics=torch.full((len(STATISTICS),), math.nan),
    )
