"""Other libraries' conventions. Those that cannot be installed here have small imitations."""

from dataclasses import dataclass
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from pettingzoo import ParallelEnv
from pettingzoo.classic.tictactoe import tictactoe
from python_envs import NUMBER, Counter, TwoOfEight, number
from scripted import means, play, playing

import puffer_train as pt
from puffer_train.check.python import check_python
from puffer_train.core.errors import RunError, UsageError
from puffer_train.core.spaces import Spaces, description
from puffer_train.core.spaces.description import Branch

TWO = gym.spaces.Discrete(2)


class Ages:
    """Three members show their age and earn 1 a step. They end at 5, or 5, 6 and 7 if `uneven`."""

    num_envs, single_observation_space, single_action_space = 3, NUMBER, TWO

    def __init__(self, array=np.array, resets=True, truncates=False, final=False, uneven=False):
        self.array, self.resets, self.truncates, self.final = array, resets, truncates, final
        self.limits = 5 + uneven * np.arange(3)

    def observe(self):
        return self.array(self.ages[:, None].astype(np.float32))

    def reset(self, *, seed=None, options=None):
        self.ages = np.zeros(3)
        return self.observe(), {}

    def step(self, actions):
        self.ages += 1
        done = self.ages >= self.limits
        info = {"final_obs": self.observe()} if self.final and done.any() else {}
        self.ages[done & self.resets] = 0
        flags = (done & (not self.truncates), done & self.truncates)
        return self.observe(), self.array(np.ones(3)), *map(self.array, flags), info


class AgesVector(Ages, gym.vector.VectorEnv):
    metadata = {}


BOTH = pytest.mark.parametrize("array", [np.array, torch.tensor], ids=["arrays", "tensors"])


@BOTH
def test_a_vector_that_declares_no_mode_is_known_by_its_final_observations(array, caplog):
    _, found = play(AgesVector(array, final=True), horizon=20)
    assert (found["episode_return"], found["episodes"], caplog.messages) == (5, 12, [])


@BOTH
@pytest.mark.parametrize(
    ("mode", "phrase"), [(None, "declares no autoreset mode"), ("NextStep", "gave a reward")]
)
def test_a_vector_that_resets_earlier_than_it_says_is_told_of(array, mode, phrase, caplog):
    env = AgesVector(array)
    env.metadata = {"autoreset_mode": mode}
    play(env, horizon=20)
    assert [phrase in note and "'SameStep'" in note for note in caplog.messages] == [True]


@BOTH
@pytest.mark.parametrize("mode", ["SameStep", "same_step", gym.vector.AutoresetMode.SAME_STEP])
def test_following_that_advice_gives_the_whole_return(array, mode, caplog):
    env = AgesVector(array)
    env.metadata = {"autoreset_mode": mode}
    assert (play(env, horizon=20)[1]["episode_return"], caplog.messages) == (5, [])


@BOTH
@pytest.mark.parametrize("truncates", [False, True])
def test_a_simulator_that_stays_done_is_told_of(array, truncates, caplog):
    play(Ages(array, resets=False, truncates=truncates, uneven=True), horizon=20)
    assert "stay done after their first episode" in caplog.text


@BOTH
def test_episodes_that_really_last_one_step_are_not(array, caplog):
    bandit = Ages(array)
    bandit.limits[:] = 1
    assert (play(bandit, horizon=50)[1]["episode_length"], caplog.messages) == (1, [])


class ByMask(Ages):
    metadata = {"autoreset_mode": "Disabled"}

    def reset(self, *, seed=None, options=None):
        if options is None:
            return super().reset()
        self.ages[options["reset_mask"]] = 0
        return self.observe(), {}


class BaseEnv(Ages):
    __module__ = "mani_skill.envs.sapien_env"

    def reset(self, seed=None, options=None):
        if options is None:
            return super().reset()
        self.ages[options["env_idx"].numpy()] = 0
        return self.observe(), {}


class ManagerBasedRlEnv(Ages):
    cfg = SimpleNamespace(auto_reset=False)

    def reset(self, *, seed=None, env_ids=None, options=None):
        if env_ids is None:
            return super().reset()
        self.ages[env_ids.numpy()] = 0
        return self.observe(), {}


@pytest.mark.parametrize("kind", [ByMask, BaseEnv, ManagerBasedRlEnv])
def test_a_simulator_that_waits_to_be_reset_is_reset_in_its_own_way(kind, caplog):
    rollout, found = play(kind(torch.tensor, resets=False, truncates=True, uneven=True), horizon=14)
    assert rollout.observed.features[1, :8, 0].tolist() == [0, 1, 2, 3, 4, 5, 0, 1]
    assert rollout.next_values[1, 5] == 606
    assert (found["episode_length"], caplog.messages) == (6, [])


# mjlab's spaces: data classes with Gymnasium's names, and none of its methods.
@dataclass
class Box:
    shape: tuple
    dtype: str = "float32"
    low: float = -np.inf
    high: float = np.inf


