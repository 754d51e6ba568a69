import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import puffer_train
from puffer_train.cli.main import main
from puffer_train.config import load_config
from puffer_train.config.sections import KEYS

SMALL = ["--vec.total_agents=16", "--train.horizon", "8", "--train.total-timesteps", "1000"]
NOISY = """
import ctypes, os
import gymnasium

def make(word):
    print("python says", word)
    os.write(1, b"the descriptor\\n")
    ctypes.CDLL(None).printf(b"printf\\n")
    return gymnasium.make("CartPole-v1")

def broken():
    raise KeyError("my own mistake")
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", puffer_train.__path__[0] + "/..")
        patch.chdir(tmp_path)
        yield


def test_help_and_a_wrong_key_do_not_import_torch():
    script = """
import sys
from puffer_train.cli.main import main
statuses = [main(words) for words in (["--help"], ["train", "-h"], ["train", "--train.gamma=2"])]
assert statuses == [0, 0, 2] and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"]])
def test_help_lists_every_key_with_its_default_and_meaning(words, capfd):
    assert main(words) == 0
    text = " ".join(capfd.readouterr().out.split())
    for name, key in KEYS.items():
        assert re.search(rf"--{name} \S+ (\(c.*?\) )*{re.escape(key.meaning)}", text), name
    assert f"--train.gae_lambda {load_config().train.gae_lambda} " in text


def test_every_command_has_a_summary_and_a_help(capfd):
    main(["--help"])
    listing = capfd.readouterr().out.split("commands:\n")[1].split("\n\n")[0]
    commands = dict(line.split(maxsplit=1) for line in listing.splitlines())
    assert {"train", "eval", "plot", "bench"} <= commands.keys()
    for name in commands:
        assert main([name, "--help"]) == 0
        assert f"usage: puffer {name}" in capfd.readouterr().out


def test_every_exported_name_exists():
    for name in puffer_train.__all__:
        assert getattr(puffer_train, name).__name__ == name


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train", "which environment?"),
        ("train brekout", "breakout"),
        ("train breakout.ini", "--config breakout.ini"),
        ("train --config no.ini", "no config 'no.ini'"),
        ("train breakout --train.gamma 9.9", "train.gamma must be a number from 0 to 1"),
        ("train breakout --train.horizon 0", "train.horizon must be a whole number from 1"),
        ("train breakout --train.gama 0.9", "Did you mean 'gamma'?"),
        ("train breakout --gamma 0.9", "Did you mean '--train.gamma'?"),
        ("train breakout --train.gamma", "needs a value"),
        ("train breakout --seed -1", "base.seed must be"),
        ("train breakout --device cuda:99", "cuda:99"),
        ("train breakout --env.frameskp 2", "frameskip"),
        ("train breakout --env.num_bots 1 --preset pufferlib-5.0", "num_bots"),
        ("train --resume a --config b", "drop --config"),
        ("plot a --train.gamma 1", "takes no config keys"),
        ("bench dashbord", "Did you mean 'dashboard'?"),
    ],
)
def test_a_mistake_exits_2_with_its_fix_and_leaves_nothing(command, message, capfd, tmp_path):
    assert main([*command.split(), "--json"]) == 2
    out, err = capfd.readouterr()
    assert message in json.loads(out)["error"]
    assert message in err
    assert "Traceback" not in err
    assert not list(tmp_path.iterdir())


