"""Python environments and their faults, as a user of the commands meets them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import imageio.v3 as imageio
import psutil
import pytest
from safetensors.torch import load_file

from puffer_train.cli.main import main

ENVS = Path(__file__).parents[1] / "python_envs.py"


def train(name, folder, workers=0, steps=2000, **parameters):
    flags = f"--device cpu --vec.total_agents 2 --vec.num_workers {workers} --train.horizon 64"
    flags += f" --train.minibatch_size 128 --train.total_timesteps {steps} --json"
    keys = [f"--env.{key}={value}" for key, value in parameters.items()]
    return ["train", f"{ENVS}:{name}", "--run-dir", str(folder), *flags.split(), *keys]


@pytest.mark.parametrize(
    ("fault", "workers", "words"),
    [
        ("nan", 0, "at step 500: observation[0] is nan"),
        ("infinite", 0, "at step 500: the reward is inf"),
        ("mask", 0, "at step 500: the action mask allows no action"),
        ("raise", 2, 'raise ZeroDivisionError("the solver diverged")'),
        ("die", 2, "killed by SIGKILL"),
    ],
)
def test_a_fault_exits_1_and_leaves_a_good_checkpoint_and_no_process(
    fault, workers, words, tmp_path, capfd
):
    before = set(psutil.Process().children())
    assert main(train("Faulty", tmp_path, workers, fault=fault, at=500)) == 1
    said = capfd.readouterr().err
    assert "python_envs.py:Faulty" in said and words in said
    assert "puffer_train/" not in said.replace(str(ENVS), "")  # none of our frames
    (checkpoint,) = tmp_path.glob("checkpoints/*")
    assert checkpoint.name == f"step-{2 * 448}.safetensors"
    assert all(tensor.isfinite().all() for tensor in load_file(checkpoint).values())
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("workers", [0, 1])
def test_what_an_environment_prints_stays_off_the_json(workers, tmp_path, capfd):
    assert main(train("Faulty", tmp_path, workers, steps=100, fault="print")) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["steps"] == 128
    assert err.count("hello from the simulator\n") == 2


def test_an_environment_that_can_be_made_only_once_trains_and_is_scored(tmp_path, capfd):
    assert main(train("OnlyOnce", tmp_path, workers=1, steps=100)) == 0
    assert json.loads(capfd.readouterr().out)["episode_return"] == 3
    assert main(["eval", str(tmp_path), "--episodes", "6", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert (result["episodes"], result["episode_return"], result["score"]) == (6, 3, 30)


def test_a_video_has_the_environments_own_pictures(tmp_path):
    assert main(train("Counter", tmp_path, steps=100, length=4)) == 0
    assert main(["eval", str(tmp_path), "--episodes", "1", "--video", str(tmp_path / "a.gif")]) == 0
    assert imageio.imread(tmp_path / "a.gif", mode="RGB")[:, 0, 0, 0].tolist()[:4] == [0, 1, 2, 3]


def test_a_video_of_a_turn_based_game_has_a_picture_for_each_move(tmp_path):
    arguments = train("", tmp_path, steps=100)
    arguments[1] = "pettingzoo.classic.tictactoe_v3:env"
    assert main([*arguments, "--env.screen_height=64"]) == 0
    assert main(["eval", str(tmp_path), "--episodes", "2", "--video", str(tmp_path / "a.gif")]) == 0
    assert 5 <= len(imageio.imread(tmp_path / "a.gif", mode="RGB")) <= 10


def test_a_signal_to_the_group_saves_without_waiting_for_a_slow_reset(tmp_path):
    arguments = train("Faulty", tmp_path, workers=2, fault="slow reset", at=100, seconds=3600)
    with subprocess.Popen(
        [sys.executable, "-m", "puffer_train", *arguments],
        cwd=ENVS.parent.parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as run:
        try:
            assert any("a slow reset begins" in line for line in run.stderr)
            workers = psutil.Process(run.pid).children()
            os.killpg(run.pid, signal.SIGINT)
            out, err = run.communicate(timeout=60)
        finally:
            run.kill()
    assert (run.returncode, len(workers)) == (130, 2)
    assert "Traceback" not in err
    assert Path(json.loads(out)["checkpoint"]).name == "step-128.safetensors"
    assert not any(worker.is_running() for worker in workers)
