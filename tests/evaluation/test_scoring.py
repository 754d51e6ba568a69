import itertools
import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import scipy.stats
import torch
from PIL import Image
from python_envs import TwoOfEight
from small_runs import Counter, small, train

import puffer_train as pt
from puffer_train.cli.main import main
from puffer_train.core.device import Device
from puffer_train.environments import open_environment
from puffer_train.evaluation import player
from puffer_train.evaluation.intervals import mean_interval
from puffer_train.evaluation.scoring import scoring_options


@pytest.fixture(scope="module")
def breakout(tmp_path_factory):
    return train(tmp_path_factory.mktemp("breakout"), 2, vec__max_episode_steps=None)


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    config = small(tmp_path_factory.mktemp("counter"), 2, env=None, vec__max_episode_steps=None)
    with pt.Trainer(config, Counter) as trainer:
        return pt.load_agent(trainer.run().checkpoint)


def test_short_episodes_are_not_favoured(counter):
    lengths = itertools.cycle([1, 99])
    result = pt.evaluate(counter, lambda: Counter(next(lengths), pay=2.0), episodes=64)
    assert (result.episodes, result.unfinished) == (64, 0)
    assert (result.episode_return, result.episode_return_std) == (100, 98)
    assert (result.episode_length, result.age) == (50, 50)


@pytest.mark.parametrize("episodes", [1, 7, 37, 100])
def test_exactly_as_many_episodes_are_played_as_asked_for(counter, episodes):
    assert pt.evaluate(counter, Counter, episodes=episodes).episodes == episodes
    assert pt.evaluate(counter, Counter(), episodes=episodes).episodes == episodes


def test_an_endless_episode_counts_with_what_it_has(counter):
    result = pt.evaluate(counter, lambda: Counter(10**9), episodes=3, max_steps=40)
    assert (result.episodes, result.unfinished, result.episode_return) == (3, 3, 40)


@pytest.mark.parametrize("count", [2, 3, 5, 6, 30, 4096])
def test_the_confidence_interval_is_students(count):
    values = np.random.default_rng(count).normal(size=count)
    low, high = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    ours = mean_interval(values.mean(), values.std(), count)
    assert ours == pytest.approx([low, high], abs=2e-4 * (high - low))


def test_a_seed_decides_an_evaluation(breakout, device):
    def score(seed):
        return pt.evaluate(breakout.run_dir, episodes=40, seed=seed, device=torch.device(device))

    first = score(0)
    assert first == score(0) != score(1)
    assert (first.episodes, first.unfinished) == (40, 0)
    assert first.score == first.episode_return > 0


def test_dropping_finished_games_changes_no_result(monkeypatch):
    config = small(env="cartpole", vec__max_episode_steps=None)
    agent = pt.Trainer(config, run_folder=False).agent()

    def score():
        return pt.evaluate(agent, episodes=100, greedy=True, device="cpu").to_dict()

    opened = []
    monkeypatch.setattr(player, "_HORIZON", 1)
    monkeypatch.setattr(
        player, "open_environment", lambda *a: opened.append(a) or open_environment(*a)
    )
    shrinking = score()
    assert len(opened) > 1
    monkeypatch.setattr(player, "_SHRINK_BELOW", 0)
    assert shrinking.pop("episode_return_ci95") == pytest.approx(
        (whole := score()).pop("episode_return_ci95")
    )
    assert shrinking == pytest.approx(whole)


def test_eval_takes_a_lone_file_and_parameters(breakout, tmp_path, capfd):
    def length(*flags):
        assert main(["eval", lone, "--episodes", "32", "--json", *flags]) == 0
        return json.loads(capfd.readouterr().out)["episode_length"]

    lone = shutil.copy(breakout.checkpoint, tmp_path)
    assert length("--env.frameskip", "2") > 1.5 * length()


def test_a_video_shows_the_first_episode_and_leaves_the_result_as_it_was(breakout, tmp_path):
    options = {"episodes": 2, "max_steps": 12}
    result = pt.evaluate(breakout.run_dir, video=tmp_path / "play.gif", **options)
    assert result == pt.evaluate(breakout.run_dir, **options)
    with Image.open(tmp_path / "play.gif") as video:
        assert video.n_frames == 12


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--episodes", "0"], "episodes must be"),
        (["--video", "play.avi"], ".mp4 or .gif"),
        (["--env", "gym:CartPole-v1", "--episodes", "1"], "other spaces"),
        (["--env.framskip", "2"], "frameskip"),
        (["--policy.hidden_size", "2"], "only encoder and factory"),
    ],
)
def test_a_wrong_eval_exits_2_with_its_cause(breakout, capfd, flags, words):
    assert main(["eval", breakout.run_dir, *flags]) == 2
    assert words in capfd.readouterr().err


