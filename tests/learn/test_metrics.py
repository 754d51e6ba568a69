import math

import pytest
import torch
from small_runs import small

import puffer_train as pt
from puffer_train.learn.metrics import RING_SIZE, MetricsRing, merge_metrics, metric_key


def check_a_row(device, use_cuda):
    changes = {"vec__total_agents": 700, "train__horizon": 30, "train__minibatch_size": 7000}
    with pt.Trainer(small(base__device=str(device), **changes), run_folder=False) as trainer:
        training = trainer._training
    learner, totals = training.learner, training.environment.totals
    rollout, generator = training.collector.rollout, torch.Generator().manual_seed(0)
    for tensor in (learner.statistics, rollout.rewards, rollout.values, totals):
        tensor.copy_(torch.rand(tensor.shape, generator=generator))
    rollout.valid.copy_(rollout.rewards > 0.25)
    learner.iteration.fill_(RING_SIZE + 3)
    learner.settings["learning_rate"] = 0.125
    learner.reward_scaler.scale.fill_(4)
    sums, rows = totals.sum(0).tolist(), rollout.valid.sum().item()

    ring = MetricsRing(training.environment, learner, use_cuda=use_cuda)
    ring.record(rollout)
    (metrics,) = ring.read(range(RING_SIZE + 3, RING_SIZE + 4))
    expected = {
        "episodes": round(sums[0]),
        "episode_return": sums[1] / sums[0],
        "frames": sums[-1] / sums[0],
        "policy_loss": learner.statistics[:, 0].mean().item(),
        "replay_error": learner.statistics[0, -1].item(),
        "learning_rate": 0.125,
        "reward_per_step": rollout.rewards.sum().item() / rows,
        "value_mean": rollout.values.sum().item() / rows / 4,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert not totals.any()


def test_a_row_holds_the_iterations_means_and_empties_the_totals(device):
    check_a_row(device, None)


def test_the_kernel_writes_the_same_row(emulated_cuda):
    check_a_row("cpu", True)


def test_merging_weighs_episode_figures_by_their_episodes():
    parts = [
        {"episodes": 1, "score": 10.0, "entropy": 1.0, "learning_rate": 0.3},
        {"episodes": 0, "score": math.nan, "entropy": 2.0, "learning_rate": 0.2},
        {"episodes": 3, "score": 2.0, "entropy": 6.0, "learning_rate": 0.1},
    ]
    assert merge_metrics(parts) == {"episodes": 4, "score": 4, "entropy": 3, "learning_rate": 0.1}


@pytest.mark.parametrize("name", ["step", "steps", "entropy", "device", "idle_seconds"])
def test_an_environments_figure_never_takes_one_of_our_names(name):
    assert metric_key(name) == f"env_{name}"
