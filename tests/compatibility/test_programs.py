"""A program written against a release keeps working in every later one."""

import functools
import json
import re
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from compatibility import program
from compatibility.program import RELEASE, SMALL, printed, puffer
from torch import nn

import puffer_train as pt
from puffer_train.cli.main import main

RECORDED = json.loads((RELEASE / "recorded.json").read_text())
TOUR = str(RELEASE / "tour/tour.h")
EVERY_KEY = {
    "base": "env_name=cartpole seed=3 device=cpu engine=reference run_dir=all "
    "checkpoint_seconds=30 keep_checkpoints=2",
    "vec": "total_agents=4 num_threads=1 num_workers=0 max_episode_steps=5 on_fault=reset",
    "policy": "hidden_size=8 num_layers=1 cell=gated_delta normalize_observations=range "
    "encoder=none factory=none",
    "train": "total_timesteps=32 horizon=4 minibatch_size=8 replay_ratio=1.5 optimizer=adam "
    "learning_rate=0.01 vector_learning_rate=0.02 anneal_lr=false min_lr_ratio=0.1 momentum=0.8 "
    "max_grad_norm=2 gamma=0.7 gae_lambda=0.6 clip_coef=0.3 vf_coef=0.4 vf_clip_coef=5 "
    "ent_coef=0.03 normalize_advantages=false normalize_rewards=false reward_clip=3 "
    "prio_alpha=0.5 prio_beta0=0.25 vtrace=true vtrace_rho_clip=1.25 vtrace_c_clip=1.75 "
    "precision=float32",
    "sweep": "metric=episode_length goal=minimize target=7",
}
OTHER_VALUES = {
    "base": "env_name=none device=auto device=cuda device=cuda:1 engine=auto engine=fused "
    "engine=ops run_dir=none checkpoint_seconds=none keep_checkpoints=none",
    "vec": "num_threads=auto num_workers=auto max_episode_steps=none on_fault=stop",
    "policy": "cell=mingru cell=mlp normalize_observations=standard normalize_observations=none "
    "encoder=a.b:c factory=a.b:c",
    "train": "optimizer=muon max_grad_norm=none gamma=auto clip_coef=none vf_clip_coef=none "
    "ent_coef=auto reward_clip=none vtrace_rho_clip=none vtrace_c_clip=none precision=bfloat16",
    "sweep": "goal=maximize target=none",
}


def settings(table):
    """("SECTION.KEY", as written, as a Config holds it)."""
    for section, words in table.items():
        for key, _, text in (word.partition("=") for word in words.split()):
            if text == "none" or (text == "auto" and key not in ("device", "engine")):
                yield f"{section}.{key}", text, None
            else:
                is_json = text[0].isdigit() or text in ("true", "false")
                yield f"{section}.{key}", text, json.loads(text) if is_json else text


class Corridor(gym.Env):
    observation_space = gym.spaces.Discrete(4)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.place, {}

    def step(self, action):
        self.place += 1
        return self.place, self.pay, self.place == 3, False, {"place": self.place}

    def action_masks(self):
        return [self.place > 0, True]

    def paid(self, steps, *, bonus):
        return steps * self.pay + bonus


def encoder(observation_space, hidden_size):
    return nn.Embedding(int(observation_space.n), hidden_size)


