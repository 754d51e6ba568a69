"""The learner's parts against answers worked out by hand or by torch's own optimisers."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from engine_cases import SETTINGS
from torch import nn

from puffer_train.backend.buffers import Settings
from puffer_train.backend.group import Group
from puffer_train.config import TrainConfig, load_config
from puffer_train.core.device import CPU
from puffer_train.engines.base import Optimizer
from puffer_train.engines.optimizer import TorchOptimizer
from puffer_train.learn.minibatches import Minibatches
from puffer_train.learn.schedule import Plan, Schedule
from puffer_train.trainer import Trainer


def settings_of(**values):
    settings = Settings(CPU)
    for name, value in (SETTINGS | values).items():
        settings[name][:] = value
    return settings


def optimizer_of(trained, kind):
    flat = nn.utils.parameters_to_vector(trained.values()).detach()
    nn.utils.vector_to_parameters(flat, trained.values())
    optimizer = Optimizer(kind, SimpleNamespace(device=CPU, parameters=flat))
    optimizer.settings = settings_of()
    return TorchOptimizer(trained, flat, optimizer)


def minibatch_at(iteration, agents, sequences, advantages=None):
    """By priority if there are advantages."""
    plan, settings = Plan(agents, 2, 1, sequences, 1), settings_of(prio_alpha=0.5, prio_beta=1.0)
    minibatches = Minibatches(plan, settings, np.array([iteration]), Group())
    minibatches.reset(TrainConfig())
    minibatches.begin()
    if advantages is not None:
        minibatches.each[0].advantages[:] = advantages
        with np.errstate(all="ignore"):
            minibatches.prioritize(0)
    return minibatches.each[0]


def test_adam_moves_weights_as_torchs_does():
    torch.manual_seed(0)
    ours = {"matrix": nn.Parameter(torch.randn(5, 3)), "vector": nn.Parameter(torch.randn(4))}
    theirs = [nn.Parameter(weight.detach().clone()) for weight in ours.values()]
    optimizer = optimizer_of(ours, "adam")
    groups = [{"params": theirs[:1], "lr": 0.5}, {"params": theirs[1:], "lr": 0.3}]
    adam = torch.optim.Adam(groups, betas=(0.9, 0.999))
    for size in (5.0, 0.01, 1.0):
        gradient = size * torch.randn(19)
        theirs[0].grad, theirs[1].grad = gradient[:15].view(5, 3).clone(), gradient[15:].clone()
        nn.utils.clip_grad_norm_(theirs, 1.5)
        adam.step()
        optimizer.step(gradient)
    torch.testing.assert_close(list(ours.values()), theirs)


@pytest.mark.parametrize(("shape", "gain"), [((48, 12), 2), ((12, 48), 1), ((6, 2, 3, 3), 1)])
def test_muon_steps_along_the_gradients_singular_vectors(shape, gain):
    torch.manual_seed(0)
    weight, gradient = nn.Parameter(torch.zeros(shape)), torch.randn(shape).flatten(1)
    optimizer_of({"weight": weight}, "muon").step(gradient.flatten())
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    lengths = left.T @ weight.detach().flatten(1) @ right.T / (-0.5 * gain)
    # Five steps bring singular values to within a few hundredths of 1.
    torch.testing.assert_close(lengths, torch.eye(len(lengths)), atol=0.04, rtol=0)


@pytest.mark.parametrize(
    ("agents", "horizon", "size", "ratio", "sequences", "updates"),
    [
        (4096, 64, 65536, 1.25, 1024, 5),
        (100, 10, 10, 0.29, 1, 29),
        (1, 65, 64, 2, 1, 2),
        (8, 4, 1000, 0.1, 8, 1),
    ],
)
def test_a_minibatch_is_whole_sequences(agents, horizon, size, ratio, sequences, updates):
    plan = Plan.of(TrainConfig(horizon=horizon, minibatch_size=size, replay_ratio=ratio), agents, 1)
    assert (plan.sequences, plan.updates) == (sequences, updates)


def test_the_rate_follows_a_cosine_and_the_priorities_correction_a_line():
    settings = Settings(CPU)
    schedule = Schedule(settings)
    schedule.configure(TrainConfig(learning_rate=1, min_lr_ratio=0.2, prio_beta0=0.4), 6)
    for iteration, rate, beta in [(0, 1, 0.4), (2, 0.8, 0.6), (3, 0.6, 0.7), (6, 0.2, 1)]:
        schedule.apply(np.array([iteration]))
        assert (*settings["learning_rate"], *settings["prio_beta"]) == pytest.approx((rate, beta))
    assert settings["reward_clip"] == math.inf


def test_minibatches_go_round_the_agents_across_iterations():
    taken = [minibatch_at(i, 4, 3).rows.tolist() for i in range(3)]
    assert taken == [[0, 1, 2], [3, 0, 1], [2, 3, 0]]


def test_priorities_draw_sequences_in_proportion_and_weigh_them_back():
    advantages = [[1, 0], [0, 0], [-2, 2], [20, -5]]  # roots of sizes: 1, 0, 2, 5
    draws = [minibatch_at(i, 4, 3, advantages) for i in range(200)]
    rows, weights = np.ravel([x.rows for x in draws]), np.ravel([x.weights for x in draws])
    assert np.bincount(rows) / 600 == pytest.approx([1 / 8, 0, 2 / 8, 5 / 8], abs=0.01)
    assert weights == pytest.approx(np.array([2, 0, 1, 0.4])[rows])


def test_priorities_are_equal_when_no_step_has_an_advantage():
    batch = minibatch_at(7, 4, 4, advantages=0)
    assert (batch.rows.tolist(), batch.weights.tolist()) == ([0, 1, 2, 3], [1] * 4)


def small_config():
    keys = {"vec.total_agents": 8, "train.horizon": 8, "train.minibatch_size": 64}
    return load_config(None, keys | {"train.total_timesteps": 256, "base.device": "cpu"})


def trainer_of(kind):
    def encoder(space, hidden):
        return kind(4, hidden)

    return Trainer(small_config(), "cartpole", encoder=encoder, reporters=[], run_folder=False)


def test_a_run_that_goes_on_without_reward_scaling_forgets_the_scale(tmp_path):
    with Trainer(small_config().replace({"base.run_dir": str(tmp_path)}), "cartpole") as trainer:
        trainer.run()
    for on in (True, False):
        with Trainer.resume(tmp_path, overrides={"train.normalize_rewards": on}) as trainer:
            assert (trainer._parts.saved()["learner.reward_scale"] != 1) == on


@pytest.mark.parametrize(("noise", "notes"), [(0.0, 0), (3.0, 1)])
def test_a_policy_that_cannot_be_replayed_gets_one_note(caplog, noise, notes):
    class Noisy(nn.Linear):
        def forward(self, observation):
            return super().forward(observation + noise * torch.randn_like(observation))

    with trainer_of(Noisy) as trainer:
        trainer.run()
    assert caplog.text.count("replay_error is") == notes


def test_weights_that_their_module_moves_still_learn():
    class Moving(nn.Linear):
        def forward(self, observation):
            self.weight.data = self.weight.data.clone()
            return super().forward(observation)

    def learned(kind):
        with trainer_of(kind) as trainer:
            trainer.run()
            return list(trainer.policy.parameters())

    torch.testing.assert_close(learned(Moving), learned(nn.Linear))