def test_an_agent_acts_in_the_environments_own_space_and_honours_a_mask(counter):
    observation = np.zeros(2, np.float32)
    assert {counter.act(observation)[0] for _ in range(60)} == {-1, 0, 1}
    assert {counter.act(observation, mask=[1, 0, 1])[0] for _ in range(40)} == {-1, 1}
    assert counter.act(observation, greedy=True, mask=[0, 1, 0])[0] == 0


def test_acting_leaves_the_given_state_as_it_was(counter):
    _, state = counter.act([1.0, 0.5])
    before = state.clone()
    _, after = counter.act([2.0, 0.5], state)
    assert torch.equal(state, before)
    assert not torch.equal(after, counter.act([2.0, 0.5])[1])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"observation": [1.0]}, "observation"),
        ({"observation": [1.0, np.nan]}, "not finite"),
        ({"observation": [1.0, 1.0], "mask": [0, 0, 0]}, "no legal action"),
        ({"observation": [1.0, 1.0], "state": np.zeros(3)}, "state has 3 numbers"),
    ],
)
def test_an_agent_names_what_is_wrong_with_its_input(counter, arguments, words):
    with pytest.raises(pt.UsageError, match=words):
        counter.act(**arguments)


def test_greedy_evaluation_plays_as_the_agent_does_by_hand():
    class Steered(Counter):
        action_space = gym.spaces.Box(2, 5, (1,), np.float32)

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(action[0]), *rest

        def _observe(self):
            return np.array([self.age, 1], np.float32)

    with pt.Trainer(small(env=None), Steered, run_folder=False) as trainer:
        trainer.run()
        agent = trainer.agent()
    env, state, total = Steered(), None, 0
    observation, _ = env.reset()
    for _ in range(3):
        action, state = agent.act(observation, state, greedy=True)
        observation, reward, *_ = env.step(action)
        total += reward
    result = pt.evaluate(agent, Steered, episodes=2, greedy=True, device="cpu")
    assert result.episode_return == pytest.approx(total, rel=1e-5)


def test_the_example_on_the_python_page_runs(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    example = page.split("```python\n")[1].split("```")[0]
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(example.replace("100_000}", '4096, "vec.num_workers": 0}').replace("50_000", "0"), names)
    assert names["action"] in (0, 1)
    assert names["trainer"].config.train.ent_coef == 0.001
    assert float(capsys.readouterr().out.splitlines()[-1]) >= 8


@pytest.mark.parametrize("engine", ["fused", "ops", "reference"])
def test_a_mask_is_obeyed_by_an_agent_that_trained_without_one(device, engine):
    class Lenient(TwoOfEight):
        def step(self, action):
            return super().step(self.legal.argmax())

    config = small(None, 1, env=None)
    with pt.Trainer(config, lambda: Lenient("nowhere"), run_folder=False) as trainer:
        agent = trainer.agent()
    # TwoOfEight raises at an illegal action.
    assert pt.evaluate(agent, TwoOfEight, episodes=3, device=device, engine=engine).episodes == 3


def test_an_agent_that_trained_with_masks_says_once_that_it_has_none(caplog):
    with pt.Trainer(small(None, 1, env=None), TwoOfEight, run_folder=False) as trainer:
        agent = trainer.agent()
    observation = TwoOfEight().reset(seed=0)[0]
    agent.act(observation, mask=[1] * 8)
    assert not caplog.text
    result = agent.act(observation)
    with pytest.raises(pt.UsageError, match="second value that `act` returned"):
        agent.act(observation, result)
    assert caplog.text.count("no mask is given") == 1


@pytest.mark.parametrize(("start", "told"), [(-1, False), (5, True)])
def test_other_action_bounds_than_in_training_are_told_of(counter, caplog, start, told):
    other = type("Other", (Counter,), {"action_space": gym.spaces.Discrete(3, start=start)})
    pt.evaluate(counter, other, episodes=1)
    assert ("other action bounds" in caplog.text) == told


@pytest.mark.parametrize(
    ("device", "episodes", "worlds"),
    [("cuda:0", 100, 100), ("cuda:0", 4096, 1024), ("cpu", 100, None)],
)
def test_a_gpus_simulator_plays_its_episodes_side_by_side(device, episodes, worlds):
    options = scoring_options(pt.Config(), "brax:ant", {}, episodes, 1000, 0, Device(device), False)
    assert options.simulator_agents == worlds and options.agents <= 32