class Table(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.rows = nn.Embedding(int(observation_space.n), int(action_space.n) + 1)

    def initial_state(self, n):
        return torch.zeros(n, 1)

    def forward(self, observations, state, reset):
        rows = self.rows(observations)
        return rows[..., :-1], rows[..., -1], state


class Listener:
    def __init__(self):
        self.steps, self.closed = [], False

    def start(self, info):
        self.info = info

    def report(self, metrics):
        self.steps.append(metrics["step"])

    def finish(self, summary):
        self.summary = summary

    def close(self):
        self.closed = True


def test_every_name_takes_the_arguments_that_it_took():
    for name, recorded in RECORDED["signatures"].items():
        value = functools.reduce(getattr, name.split("."), pt)
        if "." not in name:
            assert name in pt.__all__
        if recorded is None:
            continue
        today = {p[0]: (place, *p[1:]) for place, p in enumerate(program.parameters(value))}
        for place, (parameter, kind, default) in enumerate(recorded):
            assert parameter in today, f"{name} has lost {parameter}"
            new_place, new_kind, new_default = today.pop(parameter)
            if kind != "KEYWORD_ONLY":
                assert new_kind == kind, f"{name}: {parameter}"
            if kind == "POSITIONAL_OR_KEYWORD":
                assert new_place == place, f"{name}: {parameter}"
            assert default in (None, new_default), f"{name}: {parameter}"
        for parameter, (_, kind, default) in today.items():
            assert default or kind.startswith("VAR_"), f"{name} now needs {parameter}"


@pytest.mark.parametrize("command", RECORDED["usage"])
def test_a_command_takes_the_flags_that_it_took(command):
    """Words are checked in order, so a value that is refused fails before --help is reached."""
    usage = RECORDED["usage"][command]
    uses = [word for use in usage["flags"] for word in use.split()]
    listed = set(re.findall(r"[\w-]+", printed(*command.split(), *uses, "--help")))
    assert {use.split()[0] for use in usage["flags"]} | set(usage["names"]) <= listed


def test_the_commands_print_the_fields_that_they_printed():
    today = program.command_fields()
    lost = {name: set(fields) - set(today[name]) for name, fields in RECORDED["fields"].items()}
    assert not {name: fields for name, fields in lost.items() if fields}
    assert Path("a.gif").read_bytes().startswith(b"GIF")


def test_a_mistake_has_its_exception_and_its_exit_status():
    assert issubclass(pt.UsageError, ValueError) and issubclass(pt.UsageError, pt.PufferError)
    assert issubclass(pt.RunError, RuntimeError) and issubclass(pt.RunError, pt.PufferError)
    with pytest.raises(pt.UsageError):
        pt.load_config(None, {"train.gama": 0.9})
    assert main(["train", "breakout", "--train.gama=0.9"]) == 2


def test_every_key_trains_as_a_flag_and_comes_back_from_the_run_folder():
    given = list(settings(EVERY_KEY))
    assert [key for key, _, _ in given] == RECORDED["keys"]
    assert puffer("train", *(f"--{key}={text}" for key, text, _ in given))["steps"] == 32
    config = pt.load_config("all/config.ini")
    for key, _, value in given:
        section, name = key.split(".")
        expected = None if key == "base.run_dir" else value
        assert config[key] == getattr(getattr(config, section), name) == expected, key


def test_every_choice_of_a_key_is_still_taken():
    for key, text, value in settings(OTHER_VALUES):
        assert pt.load_config(None, {key: text})[key] == value, key


def test_a_config_is_read_changed_and_written():
    kinds = ("uniform", "int_uniform", "uniform_pow2", "log_normal", "logit_normal")
    Path("mine.ini").write_text(
        "[base]\nenv_name = breakout\n[env]\nframeskip = 3\n[train]\ntotal_timesteps = 2e7 # long\n"
        "[vec.cpu]\ntotal_agents = 8\n[vec.cuda]\ntotal_agents = 4_096\n"
        + "".join(f"[sweep.env.{k}]\ndistribution = {k}\nmin = 0.25\nmax = 0.5\n" for k in kinds)
    )
    config = pt.load_config(path_or_name="mine.ini", overrides={"train.gamma": 0.5})
    assert isinstance(config, pt.Config)
    assert (config.env, config.train.total_timesteps) == ({"frameskip": 3}, 20_000_000)
    assert [config.for_device(on).vec.total_agents for on in ("cpu", "cuda")] == [8, 4096]
    assert [bounds.distribution for bounds in config.sweep.ranges.values()] == list(kinds)
    changed = config.replace({"env.frameskip": 2})
    assert (changed["env.frameskip"], config["env.frameskip"]) == (2, 3)
    assert pt.Config.from_flat(changed.to_flat()).train.gamma == 0.5
    Path("again.ini").write_text(changed.to_ini(without=["base.run_dir"]))
    assert pt.load_config("again.ini").for_device("cpu") == changed.for_device("cpu")


def test_every_bundled_config_and_preset_loads():
    for name in RECORDED["configs"]:
        folder, _, file = name.rpartition("/")
        env_name = pt.load_config(name).base.env_name
        assert pt.load_config(env_name) == pt.load_config(name), name
        if folder == "ocean":
            assert env_name == file.removesuffix(".ini")
    Path("theirs.ini").write_text("[base]\nenv_name = breakout\n")
    for version in ("3.0", "4.0", "5.0"):
        config = pt.load_config("theirs.ini", preset=f"pufferlib-{version}")
        assert config.train.vtrace == (version != "5.0")


def test_every_bundled_game_keeps_its_spaces_metrics_and_parameters():
    today = {game["name"]: game for game in puffer("envs")}
    for name, recorded in RECORDED["games"].items():
        game = today[name]
        for key in ("features", "heads", "continuous"):
            assert game[key] == recorded[key], name
        assert set(recorded["figures"]) <= set(game["figures"]), name
        defaults = {key: game["parameters"][key]["default"] for key in recorded["parameters"]}
        assert defaults == recorded["parameters"], name


def test_a_trainer_is_stepped_changed_saved_and_resumed():
    config, listener = pt.load_config(None, SMALL | {"base.run_dir": "run"}), Listener()
    with pt.Trainer(config=config, env=lambda: Corridor(2.0), reporters=[listener]) as trainer:
        for metrics in trainer:
            if metrics["step"] == 32:
                break
        assert (metrics["episode_return"], metrics["episode_length"], metrics["place"]) == (6, 3, 3)
        trainer.set(key="env.pay", value=3.0)
        trainer.set("train.ent_coef", 0.5)
        assert trainer.call_env("paid", 2, bonus=1) == [7] * 4
        assert (trainer.step, trainer.rank, trainer.device) == (32, 0, torch.device("cpu"))
        assert (trainer.run_dir.name, trainer.config.train.ent_coef) == ("run", 0.5)
        assert isinstance(trainer.policy, nn.Module) and isinstance(trainer.agent(), pt.Agent)
        assert trainer.save().samefile("run/checkpoints/step-32.safetensors")
        assert trainer.summary().steps == 32
    assert (listener.steps, listener.summary["steps"], listener.closed) == ([16, 32], 32, True)

    longer = {"train.total_timesteps": 128}
    trainer = pt.Trainer.resume(run="run", env=Corridor, overrides=longer, reporters=[listener])
    summary = trainer.run(reraise=False)
    trainer.close()
    assert isinstance(summary, pt.Summary) and listener.info.first_step == 32
    assert (summary.steps, summary.episode_return, summary["place"]) == (128, 9, 3)
    assert (summary.device, summary.stopped_by) == ("cpu", None)
    assert summary.sps == summary.steps / summary.seconds and summary.startup_seconds > 0
    assert Path(summary.checkpoint).parents[1] == Path(summary.run_dir) == Path("run").absolute()
    assert summary.to_dict()["engine"] == summary.engine


def test_a_signal_saves_the_run_and_is_named():
    class Interrupter(Listener):
        def report(self, metrics):
            signal.raise_signal(signal.SIGTERM)

    config = pt.load_config("cartpole", SMALL | {"train.total_timesteps": 10**9})
    with pt.Trainer(config, reporters=[Interrupter()]) as trainer:
        summary = trainer.run(reraise=False)
    assert summary.stopped_by == "SIGTERM" and Path(summary.checkpoint).is_file()


def test_a_reporter_is_told_of_the_run():
    listener, config = Listener(), pt.load_config(TOUR, SMALL | {"base.engine": "ops"})
    reporters = [listener, pt.progress_display()]
    with pt.Trainer(config, reporters=reporters, run_folder=False) as trainer:
        trainer.run()
    info = listener.info
    assert (info.env_name, info.engine, info.device, info.run_dir) == ("tour", "ops", "cpu", None)
    assert (info.total_steps, info.first_step, info.agents) == (96, 0, 4)
    assert info.parameters == sum(weight.numel() for weight in trainer.policy.parameters())
    assert (info.config["env.pay"], info.figure_names) == (0.75, ("seat", "luck"))
    assert not list(Path.cwd().iterdir())


def test_tensorboard_gets_events_in_the_folder_that_is_named():
    pytest.importorskip("tensorboard")
    logger = pt.TensorBoardLogger(folder="events", patience=60)
    with pt.Trainer(pt.load_config("cartpole", SMALL), reporters=[logger]) as trainer:
        trainer.run()
    (events,) = Path("events").iterdir()
    assert b"value_loss" in events.read_bytes()


@pytest.mark.parametrize("code", [{}, {"encoder": encoder}, {"policy": Table}], ids=" ".join)
def test_an_agent_is_loaded_played_and_scored(code):
    config = pt.load_config(None, SMALL)
    with pt.Trainer(config, Corridor, **code) as trainer:
        checkpoint = trainer.run().checkpoint
    agent = pt.load_agent(run=checkpoint, seed=2, **code)
    assert (agent.observation_space, agent.action_space) == (
        Corridor.observation_space,
        Corridor.action_space,
    )
    action, state = agent.act(observation=1, state=None, greedy=True, mask=[True, False])
    assert (action, agent.act(2, state, mask=[False, True])[0]) == (0, 1)
    copy = pt.Agent(agent.policy, agent.spaces, agent.config, seed=2)
    assert copy.act(1, greedy=True)[0] == agent.act(1, greedy=True)[0]

    options = {"greedy": True, "seed": 1, "device": "cpu", "engine": "ops", "max_steps": 10}
    result = pt.evaluate(agent=agent, env=Corridor, episodes=4, parameters={"pay": 2}, **options)
    assert (result.episodes, result.unfinished, result.episode_length) == (4, 0, 3)
    assert (result.episode_return, result.episode_return_std, result["place"]) == (6, 0, 3)
    assert result.to_dict()["episode_return_ci95"] == result.episode_return_ci95 == [6, 6]

    with pt.Trainer(config, Corridor, init=checkpoint, run_folder=False, **code) as second:
        torch.testing.assert_close(second.policy.state_dict(), agent.policy.state_dict())


def test_an_exported_model_has_its_named_inputs_and_outputs():
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    result = puffer("export", RELEASE / "games/cartpole.safetensors", "agent.onnx")
    assert Path(result["path"]).samefile("agent.onnx")
    assert list(result["outputs"]) == ["action", "next_state"]
    inputs = {
        name: np.ones((1, *form["shape"][1:]), form["dtype"])
        for name, form in result["inputs"].items()
    }
    assert list(inputs) == ["observation", "state", "mask"]
    action, state = onnxruntime.InferenceSession("agent.onnx").run(None, inputs)
    agent = pt.load_agent(RELEASE / "games/cartpole.safetensors")
    expected = agent.act(inputs["observation"][0], inputs["state"], greedy=True)
    assert action[0] == expected[0]
    np.testing.assert_allclose(state, expected[1], atol=1e-5)


def test_games_are_made_for_other_trainers():
    env = pt.make(name="breakout", render_mode="rgb_array", max_episode_steps=1, frameskip=3)
    assert env.reset(seed=0)[0] in env.observation_space and env.render().ndim == 3
    *_, terminated, truncated, info = env.step(0)
    assert (terminated, truncated, info["score"]) == (False, True, 0)
    envs = pt.make_vec(name="g2048", num_envs=3, render_mode=None, max_episode_steps=1)
    _, info = envs.reset(seed=0)
    assert envs.step(info["action_mask"].argmax(1))[3].tolist() == [True] * 3


def test_a_version_1_header_compiles_and_plays_as_it_did():
    pytest.importorskip("pettingzoo")
    # exp and the like are the C library's, which may differ in the last place.
    np.testing.assert_allclose(program.tour_steps(), RECORDED["tour_steps"], rtol=1e-6)
    with pytest.raises(pt.UsageError, match="13 is unlucky"):
        pt.make(TOUR, lifetime=13)


def test_a_version_1_header_draws_its_shapes():
    env = pt.make(TOUR, agents=1, render_mode="rgb_array")
    env.reset(seed=0)
    picture = env.render()
    assert (picture.shape, env.metadata["render_fps"]) == ((64, 96, 3), 4)
    colours = [picture[8, x].tolist() for x in (8, 32, 64, 90)]
    assert colours == [[255, 0, 0], [0, 255, 0], [0, 0, 255], [0x10, 0x20, 0x30]]
    for words in (picture[20:34, :48], picture[36:50, :48], picture[40:56, 72:88]):
        assert words[..., 0].max() > 128


@pytest.mark.parametrize("library", [pt.ops, pt.ops.reference], ids=["fused", "reference"])
def test_every_operator_gives_what_it_gave(library):
    today = program.operator_results(library)
    assert {*today, "reference"} >= {
        name.rpartition(".")[2] for name in RECORDED["signatures"] if name.startswith("ops.")
    }
    for name, tensors in RECORDED["operators"].items():
        for found, expected in zip(today[name], tensors, strict=True):
            # The documented accuracy, on numbers of about 1.
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, err_msg=name)


def test_the_mingru_layer_loads_its_weights_and_steps_as_it_scans():
    layer = pt.nn.MinGRU(input_size=1, hidden_size=1, bias=True)
    weights = {"linear.weight": torch.tensor([[1.0], [0], [0]]), "linear.bias": torch.zeros(3)}
    layer.load_state_dict(weights)
    # Both gates are a half, and the candidate is x + 0.5.
    out, state = layer(torch.tensor([[[1.5], [2.5]]]), layer.initial_state(batch=1))
    assert [*out.flatten().tolist(), state.item()] == pytest.approx([0.5, 1, 2])
    out, state = layer(x=torch.tensor([[3.5]]), state=state, reset=torch.tensor([True]))
    assert [out.item(), state.item()] == pytest.approx([1, 2])