@dataclass
class Dict:
    spaces: dict


class Groups(Ages):
    single_action_space = Box((2,))

    def __init__(self, *names):
        super().__init__(torch.tensor)
        self.single_observation_space = Dict({name: Box((1,)) for name in names})

    def observe(self):
        ages = super().observe()
        scales = {"policy": 1, "actor": 1, "camera": 10, "critic": -1, "teacher_obs": -1}
        return {name: scales[name] * ages for name in self.single_observation_space.spaces}


@pytest.mark.parametrize(
    "names", [("policy", "critic", "camera"), ("critic", "actor", "camera", "teacher_obs")]
)
def test_the_actor_never_reads_a_privileged_group(names, caplog):
    rollout, _ = play(Groups(*names))
    assert rollout.observed.features[0, 2].tolist() == [2, 20]
    assert "does not see observation['critic'], a group of privileged" in caplog.text


def test_check_reads_the_critics_group_too_and_speaks_of_it_once(caplog):
    class Spoiled(Groups):
        def observe(self):
            seen = super().observe()
            return seen | {"critic": (3 - seen["policy"]).sqrt()}

    def problems(kind):
        report = check_python(lambda num_envs: kind("policy", "critic"), {}, 100, 0)
        return " ".join(x.problem for x in report.findings)

    assert "critic" not in problems(Groups)
    assert caplog.text.count("does not see observation['critic']") == 1
    assert "at step 4: the observation is not finite" in problems(Spoiled)


def test_a_stored_policy_that_read_the_critics_group_goes_on_reading_it(caplog):
    groups = gym.spaces.Dict(camera=NUMBER, critic=NUMBER, policy=NUMBER)
    now = Spaces.from_gymnasium(groups, TWO)
    number_leaf = now.observation.children["policy"]
    trained = Spaces(Branch("dict", dict.fromkeys(groups, number_leaf)), now.action, False)
    assert not trained.fits(now)
    rows = now.as_trained(trained).encode({"camera": [1], "critic": [2], "policy": [3]})
    assert rows.features.tolist() == [1, 2, 3]
    assert "trained on privileged observations" in caplog.text


def test_a_run_that_read_the_critics_group_is_evaluated_and_resumed(tmp_path, monkeypatch, caplog):
    def make():
        return Groups("camera", "critic", "policy")

    keys = {"train.total_timesteps": 96, "train.horizon": 16, "base.run_dir": str(tmp_path / "run")}
    with monkeypatch.context() as unwithheld:
        unwithheld.setattr(description, "withhold_privileged", lambda node: node)
        with pt.Trainer(pt.load_config(None, keys), env=make) as trainer:
            trainer.run()
    assert pt.evaluate(tmp_path / "run", env=make, episodes=3).episode_return == 5
    longer = {"train.total_timesteps": 192}
    with pt.Trainer.resume(tmp_path / "run", make, overrides=longer) as trainer:
        assert trainer.run().steps == 192
    assert caplog.text.count("trained on privileged observations") == 2


class Descending(Ages):
    """Its state moves down the slope of x², and what it returns requires a gradient."""

    def __init__(self, detaches=True):
        super().__init__(torch.tensor)
        self.detaches = detaches

    def reset(self, *, seed=None, options=None):
        self.x = torch.full((3, 1), 8.0, requires_grad=True)
        return self.x, {}

    def step(self, actions):
        x = self.x.detach().requires_grad_() if self.detaches else self.x
        energy = x.square().sum(1)
        self.x = x - torch.autograd.grad(energy.sum(), x)[0] / 4
        done = torch.tensor([True, False, False])
        return self.x, energy, done, torch.zeros_like(done), {"energy": energy}


def test_a_simulator_may_use_autograd_and_return_its_tensors(caplog):
    with torch.no_grad():
        rollout, found = play(Descending(), horizon=70)
    assert rollout.rewards[0, :3].tolist() == [64, 16, 4]
    assert not (rollout.rewards.requires_grad or rollout.observed.features.requires_grad)
    assert (found["energy"], caplog.messages) == (pytest.approx(64 * 4 / 3 / 70), [])


def test_a_graph_that_grows_with_every_step_is_told_of(caplog):
    play(Descending(detaches=False), horizon=70)
    assert "Detach the state" in caplog.text


def test_a_simulator_in_the_style_of_genesis_gets_advice_that_fits():
    class Legged:
        num_envs, num_obs, num_actions = 3, 1, 1

        def reset(self):
            return torch.zeros(3, 1), None

        def step(self, actions):
            return torch.zeros(3, 1), torch.zeros(3), torch.zeros(3), {"time_outs": torch.zeros(3)}

    with pytest.raises(UsageError, match=r"declares no observation_space.*get_observations"):
        play(Legged)
    Legged.single_observation_space = Legged.single_action_space = NUMBER
    with pytest.raises(RunError, match=r"returned 4 values.*rsl_rl"):
        play(Legged)


class Unseeded(Counter):
    def reset(self):
        return super().reset()


