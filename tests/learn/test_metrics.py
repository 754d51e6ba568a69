import math

import pytest
import torch
from small_runs import small

import puffer_train as pt
from puffer_train.backend import arrays
from puffer_train.core.device import Device
from puffer_train.learn.metrics import merge_metrics, metric_key
from puffer_train.learn.ring import RING_SIZE, MetricsRing


def check_a_row(device, before_the_ring=lambda: None):
    changes = {"vec__total_agents": 700, "train__horizon": 30, "train__minibatch_size": 7000}
    with pt.Trainer(small(base__device=str(device), **changes), run_folder=False) as trainer:
        parts = trainer._parts
    rows, agents = torch.arange(21_000), torch.arange(700)
    statistics = parts.learner.minibatches.statistics
    rollout, totals = parts.collector.rollout.tensors(), arrays.tensor(parts.environment.totals)
    # All but each fourth row count, and those that do lie evenly about row 10,500.
    rollout.valid.copy_(rows.view(700, 30) % 4 > 0)
    rollout.rewards.copy_(rows.view(700, 30)).mul_(rollout.valid)
    rollout.values.copy_(2 * rollout.rewards)
    totals[::2, 0], totals[:, 1], totals[:, -1] = 2, agents, 3
    arrays.tensor(statistics)[:, 0] = torch.tensor([1, 2, 6])
    arrays.tensor(statistics)[:, -1] = torch.tensor([0.5, 7, 9])

    before_the_ring()
    ring, device = MetricsRing(parts.environment, statistics), Device(device)
    units = (arrays.full((1,), "float32", device, x) for x in (0.125, 4, 100))
    ring.record(arrays.full((1,), "int64", device, RING_SIZE + 3), parts.collector.rollout, *units)
    ((metrics, found_sums),) = ring.read(range(RING_SIZE + 3, RING_SIZE + 4))
    assert (found_sums[0], found_sums[1], found_sums[-1]) == (700, 700 * 349.5, 700 * 3)
    expected = {
        "policy_loss": 3,
        "replay_error": 0.5,  # of the first update alone
        "learning_rate": 0.125,
        "reward_per_step": 10_500,
        "value_mean": 5350,  # in the environment's own rewards
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert not totals.any()


def test_a_row_holds_the_iterations_means_and_empties_the_totals(device):
    check_a_row(device)


def test_the_kernel_writes_the_same_row(request):
    check_a_row("cpu", lambda: request.getfixturevalue("emulated_cuda"))


def test_merging_weighs_episode_metrics_by_their_episodes():
    parts = [
        {"episodes": 1, "score": 10.0, "entropy": 1.0, "learning_rate": 0.3},
        {"episodes": 0, "score": math.nan, "entropy": 2.0, "learning_rate": 0.2},
        {"episodes": 3, "score": 2.0, "entropy": 6.0, "learning_rate": 0.1},
    ]
    assert merge_metrics(parts) == {"episodes": 4, "score": 4, "entropy": 3, "learning_rate": 0.1}


@pytest.mark.parametrize("name", ["step", "steps", "entropy", "device", "idle_seconds"])
def test_an_environments_metric_never_takes_one_of_our_names(name):
    assert metric_key(name) == f"env_{name}"


def test_two_metrics_of_an_environment_never_share_a_key():
    names = ["episode_return", "env_episode_return", "lap_seconds", "env_lap_seconds"]
    assert [metric_key(name, names) for name in names] == [
        "env_env_episode_return",
        "env_episode_return",
        "env_lap_seconds",
        "env_env_lap_seconds",
    ]
