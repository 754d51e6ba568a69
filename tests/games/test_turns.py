"""A native game of turns is found out, and gets the defaults for self-play."""

import math

import numpy as np
import pytest
import torch
from native_games import header, open_game
from small_runs import small

import puffer_train as pt
from puffer_train.backend import arrays

TICTACTOE = header("tictactoe")


@pytest.mark.parametrize(
    ("game", "parameters", "turns"),
    [
        (TICTACTOE, {}, True),
        (TICTACTOE, {"together": True}, False),
        (TICTACTOE, {"agents": 1}, False),
        ("connect4", {}, False),
        ("forage", {}, False),
    ],
)
def test_only_a_game_whose_agents_take_turns_is_a_board_game(game, parameters, turns):
    assert open_game(game, **parameters).board_game is turns


def test_finding_out_changes_neither_the_worlds_nor_their_limits():
    environment = open_game(TICTACTOE, 4, env_options={"max_episode_steps": 2})
    worlds = environment.worlds.copy()
    assert environment.board_game and np.array_equal(environment.worlds, worlds)
    environment.set_parameter("together", False)
    for _ in range(2):
        environment.step(torch.zeros(4, 1))
    assert environment.truncated.all()


def test_it_trains_as_with_the_entropy_coefficient_for_self_play():
    def weights(**train):
        settings = {"base.device": "cpu", "vec.total_agents": 16, "train.total_timesteps": 2048}
        config = pt.load_config(TICTACTOE, settings | {f"train.{k}": x for k, x in train.items()})
        with pt.Trainer(config, reporters=[], run_folder=False) as trainer:
            trainer.run()
        return torch.cat([weight.flatten() for weight in trainer.policy.parameters()])

    by_default = weights()
    assert torch.equal(by_default, weights(ent_coef=0.2))
    assert not torch.equal(by_default, weights(ent_coef=0.01))


def test_the_rows_that_a_rollout_leaves_unused_keep_nothing_of_the_last_one(device):
    config = small(env="leduc_poker", base__device=str(device), vec__total_agents=64)
    with pt.Trainer(config, run_folder=False) as trainer:
        collector = trainer._parts.collector
        for name in ("features", "actions"):
            arrays.fill(getattr(collector.rollout, name), math.nan)
        rollout = collector.collect().map(arrays.on_host)
    assert not rollout.valid.all() and np.isfinite(rollout.features).all()
    assert np.isfinite(rollout.actions).all() and rollout.masks.any(-1).all()
