import numpy as np
import pytest
from gymnasium import spaces
from python_envs import number
from scripted import play, playing

from puffer_train.core.errors import UsageError

pettingzoo = pytest.importorskip("pettingzoo")

from zoo_envs import Relay, SameSpaces  # noqa: E402


class Turns(SameSpaces, pettingzoo.AECEnv):
    """Moves go in the given order. Move k pays its maker k and the other 10 k."""

    possible_agents = ["a", "b"]

    def __init__(self, order="ababa", truncates=False):
        self.order, self.truncates = order, truncates

    def reset(self, seed=None, options=None):
        self.moves, self.agents, self.agent_selection = 0, ["a", "b"], self.order[0]
        for name in ("rewards", "_cumulative_rewards", "terminations", "truncations"):
            setattr(self, name, dict.fromkeys(self.agents, 0))
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return number(self.moves)

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self.moves += 1
        self._cumulative_rewards[mover] = 0
        self.rewards = {agent: self.moves * (1 if agent == mover else 10) for agent in self.agents}
        self._accumulate_rewards()
        if self.moves == len(self.order):
            (self.truncations if self.truncates else self.terminations).update(a=True, b=True)
        self.agent_selection = self.order[self.moves % len(self.order)]
        return None


def test_agents_that_leave_and_join_have_rows_only_while_they_play():
    rollout, found = play(Relay, agents=3, horizon=6)
    assert rollout.valid.tolist() == [[1] * 6, [1, 1, 0, 0, 0, 1], [0, 0, 0, 1, 1, 0]]
    assert rollout.rewards.tolist() == rollout.valid.tolist()
    assert rollout.next_values.tolist() == [
        [101, 202, 303, 404, 505, 101],
        [101, 0, 0, 0, 0, 101],
        [0, 0, 0, 104, 205, 0],
    ]
    assert (found["episodes"], found["episode_length"], found["time"]) == (3, 3, 4)


def test_our_time_limit_ends_the_whole_world():
    rollout, found = play(Relay, agents=3, horizon=5, max_episode_steps=4)
    assert rollout.next_values[:, 3].tolist() == [404, 0, 104]
    assert rollout.valid[:, 4].tolist() == [1, 1, 0]
    assert found["unfinished"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("truncates", [False, True])
def test_a_turn_based_row_spans_a_move_to_the_next_and_sums_the_rewards_between(truncates):
    rollout, found = play(Turns, agents=2, horizon=3, parameters={"truncates": truncates})
    assert rollout.valid.tolist() == [[1, 1, 1], [1, 1, 0]]
    assert rollout.rewards.tolist() == [[1 + 20, 3 + 40, 5], [2 + 30, 4 + 50, 0]]
    assert rollout.values.tolist() == [[0, 102, 204], [1, 103, 0]]
    assert rollout.next_values.tolist() == [[102, 204, 305 * truncates], [103, 205 * truncates, 0]]
    assert rollout.ended[0].tolist() == [0, 0, 1]
    # b's return has the 10 that it was paid before its first move.
    assert (found["episode_return"], found["episode_length"]) == ((69 + 96) / 2, 2.5)


def test_the_last_turn_based_row_waits_for_the_reply_to_its_move():
    with playing(Turns, 2, horizon=1, parameters={"order": "ab" * 9}) as (_, collector):
        rollout = collector.collect()
        assert rollout.rewards.tolist() == [[1 + 20], [2 + 30]]
        assert rollout.next_values.tolist() == [[102], [103]]
        # The third move was off the record, and a remembers having made it.
        rollout = collector.collect()
        assert rollout.initial_state.tolist() == [[2], [1]]
        assert rollout.values.tolist() == [[204], [103]]
        assert rollout.rewards.tolist() == [[5 + 60], [4 + 50]]


def test_an_agent_may_move_twice_running_and_another_hardly_ever():
    rollout, _ = play(Turns, agents=2, horizon=2, parameters={"order": "b" + "a" * 99})
    assert rollout.rewards.tolist() == [[2, 3], [0, 0]]
    assert rollout.valid.tolist() == [[1, 1], [0, 0]]


def test_our_time_limit_gives_each_player_its_moves_and_its_rewards():
    rollout, _ = play(Turns, 2, horizon=2, parameters={"order": "ab" * 9}, max_episode_steps=2)
    assert rollout.rewards.tolist() == [[1 + 20, 3 + 40], [2 + 30, 4]]
    assert rollout.next_values.tolist() == [[102, 204], [103, 204]]


def test_tictactoe_is_won_by_the_first_player_when_both_take_the_first_free_square():
    rollout, found = play("pettingzoo.classic.tictactoe_v3:env", agents=4, horizon=4)
    assert rollout.actions[2:, :3, 0].tolist() == [[0, 2, 4], [1, 3, 5]]
    assert rollout.rewards[2:].tolist() == [[0, 0, 0, 1], [0, 0, -1, 0]]
    assert (found["episode_return"], found["episode_length"]) == (0, 3.5)


def test_a_world_pays_the_same_played_in_parallel_or_in_turns():
    pytest.importorskip("mpe2")
    options = {
        "agents": 3,
        "horizon": 4,
        "parameters": {"max_cycles": 4, "continuous_actions": True},
    }
    together, _ = play("mpe2.simple_spread_v4:parallel_env", **options)
    in_turns, _ = play("mpe2.simple_spread_v4:env", **options)
    for name in ("rewards", "values", "next_values", "ended"):
        np.testing.assert_allclose(getattr(in_turns, name), getattr(together, name), rtol=1e-6)


def test_agents_with_different_spaces_are_refused_with_the_fix():
    class Uneven(Relay):
        def action_space(self, agent):
            return spaces.Discrete(2 + (agent == "late"))

    with pytest.raises(UsageError, match="share one policy.*late.*Pad"):
        play(Uneven)


def test_an_info_that_is_no_one_agents_is_the_whole_teams():
    class Team(Relay):
        def step(self, actions):
            *others, infos = super().step(actions)
            return *others, infos | {"won": 1, "__common__": {"score": 3}}

    found = play(Team, 3, horizon=5)[1]
    assert (found["won"], found["__common__/score"], found["time"]) == (1, 3, 4)
