"""Matches between scripted and trained players, and ratings of players with known odds."""

import json

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from scipy import optimize, stats

import puffer_train as pt
from puffer_train.cli.main import main
from puffer_train.matches.match import score_interval
from puffer_train.matches.ratings import fit_ratings


class Duel(pettingzoo.ParallelEnv):
    """The higher legal number wins, and red's counts `edge` more."""

    def __init__(self, edge=0.0, each=1):
        self.possible_agents = [f"{side}_{n}" for side in ("red", "blue") for n in range(each)]
        self.edge, self.metadata = edge, {}
        self.choices = {name: gym.spaces.Discrete(4) for name in self.possible_agents}

    def observation_space(self, agent):
        return gym.spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return self.choices[agent]

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        infos = {name: {"action_mask": np.array([1, 1, 1, 0], np.int8)} for name in self.agents}
        return dict.fromkeys(self.agents, np.ones(1, np.float32)), infos

    def step(self, actions):
        assert 3 not in actions.values()
        sign = {name: 1 if name.startswith("red") else -1 for name in actions}
        lead = np.sign(sum(sign[name] * x for name, x in actions.items()) + self.edge)
        self.agents = []
        flags = dict.fromkeys(actions, True), dict.fromkeys(actions, False)
        return {}, {name: float(sign[name] * lead) for name in actions}, *flags, {}


def trained(env, steps, **changes):
    keys = {"train.total_timesteps": steps, "base.device": "cpu", "vec.num_workers": 0}
    config = pt.load_config(None, keys | changes)
    with pt.Trainer(config, env, run_folder="base.run_dir" in changes) as trainer:
        trainer.run()
        return trainer.agent()


@pytest.mark.parametrize("each", [1, 2])
def test_sides_alternate_so_that_an_unfair_game_gives_an_even_score(each):
    result = pt.match("random", "random", Duel, episodes=50, parameters={"edge": 9, "each": each})
    assert (result.wins, result.draws, result.losses) == (25, 0, 25)
    assert result.score_by_seat == [1, 0]


def test_a_player_that_always_names_the_highest_scores_its_known_odds(caplog):
    agent = trained(Duel, 8192)
    result = pt.match(agent, "random", Duel, episodes=600, greedy=True)
    assert result.losses == 0 and result.score_ci95[0] < 5 / 6 < result.score_ci95[1]
    assert pt.match("random", agent, Duel, episodes=60, greedy=True).wins == 0
    assert "same games" not in caplog.text
    assert pt.match(agent, agent, Duel, episodes=9, greedy=True).draws == 9
    assert "same games" in caplog.text


def test_native_games_of_turns_and_of_teams_are_played_and_repeat_by_their_seed():
    def turns(seed):
        return pt.match("random", "random", "connect4", episodes=400, seed=seed)

    result = turns(0)
    assert result == turns(0) != turns(1)
    assert result.score_by_seat[0] > result.score_by_seat[1]  # whoever begins wins 56% of them
    assert pt.match("random", "random", "turf", episodes=2).episodes == 2


def test_the_commands_rank_a_trained_run_over_random_and_refuse_other_spaces(tmp_path, capfd):
    run, other = str(tmp_path / "run"), str(tmp_path / "other")
    keys = ["--device=cpu", "--train.total_timesteps=300000"]
    assert main(["train", "connect4_selfplay", f"--run-dir={run}", *keys]) == 0
    trained("cartpole", 1, **{"base.run_dir": other})
    capfd.readouterr()
    assert main(["match", run, "random", "--episodes=200", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["score_ci95"][0] > 0.5
    assert main(["rate", run, "--json"]) == 0
    best, worst = json.loads(capfd.readouterr().out)["players"]
    assert worst["name"] == "random" and best["elo_ci95"][0] > worst["elo_ci95"][1]
    for words, said in [
        (["match", run, other], "trained for: "),
        (["match", other, "random"], "two sides"),
        (["match", "random", "random"], "--env"),
        (["match", run, "random", "--episodes=0"], "episodes"),
        (["rate", "random"], "two players"),
    ]:
        assert main(words) == 2
        assert said in capfd.readouterr().err


@pytest.mark.parametrize("wins", [0, 7, 20])
def test_a_scores_interval_is_wilsons(wins):
    theirs = stats.binomtest(wins, 20).proportion_ci(method="wilson")
    assert score_interval(wins / 20, 20) == pytest.approx(theirs, abs=1e-6)


def test_the_true_ratings_lie_within_their_intervals_about_95_times_in_100():
    random, inside = np.random.default_rng(0), []
    truth = np.array([-300, -100, 0, 50, 350])
    odds = 1 / (1 + 10 ** ((truth - truth[:, None]) / 400))
    for _ in range(1000):
        wins = np.triu(random.binomial(200, odds), 1)
        elo, half = fit_ratings(wins + np.tril(200 - wins.T, -1))
        inside.append(abs(elo - truth) < half)
    assert np.mean(inside, 0) == pytest.approx([0.95] * 5, abs=0.025)


def test_perfect_scores_give_the_finite_ratings_of_greatest_likelihood():
    points = np.triu(np.full((4, 4), 1000.0), 1)
    padded = points + (1 - np.eye(4)) / 6

    def surprise(x):
        return (padded * np.logaddexp(0, x - x[:, None])).sum() + x.sum() ** 2

    best = optimize.minimize(surprise, np.zeros(4), tol=1e-10).x
    assert fit_ratings(points)[0] == pytest.approx(best * 400 / np.log(10), abs=0.1)
