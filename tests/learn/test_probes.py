"""Faults that users of other trainers have reported, each as a probe, on every engine."""

import functools
import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from probes import Annuity, Cue, EighthActionPays, Errand, Gamble, OddCartPole, Spot, Strict
from python_envs import Counter, Noise, TwoOfEight
from torch_simulator import Clocks

import puffer_train as pt
from puffer_train.collect.choice import FASTEST_FIRST


@pytest.fixture(params=FASTEST_FIRST)
def lab(request):
    return Lab(request.param, "cpu")


@pytest.fixture(params=FASTEST_FIRST)
def any_lab(request, device):
    """For what could go wrong on a GPU alone."""
    return Lab(request.param, device)


class Lab:
    """Trains and scores with one engine on one device."""

    def __init__(self, engine, device):
        self.engine, self.device = engine, str(device)

    def trainer(self, env, steps, **keys):
        settings = {
            "base.engine": self.engine,
            "base.device": self.device,
            "vec.num_workers": 0,
            "train.total_timesteps": steps,
        }
        settings |= {key.replace("__", "."): value for key, value in keys.items()}
        return pt.Trainer(pt.load_config(None, settings), env=env, run_folder=False, reporters=[])

    def train(self, env, steps, until=math.inf, **keys):
        """A small policy and short iterations, unless the keys say otherwise.

        It stops once the return is `until`, so `steps` can allow for the unluckiest seed.
        """
        small = {"policy__hidden_size": 32, "policy__num_layers": 1, "train__horizon": 4}
        small |= {"vec__total_agents": 64, "train__minibatch_size": 128, "train__replay_ratio": 1}
        small |= {"train__learning_rate": 0.05, "train__vector_learning_rate": 0.05}
        with self.trainer(env, steps, **small | keys) as trainer:
            self.reports = []
            for report in trainer:
                self.reports.append(report)
                if (report["episode_return"] or 0) >= until:
                    break
            return trainer.agent()

    def score(self, agent, env, episodes=32, greedy=True):
        options = {"engine": self.engine, "device": self.device}
        return pt.evaluate(agent, env, episodes=episodes, greedy=greedy, **options)

    def worst(self, key):
        return max(abs(report[key]) for report in self.reports)

    @property
    def rounding(self):
        return 1e-5 if self.device == "cpu" else 1e-2  # a GPU multiplies in bfloat16


def test_training_replays_what_acting_did_across_episode_ends(any_lab):
    any_lab.train(Noise, 1024, train__learning_rate=0, train__vector_learning_rate=0)
    assert any_lab.worst("replay_error") < any_lab.rounding
    assert any_lab.worst("approx_kl") < any_lab.rounding


@pytest.mark.parametrize("name", ["pettingzoo.classic.tictactoe_v3:env", "zoo_envs:Relay"])
def test_training_replays_what_acting_did_when_agents_wait_or_leave(lab, name):
    lab.train(name, 300, vec__total_agents=12)
    assert lab.worst("replay_error") < lab.rounding


def test_the_last_step_of_a_segment_is_learned(lab):
    agent = lab.train(EighthActionPays, 20_000, until=0.97, train__horizon=8)
    assert lab.score(agent, EighthActionPays, greedy=False).episode_return > 0.9


@pytest.mark.parametrize(("truncates", "value"), [(True, (9, 11)), (False, (2.2, 3.8))])
def test_a_time_limit_is_not_the_end_of_the_world(lab, truncates, value):
    keys = {"train__gamma": 0.9, "policy__cell": "mlp", "vec__total_agents": 16}
    keys |= {"train__minibatch_size": 64, "train__learning_rate": 0.1}
    lab.train(functools.partial(Annuity, truncates), 2500, **keys)
    assert value[0] < lab.reports[-1]["value_mean"] < value[1]


def test_rewards_are_not_clipped_by_default(lab):
    with lab.trainer(Gamble, 8000) as trainer:
        trainer.run()
        agent = trainer.agent()
    assert lab.score(agent, Gamble, episodes=640).episode_return == pytest.approx(50, abs=8)


@pytest.mark.parametrize(
    ("cell", "steps", "share"), [("mingru", 60_000, (0.95, 1)), ("mlp", 6000, (0.35, 0.65))]
)
def test_a_cue_is_carried_by_memory_alone(lab, cell, steps, share):
    keys = {"train__horizon": 10, "train__minibatch_size": 320, "train__replay_ratio": 2}
    keys |= {"train__gae_lambda": 1, "policy__num_layers": 2, "policy__cell": cell}
    agent = lab.train(Cue, steps, until=0.9, **keys)
    assert share[0] <= lab.score(agent, Cue, episodes=128).episode_return <= share[1]


ODD_UNITS = {
    "large rewards": {"reward": 1e6},
    "small rewards": {"reward": 1e-4},
    "offset observations": {"offset": 1000.0},
    "one wild observation": {"wild_at": 200},
}


