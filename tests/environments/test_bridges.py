"""Other libraries' batches, against the libraries themselves: scripts/test-simulators has them."""

import subprocess
import sys
import threading

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from python_envs import Counter
from scripted import means, play, playing

import puffer_train as pt
from puffer_train.check.python import check_python
from puffer_train.core.errors import RunError, UsageError
from puffer_train.environments import names_user_code

NAMES = {
    "brax": "brax:inverted_pendulum",
    "gymnax": "gymnax:CartPole-v1",
    "envpool": "envpool:CartPole-v1",
    "ale_py": "atari:Pong",
}


@pytest.fixture(params=NAMES)
def name(request):
    pytest.importorskip(request.param)
    return NAMES[request.param]


def trained(source, **keys):
    keys = {"base.device": "cpu", "vec.total_agents": 4, "train.total_timesteps": 256} | keys
    named = isinstance(source, str)
    config = pt.load_config(source if named else None, keys)
    with pt.Trainer(config, None if named else source, reporters=[], run_folder=False) as trainer:
        trainer.run()
        return trainer.agent()


@pytest.mark.parametrize("library", NAMES)
def test_a_missing_library_is_answered_with_its_install_command(library, monkeypatch):
    for module in (library, f"{library}.envs"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match="pip install"):
        play(NAMES[library])


def test_a_modules_callable_keeps_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert not names_user_code("atari:Pong") and names_user_code("envpool:make_gymnasium")
    (tmp_path / "atari.py").write_text("from python_envs import Counter as Pong\n")
    assert names_user_code("atari:Pong")
    assert play("atari:Pong")[0].agents == 1
    del sys.modules["atari"]


def test_a_misspelt_name_or_parameter_is_refused(name):
    with pytest.raises(UsageError, match="Did you mean"):
        play(name + "g")
    with pytest.raises(UsageError, match="has no parameter 'gravitas'"):
        play(name, parameters={"gravitas": 1})


def test_it_passes_the_check_which_tries_its_seeds(name):
    report = check_python(name, {}, 100, 0)
    assert not [x for x in report.findings if x.level == "error" or x.topic == "seeding"]


def test_it_trains_and_is_evaluated(name):
    assert pt.evaluate(trained(name), episodes=2, max_steps=30).episodes == 2


def test_it_is_filmed(name, tmp_path):
    name = "gymnax:FourRooms-misc" if name.startswith("gymnax") else name
    pt.evaluate(trained(name), episodes=1, max_steps=6, video=tmp_path / "play.gif")
    assert imageio.imread(tmp_path / "play.gif", index=None).std() > 0


def test_the_command_ends_without_ales_list_of_leaks(tmp_path):
    pytest.importorskip("ale_py")
    command = [sys.executable, "-m", "puffer_train", "train", "atari:Pong", "--run-dir", tmp_path]
    command += ["--vec.total_agents", "2", "--train.total_timesteps", "64"]
    assert (
        "nanobind" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr
    )


def test_braxs_time_limit_bootstraps_and_its_episodes_begin_apart():
    envs = pytest.importorskip("brax.envs")
    parameters = {"episode_length": 3, "backend": "positional"}
    with playing("brax:ant", 2, horizon=7, parameters=parameters) as (environment, collector):
        rollout, found = collector.collect().tensors(), means(environment)
    assert rollout.ended[0].tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert found["episode_length"] == 3 and found["reward_survive"] == pytest.approx(3)
    heights = rollout.observed.features[0, :, 0]
    assert heights[0] != heights[3] != heights[6]
    final_height = rollout.next_values[0, 2] - 300  # the scripted value
    assert abs(final_height - heights[2]) < 0.1 and abs(final_height - heights[3]) > 1e-3
    made = play(lambda: envs.create("ant", **parameters), 2, horizon=7)[0]
    assert torch.equal(made.rewards, rollout.rewards)


def test_a_world_of_braxs_that_blows_up_is_named_or_begins_again():
    envs = pytest.importorskip("brax.envs")
    import jax.numpy as jnp

    class Fragile(envs.Wrapper):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(obs=jnp.where(state.obs[0] > 0, jnp.nan, state.obs))

    def make():
        return Fragile(envs.get_environment("inverted_pendulum", backend="spring"))

    with pytest.raises(RunError, match=r"agent \d.* is nan"):
        play(make, 8)
    rollout, found = play(make, 8, on_fault="reset")
    assert found["env_faults"] > 0 and rollout.observed.features.isfinite().all()


def test_playgrounds_environment_has_its_own_time_limit_and_is_filmed(tmp_path, capsys):
    playground = pytest.importorskip("mujoco_playground")

    def make():
        own = {"episode_length": 4, "impl": "jax"}
        env = playground.registry.load("CartpoleBalance", config_overrides=own)
        render = env.render
        env.render = lambda states: print("Its own warning", file=sys.stderr) or render(states)
        return env

    rollout, found = play(make, 2)
    assert found["episode_length"] == 4 and (rollout.next_values[:, 3] > 390).all()
    pt.evaluate(trained(make), make, episodes=1, video=tmp_path / "play.gif")
    assert imageio.imread(tmp_path / "play.gif", index=None).std() > 0
    said = capsys.readouterr().err
    assert "it/s" not in said and "%|" not in said and "Its own warning" in said


