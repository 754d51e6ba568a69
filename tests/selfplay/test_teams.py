"""A policy for each team."""

import json

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from small_runs import STEPS, differing, small, tensors, train, train_until

import puffer_train as pt
from puffer_train.cli.main import main

SEPARATE = {"selfplay__teams": "separate"}


class Opposites(pettingzoo.ParallelEnv):
    """A seer is paid for naming the sign that it sees, and a pusher for pushing against it."""

    possible_agents, metadata = ("seer_0", "pusher_0", "pusher_1"), {}

    def observation_space(self, agent):
        return gym.spaces.Box(-1, 1, (1 if "seer" in agent else 3,))

    def action_space(self, agent):
        return gym.spaces.Discrete(2) if "seer" in agent else gym.spaces.Box(-1, 1, (2,))

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.sign = list(self.possible_agents), self.random.choice([-1, 1])
        return self._seen(), {}

    def step(self, actions):
        assert all(self.action_space(name).contains(x) for name, x in actions.items())
        paid = {name: -self.sign * float(actions[name][1]) for name in self.agents[1:]}
        paid["seer_0"] = 10.0 * (actions["seer_0"] == (self.sign > 0))
        self.agents = []
        return self._seen(), paid, dict.fromkeys(paid, True), dict.fromkeys(paid, False), {}

    def _seen(self):
        shapes = {name: self.observation_space(name).shape for name in self.possible_agents}
        return {name: np.full(shape, self.sign, np.float32) for name, shape in shapes.items()}


def test_teams_with_other_spaces_and_goals_each_learn_their_own(tmp_path, device):
    keys = {"vec__total_agents": 24, "train__horizon": 8, "train__minibatch_size": 64}
    keys["base__device"] = str(device)
    with pt.Trainer(small(tmp_path, 400, None, **keys, **SEPARATE), Opposites) as trainer:
        trainer.run()
    seer, pusher = (pt.load_agent(tmp_path, team=team) for team in ("seer", "pusher"))
    for sign in (-1, 1):
        assert seer.act(np.full(1, sign, np.float32), greedy=True)[0] == (sign > 0)
        assert pusher.act(np.full(3, sign, np.float32), greedy=True)[0][1] * sign < -0.8
    scores = [pt.evaluate(tmp_path, Opposites, greedy=True, team=x) for x in ("seer", "pusher")]
    assert scores[0].episode_return == 10 and 0.8 < scores[1].episode_return <= 1
    with pytest.raises(pt.UsageError, match="seer, pusher"):
        pt.load_agent(tmp_path)
    with pytest.raises(pt.UsageError, match="selfplay.teams = separate"):
        pt.Trainer(small(env=None, vec__total_agents=6), Opposites, run_folder=False)


@pytest.mark.parametrize(
    ("game", "agents", "features", "workers"),
    [("simple_tag_v4", 8, (16, 14), 0), ("simple_adversary_v3", 6, (8, 10), 2)],
)
def test_the_commands_take_a_team(game, agents, features, workers, tmp_path, capfd, device):
    env, run = f"mpe2.{game}:parallel_env", str(tmp_path / "run")
    keys = {"vec__total_agents": agents, "vec__num_workers": workers, "selfplay__pool_size": 2}
    train(run, 8, env, base__device=str(device), **keys, **SEPARATE)
    for team, size in zip(("adversary", "agent"), features, strict=True):
        assert pt.load_agent(run, team=team).observation_space.shape == (size,)
    assert main(["export", run, str(tmp_path / "agent.h"), "--team=agent"]) == 0
    assert main(["export", run, str(tmp_path / "agent.h"), "--team=nobody"]) == 2
    assert "adversary, agent" in capfd.readouterr().err
    assert main(["eval", run, "--team=adversary", f"--episodes={agents}", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["episodes"] == {8: 6, 6: 2}[agents]  # of two games
    assert pt.match(run, "random", episodes=2).episodes == 2


@pytest.mark.parametrize("pool", [0, 2])
def test_a_native_games_teams_differ_and_resume_exactly(pool, tmp_path, device):
    keys = {"base__device": str(device), "selfplay__pool_size": pool, **SEPARATE}
    train(tmp_path / "whole", 8, "leduc_poker", **keys)
    with pt.Trainer(small(tmp_path / "parts", 8, "leduc_poker", **keys)) as trainer:
        train_until(trainer, 3)
    with pt.Trainer.resume(tmp_path / "parts") as trainer:
        assert trainer.step < 8 * STEPS
        trainer.run()
        assert differing(*(trainer.agent(team).weights.saved() for team in (0, 1)))
    assert differing(tensors(tmp_path / "whole"), tensors(tmp_path / "parts")) == []


def test_a_game_without_teams_is_refused():
    with pytest.raises(pt.UsageError, match="has no teams"):
        pt.Trainer(small(**SEPARATE), run_folder=False)