def test_a_reset_that_takes_no_seed_trains_and_is_told_of(caplog):
    assert play(Unseeded, agents=4)[1]["episode_return"] == 3
    assert ["reset() takes no seed" in note for note in caplog.messages] == [True]
    with pytest.raises(UsageError, match=r"Declare reset\(self, \*, seed=None, options=None\)"):
        play(lambda: gym.wrappers.TimeLimit(Unseeded(), 9))


@pytest.mark.parametrize("make", [lambda: Counter(truncates=True), TwoOfEight])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_infos_as_a_list_give_the_same_rollout_and_metrics(make, mode):
    def vector(num_envs):
        return gym.vector.SyncVectorEnv([make] * num_envs, autoreset_mode=mode)

    expected, expected_means = play(vector, agents=3, horizon=12)
    found, found_means = play(
        lambda num_envs: gym.wrappers.vector.DictInfoToList(vector(num_envs)), agents=3, horizon=12
    )
    assert torch.equal(found.next_values, expected.next_values)
    assert torch.equal(found.observed.masks, expected.observed.masks)
    assert found_means == expected_means


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
def test_a_wrapper_whose_statistics_are_not_saved_is_told_of_wherever_it_is(name, caplog):
    def single():
        return getattr(gym.wrappers, name)(Counter())

    play(single, agents=3)
    play(gym.vector.SyncVectorEnv([single] * 2))
    play(getattr(gym.wrappers.vector, name)(gym.vector.SyncVectorEnv([Counter] * 2)))
    assert [f"{name}'s statistics are not saved" in note for note in caplog.messages] == [True] * 3


def test_gymnasiums_episode_statistics_are_reported_under_their_path():
    single = gym.wrappers.RecordEpisodeStatistics(Counter())
    vectors = [
        gym.wrappers.vector.RecordEpisodeStatistics(
            gym.vector.SyncVectorEnv([Counter] * 2, autoreset_mode=mode)
        )
        for mode in ("NextStep", "SameStep")
    ]
    assert [play(env)[1]["episode/r"] for env in (single, *vectors)] == [3, 3, 3]


class Pair(ParallelEnv):
    """Two steps, whose outcome `change` may alter."""

    possible_agents = ("a", "b")

    def __init__(self, **change):
        self.change = change

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return TWO

    def reset(self, seed=None, options=None):
        self.agents, self.age = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, number(0)), {}

    def step(self, actions):
        self.age += 1
        usual = {"seen": number(self.age), "rewards": 1, "ended": False, "late": self.age == 2}
        outcome = {name: dict.fromkeys(self.agents, value) for name, value in usual.items()}
        return *(outcome | (self.change if self.age == 2 else {})).values(), {}


def test_rewards_for_no_known_agent_are_told_of(caplog):
    assert play(Pair(rewards={0: 1, 1: 1}))[1]["episode_return"] == 1
    assert "gives rewards for keys that are no agent" in caplog.text


def test_a_truncated_agent_without_an_observation_keeps_its_last_value(caplog):
    assert play(Pair(seen={}))[0].next_values[0, :2].tolist() == [101, 101]
    assert "no final observation" in caplog.text


def test_a_turn_based_game_that_never_accumulates_its_rewards_is_told_of(caplog):
    game = tictactoe.raw_env()
    play(game, agents=2)
    assert caplog.messages == []
    game._accumulate_rewards = lambda: None
    play(game, agents=2)
    assert "End step() with self._accumulate_rewards()" in caplog.text


def test_ales_vector_reports_no_metric_of_the_next_episode(caplog):
    ale = pytest.importorskip("ale_py.vector_env")

    def breakout(**options):
        return ale.AtariVectorEnv("breakout", 2, max_num_frames_per_episode=80, **options)

    def metrics(mode):
        with playing(breakout(autoreset_mode=mode), horizon=25) as (environment, collector):
            collector.engine.value = lambda observed, hidden, out: out.fill(0)  # it has no features
            collector.collect()
            return means(environment)

    found = metrics("NextStep")
    assert (found["episodes"], caplog.messages) == (2, [])
    assert found["episode_frame_number"] >= 80 and "env_id" not in found
    found = metrics("SameStep")
    assert found["episodes"] == 2 and not found.keys() & {"lives", "episode_frame_number"}
    assert "same-step mode" in caplog.text
    with pytest.raises(UsageError, match="without batch_size"):
        play(breakout(batch_size=1))


def test_an_envpool_pool_says_that_the_seed_does_not_reach_it(caplog):
    envpool = pytest.importorskip("envpool")
    _, found = play(envpool.make_gymnasium("CartPole-v1", num_envs=2), horizon=60)
    assert found["episode_return"] == found["episode_length"] == found["elapsed_step"]
    assert ["--seed does not reach it" in note for note in caplog.messages] == [True]
    with pytest.raises(UsageError, match="without batch_size"):
        play(envpool.make_gymnasium("CartPole-v1", num_envs=2, batch_size=1))