def test_a_long_wait_for_jaxs_compiler_is_called_that():
    pytest.importorskip("brax")
    with playing(NAMES["brax"], 2) as (environment, collector):
        answers, link = set(), environment.pool.links[0]
        stepped = threading.Event()

        def ask():
            while not stepped.wait(0.02):
                answers.add(link.whereabouts().partition(".")[0])

        threading.Thread(target=ask).start()
        try:
            collector.collect()
        finally:
            stepped.set()
    assert "JAX is compiling it" in answers


def test_gymnaxs_time_limit_bootstraps_and_its_fall_does_not():
    pytest.importorskip("gymnax")
    rollout, _ = play(NAMES["gymnax"], 2, parameters={"max_steps_in_episode": 3})
    assert rollout.next_values[:, 2].tolist() == pytest.approx([300, 300], abs=1)
    rollout, _ = play(NAMES["gymnax"], 2, parameters={"theta_threshold_radians": 0.0})
    assert rollout.ended.all() and not rollout.next_values.any()


def test_envpools_time_limit_bootstraps():
    pytest.importorskip("envpool")
    rollout, found = play(NAMES["envpool"], 2, parameters={"max_episode_steps": 3})
    assert rollout.next_values[:, 2].tolist() == pytest.approx([300, 300], abs=1)
    assert found["episode_length"] == 3 and not rollout.valid[:, 3].any()


@pytest.mark.parametrize("name", ["atari:Pong", "envpool:Pong-v5"])
def test_atari_keeps_its_bytes_and_gets_its_recipe(name):
    pytest.importorskip("ale_py" if name.startswith("atari") else "envpool")
    agent = trained(name)
    assert (agent.spaces.layout.pixels, agent.spaces.layout.features) == (4 * 84 * 84, 0)
    assert agent.config.train.reward_clip == 1 and agent.config.train.terminal_on_life_loss


@pytest.mark.parametrize(
    "name, parameters",
    [
        ("atari:Breakout", {}),
        ("atari:Breakout", {"autoreset_mode": "SameStep"}),
        ("envpool:Breakout-v5", {}),
        ("gym:ale_py:ALE/Breakout-v5", {"obs_type": "ram"}),
    ],
)
def test_a_lost_life_ends_what_is_learned_from_but_not_the_game(name, parameters):
    pytest.importorskip("envpool" if name.startswith("envpool") else "ale_py")
    keys = {"base.device": "cpu", "vec.total_agents": 1, "policy.hidden_size": 8}
    keys |= {"train.horizon": 600, "train.minibatch_size": 600}
    keys |= {f"env.{key}": value for key, value in parameters.items()}

    def first_game(terminal):
        config = pt.load_config(name, keys | {"train.terminal_on_life_loss": terminal})
        with pt.Trainer(config, reporters=[], run_folder=False) as trainer:
            rollout = trainer._parts.collector.collect()
            length = 1 + rollout.resets[0, 1:].argmax()
            return (
                rollout.terminated[0, :length],
                rollout.rewards,
                means(trainer._parts.environment),
            )

    (lives, rewards, scores), (whole, *same) = first_game(True), first_game(False)
    assert (lives.sum(), whole.sum()) == (5, 1) and lives[-1] and whole[-1]
    np.testing.assert_equal([rewards, scores], same)


def test_only_an_atari_game_has_lives_to_lose():
    with pytest.raises(UsageError, match="terminal_on_life_loss is for ALE's and EnvPool's"):
        trained(Counter, **{"train.terminal_on_life_loss": True})


@pytest.mark.parametrize("kind", ["DummyVecEnv", "SubprocVecEnv"])
def test_stable_baselines_vectors_give_what_gymnasiums_do(kind):
    vectors = pytest.importorskip("stable_baselines3.common.vec_env")

    def limited():
        copied = gym.wrappers.TransformObservation(Counter(), np.copy, None)  # as theirs need
        return gym.wrappers.TimeLimit(copied, 2)

    def theirs(num_envs):
        return vectors.VecMonitor(getattr(vectors, kind)([limited] * num_envs))

    (found, found_means), (expected, expected_means) = play(theirs, 2), play(limited, 2)
    torch.testing.assert_close(found.arrays(), expected.arrays())
    assert expected_means.items() <= found_means.items() and expected.ended.any()


def test_rsl_rls_vector_has_a_critic_time_outs_and_logs():
    base = pytest.importorskip("rsl_rl.env").VecEnv
    from tensordict import TensorDict

    class Ages(base):
        num_actions = 1

        def __init__(self, num_envs):
            self.num_envs, self.ages = num_envs, torch.zeros(num_envs, 1)

        def get_observations(self):
            return TensorDict({"policy": self.ages + 0, "critic": -self.ages}, [self.num_envs])

        def step(self, actions):
            self.ages += 1
            dones = self.ages[:, 0] == 3
            self.ages[dones] = 0
            extras = {"time_outs": dones & (torch.arange(self.num_envs) == 1)}
            extras["log"] = {"/speed": torch.tensor([1.0, 2.0, 6.0])}
            return self.get_observations(), actions[:, 0], dones.long(), extras

    rollout, found = play(Ages, 2, horizon=4)
    assert rollout.next_values[:, 2].tolist() == [0, 202] and found["speed"] == 3
    agent = trained(Ages)
    assert agent.config.policy.critic == "separate" and agent.spaces.layout.features == 1
    assert np.isfinite(pt.evaluate(agent, Ages, episodes=2).episode_return)
