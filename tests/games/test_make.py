import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from native_games import header, open_game

import puffer_train as pt
from puffer_train.core.errors import RunError, UsageError

PROBE = header("probe")
needs_make_vec = pytest.mark.skipif(
    not hasattr(gym.vector, "AutoresetMode"), reason="make_vec needs gymnasium 1.1"
)
ACTION = ([1, 2], [4.0])


def test_an_episode_ends_on_its_last_observation_with_its_metrics():
    game = pt.make(PROBE)
    first, info = game.reset(seed=0)
    assert [mask.tolist() for mask in info["action_mask"]] == [[1, 1], [0, 1, 1]]
    assert game.action_space.contains((np.array([1, 2]), np.array([4], np.float32)))
    for _ in range(3):
        seen, reward, terminated, truncated, info = game.step(ACTION)
    assert seen[[0, 2, 3, 4]].tolist() == pytest.approx([13, 1, 2, 4])
    assert (reward, terminated, truncated, info["luck"]) == (13, True, False, first[1])
    with pytest.raises(UsageError, match="reset"):
        game.step(ACTION)
    assert game.reset()[0][1] != first[1] == game.reset(seed=0)[0][1]


@needs_make_vec
def test_a_vector_environment_spends_the_step_after_an_end_on_the_reset():
    games = gym.wrappers.vector.RecordEpisodeStatistics(pt.make_vec(PROBE, 2, max_episode_steps=2))
    first, _ = games.reset(seed=5)
    assert np.array_equal(first, open_game(PROBE, 2, seed=5).observed.features)
    history = []
    for _ in range(5):
        seen, rewards, _, truncated, info = games.step(games.action_space.sample())
        assert games.observation_space.contains(seen)
        history.append((seen[1, 0], rewards[1], truncated[1], "luck" in info))
    assert history == [
        (11, 11, 0, 0),
        (12, 12, 1, 1),
        (10, 0, 0, 0),
        (11, 11, 0, 0),
        (12, 12, 1, 1),
    ]
    assert info["episode"]["r"].tolist() == [23, 23]
    assert np.array_equal(info["luck"], seen[:, 1]) and info["_luck"].all()


def test_an_agent_that_leaves_is_in_that_steps_results_and_gone_from_agents():
    game = pt.make(PROBE, agents=2, lifetime=1)
    game.reset(seed=0)
    seen, _, terminated, _, infos = game.step(dict.fromkeys(game.agents, ACTION))
    assert terminated == {"agent_0": True, "agent_1": False} and game.agents == ["agent_1"]
    assert (
        seen["agent_0"][0] == 11 and "luck" in infos["agent_0"] and "luck" not in infos["agent_1"]
    )
    with pytest.raises(UsageError, match="agent_1"):
        game.step({})
    assert game.step({"agent_1": ACTION})[1] == {"agent_1": 22} and not game.agents


@pytest.mark.parametrize("action", [2, -1, 0.5, [0, 1], "left", None, np.nan])
def test_an_action_outside_the_space_is_refused(action):
    game = pt.make("cartpole")
    game.reset()
    with pytest.raises(UsageError, match=r"takes an action of Discrete\(2\)"):
        game.step(action)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pt.make("brekout"), "Did you mean 'breakout'"),
        (lambda: pt.make("pong", render_mode="ansi"), "'rgb_array' or 'human'"),
        (lambda: pt.make("pong", max_episode_steps=0), "max_episode_steps"),
        pytest.param(lambda: pt.make_vec("pong", 0), "num_envs", marks=needs_make_vec),
        pytest.param(lambda: pt.make_vec("forage", 2), "PettingZoo", marks=needs_make_vec),
        pytest.param(lambda: pt.make_vec("pong", 2).step([0, 0]), "reset", marks=needs_make_vec),
        (lambda: pt.make(PROBE, agents=5), "Game::max_agents"),
    ],
)
def test_a_wrong_call_says_what_is_allowed(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_a_fault_in_the_game_is_raised_at_once():
    with pytest.raises(RunError, match="not finite"):
        pt.make(PROBE, fault=1, fault_step=0).reset()


def test_gymnasium_can_make_another_from_the_spec():
    again = gym.make(pt.make("maze", window=3).spec)
    assert again.reset(seed=0)[0].shape == (22,)


def test_a_bundled_game_needs_neither_torch_nor_a_compiler():
    program = (
        "import sys, puffer_train as pt; pt.make('pong').reset(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], env={"PATH": ""}).returncode == 0


@needs_make_vec
def test_the_example_in_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs" / "games.md").read_text()
    names = {}
    exec(page.split("```python")[1].split("```")[0], names)
    assert names["observations"].shape == (4096, 240) and len(names["team"].possible_agents) == 8
