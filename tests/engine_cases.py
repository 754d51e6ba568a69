"""What the tests of one engine against another share."""

import copy
import math
from dataclasses import dataclass

import emulator
import numpy as np
import torch

from puffer_train.backend import arrays
from puffer_train.backend.buffers import Minibatch
from puffer_train.collect.choice import make_engine
from puffer_train.collect.device import DeviceCollector
from puffer_train.config import PolicyConfig
from puffer_train.core import schema
from puffer_train.core.device import CPU
from puffer_train.core.environment import EnvOptions
from puffer_train.core.spaces import Spaces
from puffer_train.engines.base import ActingEngine, Optimizer, RngKey
from puffer_train.games.environment import open_game
from puffer_train.ops.reference import logprob_and_entropy
from puffer_train.policy.arithmetic import PLAIN
from puffer_train.policy.module import build_policy
from puffer_train.policy.weights import Weights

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

    def open(self, device=CPU, use_cuda=False):
        env_options = EnvOptions(self.agents, 3, device, {}, max_episode_steps=self.time_limit)
        with emulator.serving(use_cuda):
            return open_game(self.game, env_options)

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


def converted(buffers, change):
    """A copy that holds tensors, with `change` applied to each."""
    return buffers.map(lambda array: change(arrays.tensor(array)).clone())


def widened(buffers):
    return converted(buffers, lambda x: x.cpu().double() if x.is_floating_point() else x.cpu())


def weights_of(policy, device=CPU):
    """A copy of the policy's numbers with no module, as a run on a fused engine has them."""
    own = Weights.of(copy.deepcopy(policy), Spaces.from_layout(policy.layout))
    return Weights(own.spaces, own.config, own.scaling, own.parameters.numpy()).copy_to(device)


def optimizer_of(weights, kind="muon"):
    optimizer = Optimizer(kind, weights)
    for key, value in SETTINGS.items():
        arrays.fill(optimizer.settings[key], value)
    return optimizer


def reference_of(policy, kind="muon"):
    """The reference engine, on a copy of the policy in float64."""
    weights = Weights.of(copy.deepcopy(policy).double(), Spaces.from_layout(policy.layout))
    optimizer = optimizer_of(weights, kind)
    optimizer.settings.data = optimizer.settings.data.astype(np.float64)
    return make_engine("reference", weights, optimizer=optimizer)


def by_weight(policy, flat):
    """Something laid out as the flat parameters are, as a tensor for each of them by its name."""
    weights = policy.trained()
    parts = arrays.tensor(flat).split([weight.numel() for weight in weights.values()])
    return {name: part.view_as(weights[name]) for name, part in zip(weights, parts, strict=True)}


def rng_at(step=0, device=CPU, **more):
    return RngKey(seed=5, step=arrays.placed(np.array([step]), device), first_agent=1000, **more)


class Replay(ActingEngine):
    """Plays a case on the CPU with recorded actions, and judges them with the plain policy."""

    def __init__(self, case, policy, arithmetic=PLAIN):
        self.policy, self.arithmetic = copy.deepcopy(policy).double(), arithmetic
        self.game = case.open()
        state = policy.initial_state(self.game.num_agents).numpy()
        with emulator.serving(False):
            self.collector = DeviceCollector(self.game, self, rng_at(), state, case.horizon)

    def rollout(self, actions):
        """The next one, as tensors."""
        self.actions = iter(actions.unbind(1))
        return self.collector.collect().tensors()

    def forward(self, observed, hidden):
        seen, hidden = widened(observed[:, None]), widened(hidden)
        return self.policy(seen, hidden.state, hidden.resets[:, None], self.arithmetic)

    @torch.no_grad()
    def act(self, observed, hidden, rng, out):
        observed, hidden, out = observed.tensors(), hidden.tensors(), out.tensors()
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
    """Of tensors, for a rollout of tensors on the CPU."""
    rows = torch.randint(rollout.agents, (sequences,))
    return Minibatch(
        rows=rows,
        weights=torch.rand(sequences) + 0.5,
        advantages=torch.randn_like(rollout.values),
        returns=rollout.values + torch.randn_like(rollout.values),
        advantage_moments=torch.tensor([0.1, 1.3]),
        valid_count=rollout.valid[rows].sum().float().view(1),
        ratios=torch.full_like(rollout.values, 7.0),
        statistics=torch.full((len(schema.STATISTICS),), math.nan),
    )
