"""A separate critic, the KL that is held, and the defaults that follow the environment."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch
from small_runs import differing, small, tensors, train_until

import puffer_train as pt
from puffer_train.backend import driver
from puffer_train.backend.graphs import Replayed
from puffer_train.config import recorded
from puffer_train.config.task_defaults import simulator_minibatch
from puffer_train.core.device import Device
from puffer_train.core.errors import UsageError
from puffer_train.many import keeping
from puffer_train.many.training import GroupPlan
from puffer_train.policy.module import build_policy
from puffer_train.runs.settling import simulator_agents, total_agents

NUMBER = gym.spaces.Box(-np.inf, np.inf, (1,))
DRIFT = f"{Path(__file__).parents[2]}/examples/simulator.py:Drift"
ENGINES = ["fused", "ops", "reference"]


class Wages:
    """The right choice earns 1. The critic is told the wage that comes on top, and a secret."""

    single_action_space = gym.spaces.Discrete(2)
    single_observation_space = gym.spaces.Dict(policy=NUMBER, critic=NUMBER, extra=NUMBER)

    def __init__(self, num_envs, wages=0.0, shown=1.0):
        self.num_envs, self.wages, self.shown = num_envs, wages, shown

    def reset(self, *, seed=None, options=None):
        self.random = np.random.default_rng(seed)
        return self.observe(), {}

    def observe(self):
        self.cue, self.wage = self.random.normal(size=(2, self.num_envs, 1)).astype(np.float32)
        return {"policy": self.cue, "critic": self.shown * self.wage, "extra": 0 * self.cue}

    def step(self, actions):
        right = actions == (self.cue[:, 0] > 0)
        reward, ended = right + self.wages * self.wage[:, 0], np.ones(self.num_envs, bool)
        return self.observe(), reward, ended, ~ended, {"right": right}


def trainer_of(env=Wages, iterations=6, **changes):
    config = small(None, iterations, None, vec__max_episode_steps=None, **changes)
    return pt.Trainer(config, env, reporters=[], run_folder=False)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_critic_that_knows_the_wage_explains_it(engine, device):
    def last(**changes):
        keys = {"base__engine": engine, "base__device": str(device), "env__wages": 10.0}
        sizes = {"vec__total_agents": 64, "train__minibatch_size": 128, "policy__cell": "mlp"}
        with trainer_of(iterations=8 * 40, **keys, **sizes, **changes) as trainer:
            return list(trainer)[-1]

    told, blind = last(), last(policy__critic="shared")
    assert told["value_loss"] < 0.1 * blind["value_loss"]
    assert told["right"] > blind["right"] + 0.05


def test_the_actors_rollout_does_not_depend_on_the_critics_observations(device):
    def first_rollout(shown):
        with trainer_of(base__device=str(device), env__shown=shown) as trainer:
            return trainer._parts.collector.collect().tensors().map(torch.clone)

    one, other = first_rollout(1.0), first_rollout(-50.0)
    assert torch.equal(one.actions, other.actions) and torch.equal(one.logprobs, other.logprobs)
    assert not torch.equal(one.values, other.values)


@pytest.mark.gpu
@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("width", [32, 128])
def test_graphs_with_an_actor_and_a_critic_side_by_side_learn_what_plain_launches_do(
    width, capture, tmp_path, monkeypatch
):
    def trained(name, capture):
        keys = {"vec__total_agents": 512, "train__minibatch_size": 512, "env__wages": 5.0}
        keys |= {"policy__hidden_size": width, "vec__capture": capture, "base__device": "cuda:0"}
        with pt.Trainer(small(tmp_path / name, 64 * 40, DRIFT, **keys)) as trainer:
            trainer.run()
        return tensors(tmp_path / name)

    is_capturing, answers = driver.is_capturing, []
    monkeypatch.setattr(
        driver, "is_capturing", lambda index: answers.append(is_capturing(index)) or answers[-1]
    )
    in_graphs = trained("in_graphs", capture)
    assert any(answers)
    monkeypatch.setattr(Replayed, "run", lambda _, function: function())
    assert not differing(in_graphs, trained("plain", capture=False))


def test_an_agent_acts_and_exports_without_the_critics_observations(tmp_path):
    with trainer_of(policy__actor_observations="policy") as trainer:
        trainer.run()
        agent = trainer.agent()
    assert agent.spaces.layout.features == 1
    observation = {"policy": np.ones(1, np.float32)}
    action, _ = agent.act(observation, greedy=True)
    assert action == agent.act(observation | {"critic": np.full(1, 1e6)}, greedy=True)[0]
    pt.export(agent, tmp_path / "agent.onnx", outputs=True)
    graph = onnx.load(tmp_path / "agent.onnx").graph
    names = [port.name for port in (*graph.input, *graph.output)]
    assert "logits" in names and not [x for x in names if "critic" in x or x == "value"]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_with_a_critic_and_a_held_kl_resumes_exactly(engine, tmp_path):
    keys = {"policy__critic": "separate", "train__target_kl": 0.01, "base__engine": engine}
    with pt.Trainer(small(tmp_path / "whole", **keys)) as trainer:
        trainer.run()
    with pt.Trainer(small(tmp_path / "halves", **keys)) as trainer:
        train_until(trainer, 3)
        trainer.save()
    with pt.Trainer.resume(tmp_path / "halves") as trainer:
        trainer.run()
    whole = tensors(tmp_path / "whole")
    assert any(name.startswith("critic.") for name in whole)
    assert not differing(whole, tensors(tmp_path / "halves"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"policy__critic_observations": "critik"}, "Did you mean 'critic'"),
        ({"policy__critic_observations": "critic", "policy__critic": "shared"}, "needs policy.cr"),
        ({"policy__critic": "separate", "selfplay__pool_size": 2}, "does not go with"),
    ],
)
def test_keys_that_cannot_be_followed_are_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        trainer_of(**changes)


@pytest.mark.parametrize("target", [0.002, 0.02])
def test_the_kl_is_held_near_its_target(target, device):
    keys = {"train__target_kl": target, "train__anneal_lr": False, "train__learning_rate": 0.02}
    keys |= {"vec__total_agents": 128, "train__minibatch_size": 128, "base__device": str(device)}
    config = small(None, 16 * 60, "pendulum", **keys)
    with pt.Trainer(config, reporters=[], run_folder=False) as trainer:
        found = [report["approx_kl"] for report in trainer]
    assert np.median(found[30:]) == pytest.approx(target, rel=0.4)


class Joints(gym.Env):
    observation_space = NUMBER

    def __init__(self, count=4):
        self.action_space = gym.spaces.Box(-1, 1, (count,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}


def settled(config):
    with pt.Trainer(config, Joints, reporters=[], run_folder=False) as trainer:
        return trainer.config


TWO_HERE = {"base.device": "cpu", "vec.num_workers": 0, "vec.total_agents": 2}


def test_continuous_actions_get_their_defaults_where_nothing_was_chosen(caplog):
    config = settled(pt.load_config(None, TWO_HERE | {"policy.initial_log_std": 0}))
    assert config.policy.critic == "separate" and config.train.target_kl
    assert config.policy.initial_log_std == 0
    taken = "policy.initial_action_gain = 0.01, policy.critic = separate"
    assert f"Using the continuous defaults: {taken}" in caplog.text
    few = settled(pt.load_config(None, TWO_HERE | {"env.count": 3}))
    assert few.policy.critic == "shared" and few.train.target_kl is None


@pytest.mark.gpu
def test_a_gpus_simulator_with_many_joints_gets_a_robots_defaults_but_for_those_chosen():
    config = pt.load_config(None, {"base.device": "cuda:0", "policy.hidden_size": 64})
    with pt.Trainer(config, DRIFT, reporters=[], run_folder=False) as trainer:
        policy = trainer.config.policy
        assert (policy.cell, policy.hidden_size, policy.critic) == ("mlp", 64, "separate")
        assert trainer.config.vec.total_agents == 8192


def test_a_chosen_rate_is_not_overruled_by_a_held_kl():
    config = settled(pt.load_config(None, TWO_HERE | {"train.learning_rate": 0.05}))
    assert config.policy.critic == "separate" and config.train.target_kl is None


@pytest.mark.parametrize(
    ("keys", "agents"),
    [
        ({}, 8192),
        ({"train.total_timesteps": 10_000_000}, 2048),
        ({"train.total_timesteps": 1_000_000}, 256),
        ({"train.total_timesteps": 100_000}, None),
        ({"vec.total_agents": 32}, None),
    ],
)
def test_a_gpus_simulator_has_as_many_worlds_as_its_run_can_use(keys, agents):
    config = pt.load_config(None, keys)
    assert simulator_agents(config, Device("cuda:0")) == agents
    assert simulator_agents(config, Device("cpu")) is None


@pytest.mark.parametrize(("agents", "minibatch"), [(1024, 2048), (4096, 8192), (16384, 16384)])
def test_a_simulators_minibatch_follows_its_agents(agents, minibatch):
    assert simulator_minibatch(agents) == minibatch


def test_ale_has_its_own_number_of_agents_unless_one_was_chosen():
    config = pt.load_config("atari:Pong")
    assert total_agents(config, "atari:Pong") == 64
    assert total_agents(config, "gym:CartPole-v1") == 32
    assert total_agents(config.replace({"vec.total_agents": 32}), "atari:Pong") == 32
    assert total_agents(config.taken_whole(), "atari:Pong") == 32


def test_a_tuned_file_is_taken_whole(tmp_path):
    (file := tmp_path / "own.ini").write_text("[train]\nlearning_rate = 0.007\n")
    config = settled(pt.load_config(file, TWO_HERE))
    assert config.policy.critic == "shared" and config.train.target_kl is None


def test_the_log_std_starts_where_it_is_told():
    config = small(env="pendulum", policy__initial_log_std=-1.5)
    with pt.Trainer(config, reporters=[], run_folder=False) as trainer:
        assert trainer.policy.log_std.tolist() == [-1.5]


@pytest.mark.parametrize("gain", [0, 0.01])
def test_the_action_gain_shrinks_the_means_and_not_the_value(gain):
    def first(gain, by_module):
        config = small(env="pendulum", policy__initial_action_gain=gain)
        with pt.Trainer(config, reporters=[], run_folder=False) as trainer:
            built = build_policy(trainer.agent().spaces, config.policy, config.base.seed)
            return (built if by_module else trainer.policy).network.decoder.weight.detach()

    expected = first(1, by_module=False) * torch.tensor([[gain], [1.0]])
    assert torch.equal(first(gain, by_module=False), expected)
    assert torch.equal(first(gain, by_module=True), expected)


def test_a_groups_runs_follow_the_kind_also_after_a_resume(tmp_path):
    config = pt.load_config(None, TWO_HERE | {"train.gae_lambda": 0.95})
    keeping.write_manifest(tmp_path, GroupPlan.new(config, [1], {}, None).manifest, config)
    again = settled(recorded.read(tmp_path / keeping.GROUP_CONFIG, None)[0])
    assert again == settled(config) and again.train.target_kl and again.train.gae_lambda == 0.95
