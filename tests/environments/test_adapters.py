"""Gymnasium and PufferLib. This file also passes under Gymnasium 0.29."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from python_envs import NUMBER, Counter, TwoOfEight
from scripted import means, play, playing

from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import Spaces

MODES = ["NextStep", "SameStep", "Disabled"] if hasattr(gym.vector, "AutoresetMode") else [None]


def vector(make, mode, kind=gym.vector.SyncVectorEnv):
    def made(num_envs):
        return kind([make] * num_envs, **({"autoreset_mode": mode} if mode else {}))

    return made


def test_termination_ends_the_value_and_the_hidden_state():
    rollout, found = play(Counter, agents=3)
    assert rollout.observed.features[2, :, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert rollout.values[2].tolist() == [0, 101, 202, 0, 101, 202, 0]
    assert rollout.next_values[2].tolist() == [101, 202, 0, 101, 202, 0, 101]
    assert rollout.ended[2].tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert rollout.resets[2].tolist() == [1, 0, 0, 1, 0, 0, 1]
    assert (found["episodes"], found["episode_return"], found["score"]) == (6, 3, 30)
    assert "label" not in found


def test_only_finite_numbers_are_metrics():
    info = {"won": np.True_, "laps": 3, "hash": 10**400, "time": np.nan, "path": np.zeros(2)}
    converter = Spaces.from_gymnasium(NUMBER, NUMBER).converter()
    assert converter.metrics(info) == {"won": 1, "laps": 3}


@pytest.mark.parametrize(
    ("parameters", "limit"), [({"truncates": True}, None), ({"length": 99}, 3)], ids=["own", "ours"]
)
def test_time_limit_bootstraps_from_the_final_observation_and_its_hidden_state(parameters, limit):
    rollout, found = play(Counter, horizon=6, parameters=parameters, max_episode_steps=limit)
    assert rollout.next_values[0].tolist() == [101, 202, 303, 101, 202, 303]
    assert rollout.ended[0].tolist() == [0, 0, 1, 0, 0, 1]
    assert (found["unfinished"], found["score"]) == (bool(limit), 30)


def test_the_next_rollout_starts_from_the_hidden_state_that_the_bootstrap_left_alone():
    with playing(Counter, horizon=2, parameters={"length": 5}) as (_, collector):
        assert collector.collect().next_values[0].tolist() == [101, 202]
        second = collector.collect()
    assert second.initial_state.tolist() == [[2]]
    assert (second.values[0].tolist(), second.resets[0].tolist()) == ([202, 303], [0, 0])


def test_the_quota_takes_each_agents_first_episodes_only():
    assert play(Counter, agents=2, horizon=20, episodes=4)[1]["episodes"] == 4


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_vector_has_the_same_episodes_in_each_autoreset_mode(mode, truncates):
    # Gymnasium's own vectors keep the final observation without copying it.
    def make():
        return Copying(Counter(truncates=truncates))

    rollout, found = play(vector(make, mode), agents=2, horizon=8)
    valid = rollout.valid[1]
    assert valid.tolist() == ([1, 1, 1, 0] * 2 if mode == "NextStep" else [1] * 8)
    assert rollout.values[1, valid][:6].tolist() == [0, 101, 202] * 2
    assert rollout.next_values[1, valid][:6].tolist() == [101, 202, 303 * truncates] * 2
    for numbers in (rollout.rewards, rollout.values, rollout.next_values):
        assert not numbers[~rollout.valid].any()
    assert (found["episode_return"], found["episode_length"], found["score"]) == (3, 3, 30)


class Copying(gym.ObservationWrapper):
    def observation(self, observation):
        return observation.copy()


@pytest.mark.parametrize("mode", MODES)
def test_our_time_limit_truncates_a_vectors_members(mode):
    rollout, found = play(vector(lambda: Counter(99), mode), 2, 4, max_episode_steps=2)
    assert rollout.next_values[0].tolist() == [101, 202, 101, 202]
    assert (found["episode_length"], found["unfinished"]) == (2, 1)


@pytest.mark.parametrize("mode", ["single", *MODES])
@pytest.mark.parametrize("form", ["info", "observation", "method"])
def test_the_mask_that_chose_an_action_is_stored(form, mode):
    make = functools.partial(TwoOfEight, form)
    rollout, _ = play(make if mode == "single" else vector(make, mode), agents=3, horizon=20)
    masks = rollout.observed.masks
    assert (masks[rollout.valid].sum(1) == 2).all()
    assert masks.gather(2, rollout.actions.long()).all()
    assert rollout.observed.features.shape[2] == 1


def test_an_asynchronous_vector_gives_masks_and_takes_calls():
    make = vector(lambda: TwoOfEight("method"), MODES[0], gym.vector.AsyncVectorEnv)
    with playing(make, agents=2) as (environment, collector):
        with pytest.raises(UsageError, match="no attribute or method called 'from'"):
            environment.call("from")
        assert environment.call("form") == ["method"] * 2
        rollout = collector.collect()
    assert (rollout.observed.masks[rollout.valid].sum(1) == 2).all()


def test_a_wrapper_that_counts_environments_does_not_make_a_vector_of_one():
    rollout, found = play(lambda: gym.wrappers.RecordEpisodeStatistics(Counter()), agents=2)
    assert (rollout.agents, found["episode_return"]) == (2, 3)


def test_a_ready_environment_is_used_as_it_is_and_left_open():
    env = Counter()
    env.close = lambda: pytest.fail("it was closed")
    rollout, _ = play(env, agents=64)
    assert (rollout.agents, env.steps) == (1, 7)


def test_a_parameter_that_the_callable_does_not_take_is_an_attribute():
    with playing("gym:CartPole-v1", parameters={"gravity": 1.6}) as (environment, _):
        assert environment.call("gravity") == [1.6]
    with pytest.raises(UsageError, match="Did you mean 'gravity'"):
        play("gym:CartPole-v1", parameters={"gravty": 1.6})
    with pytest.raises(UsageError, match="Did you mean 'length'"):
        play(Counter, parameters={"lenght": 2})
    with pytest.raises(UsageError, match="'render' is a method"):
        play(Counter, parameters={"render": True})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("brekout", "Did you mean 'breakout'"),
        ("CartPole-v1", "Did you mean 'gym:CartPole-v1'"),
        ("gym:cartpol-v1", "Did you mean 'gym:CartPole-v1'"),
        ("gym:no_such_package:Id-v0", "no module called 'no_such_package'"),
        ("python_envs:Countr", "Did you mean 'Counter'"),
        ("python_envz:Counter", "Did you mean 'python_envs'"),
        ("tests/python_env.py:Counter", "Did you mean 'python_envs.py'"),
        ("tests/python_envs.py", "say which function"),
        ("python_envs:NUMBER", "Name a function or a class"),
        ("python_envs:Faulty", "missing 1 required.*--env.KEY"),
        ("builtins:dict", "is not an environment"),
    ],
)
def test_a_wrong_name_gets_its_cause_and_a_suggestion(name, message):
    with pytest.raises(UsageError, match=message):
        play(name)


def test_a_part_that_cannot_be_used_is_named_in_a_note(caplog):
    class Talkative(gym.ObservationWrapper):
        observation_space = gym.spaces.Dict(count=NUMBER, mission=gym.spaces.Text(9))

        def observation(self, observation):
            return {"count": observation, "mission": "count"}

    assert play(lambda: Talkative(Counter()))[0].values[0, 1] == 101
    assert "does not see observation['mission'], a Text" in caplog.text


@pytest.mark.parametrize("make", [Counter, lambda **keys: Counter(**keys)])
def test_an_environment_renders_though_it_takes_no_render_mode(make):
    with playing(make, horizon=2, render=True) as (environment, collector):
        collector.collect()
        assert (environment.frame() == np.full((8, 8, 3), 2)).all()
        assert environment.frames_per_second == 12


@pytest.fixture
def pufferlib(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # importing it leaves a link in the current folder
    return pytest.importorskip("pufferlib")


def test_a_puffer_env_is_played_through_its_own_buffers(pufferlib, caplog):
    class Herd(pufferlib.PufferEnv):
        """Agent 0 terminates at age 2. Agent 1 is truncated at 3, and sits the next step out."""

        single_observation_space, single_action_space = NUMBER, gym.spaces.Discrete(2)
        num_agents = 2

        def reset(self, seed=None):
            return self.observations, []

        def step(self, actions):
            assert actions is self.actions
            self.rewards[:] = actions + 1
            self.observations[self.masks] += 1
            self.terminals[0] = self.observations[0, 0] == 2
            self.truncations[1] = self.observations[1, 0] == 3
            self.observations[self.terminals | self.truncations] = 0
            self.masks[:] = ~self.truncations
            return self.observations, self.rewards, self.terminals, self.truncations, [{"score": 7}]

        def close(self):
            pass

    with playing(Herd, agents=4, horizon=5) as (environment, collector):
        rollout = collector.collect()
        assert means(environment)["score"] == 7
    assert rollout.rewards[2:].tolist() == [[1, 2, 1, 2, 1], [2, 1, 2, 0, 2]]
    assert rollout.next_values[2:].tolist() == [[101, 0, 101, 0, 101], [101, 202, 202, 0, 101]]
    assert "no final observation" in caplog.text


@pytest.fixture
def respawning(pufferlib):
    class Respawning(pufferlib.PufferEnv):
        """No agent is ever terminal. Every third step it logs that step's number."""

        single_observation_space, single_action_space = NUMBER, gym.spaces.Discrete(2)

        def __init__(self, agents=2, in_place=True, buf=None, seed=0):
            self.num_agents, self.in_place, self.steps = agents, in_place, 0
            super().__init__(buf)

        def reset(self, seed=None):
            return self.observations, []

        def step(self, actions):
            self.steps += 1
            logs = [] if self.steps % 3 else [{"score": self.steps}]
            rewards = self.rewards if self.in_place else self.rewards + 1
            return self.observations, rewards, self.terminals, self.truncations, logs

        def close(self):
            pass

    return Respawning


