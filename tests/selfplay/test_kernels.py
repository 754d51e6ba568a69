"""Opponents and teams as a GPU has them, against their definitions."""

from dataclasses import replace

import numpy as np
import pytest
from python_games import FOLDER
from small_runs import small

import puffer_train as pt
from puffer_train.backend import arrays
from puffer_train.backend.arrays import on_host
from puffer_train.collect import choice
from puffer_train.collect.device import DeviceCollector, FusedCollector
from puffer_train.collect.gpu_opponents import GpuOpponents
from puffer_train.collect.opponents import HostOpponents
from puffer_train.collect.turns import MoveCollector
from puffer_train.core.device import CPU

TUG = f"{FOLDER}/tug.py:Tug"
DELTA = {"policy__cell": "gated_delta", "policy__hidden_size": 48}


class CalledFromTheHost:
    """A GPU's engine, for those that have NumPy's arrays."""

    def __init__(self, engine):
        self.engine, self.weights = engine, engine.weights.copy_to(CPU)

    def refresh(self):
        self.engine.weights.load(self.weights.saved())
        self.engine.refresh()

    def act(self, observed, hidden, rng, out):
        def placed(array):
            return arrays.placed(array, self.engine.weights.device)

        seen, own, decided = (x.map(placed) for x in (observed, hidden, out))
        self.engine.act(seen, own, replace(rng, step=placed(rng.step)), decided)
        hidden.copy_(own)
        out.copy_(decided)


def on_the_host(environment, engines, *rest):
    return HostOpponents(environment, [*map(CalledFromTheHost, engines)], *rest)


def trained(game, device, agents, **keys):
    keys |= {
        "base__device": device,
        "vec__total_agents": agents,
        "train__minibatch_size": 2 * agents,
    }
    keys |= {"train__total_timesteps": 8 * 4 * agents, "train__learning_rate": 0.05}
    with pt.Trainer(small(env=game, **keys), run_folder=False) as trainer:
        trainer.run()
        return trainer._parts


CASES = [
    ("pong_selfplay", 44, FusedCollector, {}),
    (TUG, 39, FusedCollector, {"policy__hidden_size": 48}),
    ("leduc_poker", 44, MoveCollector, {}),
    (TUG, 4 * 34, DeviceCollector, {"env__pullers": 33, "policy__hidden_size": 48}),
]
GPU_CASES = [
    (TUG, 39, FusedCollector, DELTA),
    (TUG, 9 * 20, FusedCollector, {"env__pullers": 19}),
    ("leduc_poker", 44, MoveCollector, DELTA),
    ("pong_selfplay", 4098, FusedCollector, {"policy__hidden_size": 64}),
    ("connect4_selfplay", 1002, MoveCollector, {"policy__hidden_size": 128, "policy__cell": "mlp"}),
]


@pytest.mark.parametrize(
    ("kernel_device", "game", "agents", "collector", "keys"),
    [("emulated", *case) for case in CASES]
    + [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in CASES + GPU_CASES],
    indirect=["kernel_device"],
)
def test_a_run_against_the_pool_has_the_bits_of_the_definition(
    game, agents, collector, keys, kernel_device, monkeypatch
):
    keys = keys | {
        "selfplay__pool_size": 3,
        "selfplay__every_steps": 1,
        "selfplay__latest_share": 0.2,
    }
    ours = trained(game, kernel_device, agents, **keys)
    assert type(ours.collector) is collector and type(ours.collector.opponents) is GpuOpponents
    monkeypatch.setattr(choice, "GpuOpponents", on_the_host)
    defined = trained(game, kernel_device, agents, **keys).saved()
    assert defined["selfplay.games"].sum() > 0 and defined["selfplay.is_member"].sum() == 3
    for name, array in ours.saved().items():
        np.testing.assert_array_equal(on_host(array), on_host(defined[name]), name)


@pytest.mark.parametrize(("game", "agents"), [(TUG, 39), ("leduc_poker", 44)])
def test_each_team_acts_and_learns_by_its_own_policy(game, agents, kernel_device):
    keys = {"selfplay__teams": "separate", "policy__normalize_observations": "none"}
    parts = trained(game, kernel_device, agents, **keys)
    whole, per_world = parts.collector.collect().map(on_host), parts.weights.per_world
    parts.learner.update(parts.collector.rollout)
    for team, (learner, own) in zip(parts.weights.teams, parts.learners, strict=True):
        rows, own = team.rows(agents, per_world), own.map(on_host)
        np.testing.assert_array_equal(own.initial_state, whole.initial_state[rows, 1:])
        for name in ("features", "masks", "actions", "rewards", "valid", "next_values"):
            np.testing.assert_array_equal(getattr(own, name), getattr(whole, name)[rows], name)
        # Replayed by the team's policy, the first minibatch has the recorded probabilities.
        assert own.initial_state.any() and on_host(learner.minibatches.statistics)[0, -1] < 1e-5
    first, second = (on_host(weights.parameters) for weights in parts.weights.each)
    assert np.abs(first - second).max() > 0.1  # so the other's would not have
