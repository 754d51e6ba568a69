"""The pool of opponents: who moves where, what is learned from, and what is kept."""

import json
import math

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from small_runs import STEPS, differing, reports, small, tensors, train, train_until

import puffer_train as pt
from puffer_train.backend.arrays import on_host
from puffer_train.cli.main import main
from puffer_train.collect.opponent_pool import rating_from
from puffer_train.runs.saved import open_run

POOL = {"selfplay__pool_size": 2, "selfplay__every_steps": STEPS}
TICTACTOE = "pettingzoo.classic.tictactoe_v3:env"
GAMES = ["pong_selfplay", "leduc_poker", "pettingzoo.classic.rps_v2:parallel_env", TICTACTOE]


class Higher(pettingzoo.ParallelEnv):
    """For three steps, the higher number wins. `heard` gets each copy's actions."""

    possible_agents, metadata = ("red", "blue"), {}

    def __init__(self, heard):
        self.moves = []
        heard.append(self.moves)

    def observation_space(self, agent):
        return gym.spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return gym.spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents, self.age = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, np.ones(1, np.float32)), {}

    def step(self, actions):
        self.moves.append((actions["red"], actions["blue"]))
        self.age += 1
        lead, over = float(np.sign(actions["red"] - actions["blue"])), self.age == 3
        self.agents = [] if over else self.agents
        seen = dict.fromkeys(actions, np.ones(1, np.float32))
        flags = dict.fromkeys(actions, over), dict.fromkeys(actions, False)
        return seen, {"red": lead, "blue": -lead}, *flags, {}


def test_an_opponent_keeps_its_old_ways_in_either_seat_while_the_learner_comes_to_beat_it():
    heard, keys = [], {"selfplay__every_steps": 10**9, "selfplay__latest_share": 0}
    keys |= {"train__horizon": 16, "train__learning_rate": 0.02, "train__ent_coef": 0}
    config = small(None, 400, None, selfplay__pool_size=1, **keys)
    with pt.Trainer(config, lambda: Higher(heard), run_folder=False) as trainer:
        *_, last = trainer
    highest = np.array([moves[-200:] for moves in heard if moves]) == 3
    shares = highest.mean(1)  # by world and seat
    assert shares[[0, 2], 0].min() > 0.9 and shares[[1, 3], 1].min() > 0.9
    assert shares[[0, 2], 1].max() < 0.4 and shares[[1, 3], 0].max() < 0.4
    # The learner's episodes alone are reported: it wins three steps in four, and draws the fourth.
    assert last["episode_return"] > 1.5 and last["selfplay_rating"] > 200


@pytest.mark.parametrize("game", GAMES)
def test_no_row_of_an_opponent_is_learned_from(game, device):
    config = small(env=game, base__device=str(device), **POOL)
    with pt.Trainer(config, run_folder=False) as trainer:
        trainer.run()
        valid = on_host(trainer._parts.collector.rollout.valid).any(1)
    assert valid.tolist() == [True] * 4 + [True, False, False, True]


@pytest.mark.parametrize("game", GAMES[:2])
@pytest.mark.parametrize("cell", ["mingru", "mlp"])
def test_the_kernels_play_the_opponents_as_the_definition_does(game, cell):
    def state_after_training(engine):
        keys = {"base__engine": engine, "policy__cell": cell, "train__precision": "float32"}
        keys |= POOL | {"selfplay__every_steps": 4 * STEPS}
        config = small(None, 15, game, train__learning_rate=0.05, **keys)
        with pt.Trainer(config, run_folder=False) as trainer:
            parts = trainer._parts
            if engine == "reference":
                assert not parts.pool._opponents.packed
            trainer.run()
            saved = parts.saved()
            return {name: np.array(x) for name, x in saved.items() if "policy." not in name}

    fused, defined = map(state_after_training, ("fused", "reference"))
    names = [name for name in fused if name.startswith(("selfplay.", "collector."))]
    assert fused["selfplay.games"].sum() > 0 and any("opponent_state" in name for name in names)
    for name in names:
        np.testing.assert_allclose(fused[name], defined[name], atol=1e-3, err_msg=name)


@pytest.mark.parametrize("game", GAMES[:2])
def test_a_resumed_run_ends_with_the_same_pool_and_weights(game, tmp_path, device):
    keys = {"base__device": str(device), **POOL}
    train(tmp_path / "whole", 12, game, **keys)
    with pt.Trainer(small(tmp_path / "parts", 12, game, **keys)) as trainer:
        train_until(trainer, 7)
    with pt.Trainer.resume(tmp_path / "parts") as trainer:
        assert trainer.step < 12 * STEPS
        trainer.run()
    assert differing(tensors(tmp_path / "whole"), tensors(tmp_path / "parts")) == []
    assert len(open_run(tmp_path / "parts").pool()) == 2


def test_the_number_of_threads_changes_no_bit(tmp_path):
    for threads in (1, 2):
        keys = {"vec__total_agents": 256, "vec__num_threads": threads, **POOL}
        train(tmp_path / str(threads), 400, "pong_selfplay", **keys)
    assert differing(tensors(tmp_path / "1"), tensors(tmp_path / "2")) == []


def test_the_pool_stays_bounded_and_its_members_are_rated_as_players(tmp_path, capfd):
    train(tmp_path, 20, "kuhn_poker", **POOL)
    assert max(row["selfplay_opponents"] for row in reports(tmp_path)) == 2
    assert main(["rate", str(tmp_path), "--episodes=10", "--json"]) == 0
    names = {x["name"] for x in json.loads(capfd.readouterr().out)["players"]}
    assert names == {f"step {step}" for step in [*open_run(tmp_path).pool(), 20 * STEPS]}


def test_a_member_is_drawn_more_often_the_more_it_wins():
    keys = {"vec__total_agents": 400, "selfplay__pool_size": 2, "selfplay__latest_share": 0}
    with pt.Trainer(small(None, 100, "kuhn_poker", **keys), run_folder=False) as trainer:
        pool = trainer._parts.pool
        pool.state.is_member[:], pool.state.games[:] = [True, True, False], 98
        pool.state.points[:] = [39, 79, 0]  # the learner's: they score 0.6 and 0.2
        next(iter(trainer))
        assert np.bincount(pool._opponents.seats.opponent).tolist() == [180, 20]


def test_a_rating_follows_from_the_odds():
    assert rating_from(np.array([100.0]), np.array([1e6]), np.array([1.1e6]), 0) == pytest.approx(
        500, abs=0.1
    )
    assert math.isfinite(rating_from(np.zeros(1), np.array([50.0]), np.array([50.0]), 0))


@pytest.mark.parametrize(
    ("game", "agents", "cause"), [("breakout", 8, "two sides"), ("kuhn_poker", 2, "two worlds")]
)
def test_a_game_with_no_seat_for_an_opponent_is_refused(game, agents, cause):
    with pytest.raises(pt.UsageError, match=cause):
        pt.Trainer(small(env=game, vec__total_agents=agents, **POOL), run_folder=False)