@pytest.mark.parametrize("agents", [1, 2])
def test_a_puffer_envs_logs_are_reported_though_no_episode_ends(respawning, agents, caplog):
    _, found = play(respawning(agents), agents, horizon=10)
    assert (found["episodes"], found["score"], caplog.messages) == (0, 6, [])


def test_a_puffer_env_that_returns_what_its_buffers_lack_is_told_of(respawning, caplog):
    play(respawning(in_place=False))
    assert "returns other rewards than self.rewards holds" in caplog.text


def test_pufferlibs_own_vectors_and_wrappers_get_advice_that_fits(respawning):
    from pufferlib import emulation, vector

    class One:  # PettingZoo itself needs a newer Gymnasium than PufferLib allows
        possible_agents = ("a",)

        def observation_space(self, agent):
            return NUMBER

        def action_space(self, agent):
            return gym.spaces.Discrete(2)

    with pytest.raises(UsageError, match=r"Serial is not needed.*gave to pufferlib\.vector\.make"):
        play(vector.make(respawning, backend=vector.Serial, num_envs=2))
    with pytest.raises(UsageError, match="Return the PettingZoo environment"):
        play(emulation.PettingZooPufferEnv(One()))
    assert play(lambda: emulation.GymnasiumPufferEnv(Counter()))[1]["episode_return"] == 3