def solves_odd_cartpole(lab, wild_at=None, **units):
    copies = itertools.count()

    def make():
        return OddCartPole(**units, wild_at=wild_at if next(copies) == 0 else None)

    with lab.trainer(make, 200_000) as trainer:
        for report in trainer:
            if (report["episode_length"] or 0) > 200:
                played = lab.score(trainer.agent(), lambda: OddCartPole(**units), episodes=16)
                if played.episode_length >= 475:
                    return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("oddity", ODD_UNITS)
def test_the_defaults_solve_cartpole_in_any_units_on_every_engine(lab, oddity):
    assert solves_odd_cartpole(lab, **ODD_UNITS[oddity])


def test_the_defaults_solve_cartpole_with_all_oddities_at_once():
    assert solves_odd_cartpole(Lab("auto", "cpu"), reward=1e6, offset=1000.0, wild_at=200)


def test_only_legal_actions_are_taken_or_learned_from(any_lab):
    agent = any_lab.train(TwoOfEight, 256, vec__total_agents=32)
    assert any_lab.worst("entropy") <= math.log(2) + any_lab.rounding
    assert any_lab.worst("replay_error") < any_lab.rounding
    assert any_lab.score(agent, TwoOfEight, episodes=8, greedy=False).episodes == 8


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vectors_reset_rows_are_in_no_mean(lab, mode):
    def make(num_envs):
        return gym.vector.SyncVectorEnv([Counter] * num_envs, autoreset_mode=mode)

    lab.train(make, 256, vec__total_agents=32)
    for report in lab.reports:
        assert (report["episode_length"], report["episode_return"]) == (3, 3)
        assert report["reward_per_step"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("space", "best"), [(gym.spaces.Discrete(3, start=-1), 1), (gym.spaces.Box(2, 5, (1,)), 5)]
)
def test_actions_are_of_the_environments_own_space_on_all_three_paths(lab, space, best):
    make = functools.partial(Strict, space)
    agent = lab.train(make, 3000)
    assert lab.score(agent, make).episode_return == pytest.approx(best, abs=0.1)
    assert lab.score(agent, make, greedy=False).episodes == 32
    assert all(space.contains(agent.act(np.ones(1), None)[0]) for _ in range(20))


@pytest.mark.parametrize(("horizon", "minibatch"), [(65, 64), (1, 1)])
def test_one_agent_trains_at_any_horizon(lab, horizon, minibatch):
    keys = {"vec__total_agents": 1, "train__horizon": horizon, "train__minibatch_size": minibatch}
    lab.train(Noise, 3 * horizon, **keys)
    assert math.isfinite(lab.worst("policy_loss") + lab.worst("value_loss") + lab.worst("entropy"))


def test_episodes_that_never_end_train_and_report_the_reward_per_step(lab):
    lab.train(lambda: Counter(length=-1), 1024)
    assert lab.reports[-1]["episode_return"] is None
    assert lab.reports[-1]["reward_per_step"] == pytest.approx(1)


def test_a_figure_is_averaged_over_the_episodes_that_give_it():
    class Sometimes(Gamble):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {"lap": 10.0} if self.np_random.random() < 0.1 else {"lap": math.nan}

    lab = Lab("auto", "cpu")
    keys = {"vec__total_agents": 4, "train__horizon": 1, "train__minibatch_size": 4}
    agent = lab.train(Sometimes, 1200, **keys)
    assert {report.get("lap") for report in lab.reports} - {None} == {10}
    assert lab.score(agent, Sometimes, episodes=100).lap == 10


def test_a_torch_simulator_is_learned(any_lab):
    # Members that end and members that are cut off look alike, so a long view is mostly noise.
    any_lab.train(Clocks, 3000, train__gamma=0.5)
    assert (
        any_lab.reports[0]["reward_per_step"]
        < 3.9
        < 4.6
        < any_lab.reports[-1]["reward_per_step"]
        <= 5
    )


def test_an_image_is_learned_and_stays_bytes(device):
    lab = Lab("auto", device)
    agent = lab.train(Spot, 20_000, until=0.95)
    assert (agent.spaces.layout.features, agent.spaces.layout.pixels) == (0, 768)
    assert lab.score(agent, Spot, episodes=128).episode_return > 0.95
    assert lab.worst("replay_error") < lab.rounding


def test_nested_spaces_with_an_embedding_and_mixed_actions_are_learned(device):
    lab = Lab("auto", device)
    agent = lab.train(Errand, 20_000, until=0.85)
    assert agent.spaces.layout.features == 2
    assert lab.score(agent, Errand, episodes=64).episode_return > 0.8


def test_a_seed_gives_the_same_weights_on_any_number_of_workers():
    lab = Lab("auto", "cpu")
    alone, shared = (lab.train(Noise, 1500, vec__num_workers=count).policy for count in (0, 3))
    assert all(map(torch.equal, alone.state_dict().values(), shared.state_dict().values()))