def test_flags_reach_the_run_and_the_summary_says_what_to_try(capfd):
    flags = ["--seed", "5", "--env.frameskip", "3", "--run-dir", "my run"]
    assert main(["train", "breakout", *SMALL, *flags]) == 0
    out, err = capfd.readouterr()
    assert out.startswith("Trained 1.02k steps")
    assert "eval 'my run'" in out
    assert "100%" in err
    assert "\x1b" not in out + err
    config = load_config("my run/config.ini")
    assert (config.base.seed, config.env["frameskip"], config.train.horizon) == (5, 3, 8)

    assert main(["train", "--resume", "my run", "--train.total_timesteps", "2000", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["checkpoint"].endswith("step-2048.safetensors")


def test_json_is_alone_on_standard_output_whatever_the_environment_prints(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    command = [sys.executable, "-m", "puffer_train", "train", "noisy.py:make", *SMALL, "--json"]
    flags = ["--env.word", "hello", "--vec.num_workers", "0"]
    result = subprocess.run(command + flags, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["steps"] == 1024
    for printed in ("python says hello", "the descriptor", "printf"):
        assert printed in result.stderr


def test_sps_counts_every_agents_steps_over_the_time_of_training(monkeypatch, capfd):
    now, step = [0.0], CartPoleEnv.step

    def step_for_two_milliseconds(*arguments):
        now[0] += 0.002
        return step(*arguments)

    monkeypatch.setattr(CartPoleEnv, "step", step_for_two_milliseconds)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    assert main(["train", "gym:CartPole-v1", *SMALL, "--vec.num_workers=0", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["sps"] == pytest.approx(500)


def test_an_exception_in_the_users_code_keeps_its_traceback(tmp_path, capfd):
    (tmp_path / "faulty.py").write_text(NOISY)
    assert main(["train", "faulty.py:broken", "--vec.num_workers", "0"]) == 1
    assert re.search(r'faulty.py", line \d+, in broken', capfd.readouterr().err)


def test_an_escape_code_in_a_name_is_shown_as_text(capfd):
    assert main(["train", "\x1b[2J[bold].h"]) == 2
    err = capfd.readouterr().err
    assert "\x1b" not in err
    assert "[2J[bold].h" in err


def test_envs_says_which_bundled_configs_are_only_the_defaults(capfd):
    assert main(["envs"]) == 0
    plain = re.findall(r"(\S+) +the defaults", capfd.readouterr().out)
    assert plain == [
        "gym:Acrobot-v1",
        "gym:Ant-v5",
        "gym:HalfCheetah-v5",
        "gym:Hopper-v5",
        "gym:Humanoid-v5",
        "gym:LunarLander-v3",
        "gym:Pusher-v5",
        "gym:Walker2d-v5",
    ]
    assert all(load_config(name).train == load_config().train for name in plain)


def test_the_summary_does_not_pass_trainings_return_off_as_the_score(capfd):
    assert main(["train", "cartpole", *SMALL]) == 0
    (line,) = (line for line in capfd.readouterr().out.splitlines() if "episode_return" in line)
    assert "in training" in line and "not the final policy's score" in line


WANDERING = """
import os
import puffer_train

def wander():
    os.makedirs("assets", exist_ok=True)
    os.chdir("assets")

def make(render_mode=None):
    wander()
    return puffer_train.make("cartpole", render_mode=render_mode)

def encoder(space, hidden_size):
    import torch
    wander()
    return torch.nn.Linear(space.shape[0], hidden_size)
"""


def test_paths_stay_right_when_the_users_code_changes_folder(tmp_path, capfd):
    (tmp_path / "wandering.py").write_text(WANDERING)
    code = ["--policy.encoder=wandering.py:encoder"]
    small = [*SMALL, *code, "--vec.num_workers=0", "--vec.total_agents=2", "--train.horizon=64"]
    assert main(["train", "wandering.py:make", *small]) == 0
    run = re.search(r"Score it: .* eval (runs/\S+)", capfd.readouterr().out)[1]
    (file,) = Path(run).glob("checkpoints/*")

    play = [str(file), *code, "--env=wandering.py:make", "--episodes=1", "--video=a.gif"]
    assert main(["eval", *play, "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["checkpoint"] == str(tmp_path / file)
    assert (tmp_path / "a.gif").is_file()

    pytest.importorskip("optuna")
    once = ["--trials=1", "--seeds=1", "--episodes=1", "--run-dir=search"]
    assert main(["sweep", "wandering.py:make", *small, *once]) == 0
    assert capfd.readouterr().out.endswith("--config search/best.ini\n")
    assert not [path for path in (tmp_path / "assets").rglob("*") if path.is_file()]
