"""`puffer train --seeds` and `train_many`, with real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from scipy import stats

import puffer_train as pt
from puffer_train.cli.main import main
from puffer_train.runs.checkpoint import read_checkpoint

FIXTURE = Path(__file__).parents[1] / "fixtures" / "group-v1"
SMALL = {"vec.total_agents": 16, "train.horizon": 16, "train.minibatch_size": 128}
SMALL |= {"train.total_timesteps": 2048, "base.device": "cpu"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PUFFER = [sys.executable, "-m", "puffer_train"]


def config(folder=None, env="cartpole", **changes):
    return pt.load_config(None, SMALL | changes | {"base.env_name": env, "base.run_dir": folder})


def flags(**changes):
    return [f"--{key}={value}" for key, value in (SMALL | changes).items()]


def puffer(capfd, *words, status=0):
    assert main([*map(str, words), "--json"]) == status
    return json.loads(capfd.readouterr().out)


def bits(checkpoint):
    return {name: x.tobytes() for name, x in read_checkpoint(Path(checkpoint)).tensors.items()}


def alone(own, folder):
    with pt.Trainer(own.replace({"base.run_dir": str(folder)})) as trainer:
        return bits(trainer.run().checkpoint)


@pytest.mark.parametrize("env", ["cartpole", "gym:CartPole-v1"])
def test_each_run_is_an_ordinary_folder_with_the_bits_that_it_has_alone(tmp_path, env):
    own, rates = config(str(tmp_path / "group"), env, **{"vec.num_workers": 0}), [0.01, 0.03]
    runs = pt.train_many(own, seeds=[4, 9], vary={"train.learning_rate": rates}, jobs=2)
    wanted = [(rate, seed) for rate in rates for seed in (4, 9)]
    assert [(run.settings["train.learning_rate"], run.seed) for run in runs] == wanted
    assert runs[2].run_dir == str(tmp_path / "group" / "learning_rate=0.03" / "seed-4")
    same = own.replace({"train.learning_rate": 0.03, "base.seed": 4})
    assert bits(runs[2].checkpoint) == alone(same, tmp_path / "alone")
    assert len({bits(run.checkpoint)["policy.network.decoder.weight"] for run in runs}) == 4
    assert pt.load_config(runs[2].run_dir)["train.learning_rate"] == 0.03


def test_the_command_gives_the_mean_over_seeds_and_students_interval(tmp_path, capfd):
    words = ["train", "cartpole", "--seed=7", "--seeds=3", f"--run-dir={tmp_path}", *flags()]
    result = json.loads(subprocess.check_output([*PUFFER, *words, "--tensorboard", "--json"]))
    assert [Path(run["run_dir"]).name for run in result["runs"]] == ["seed-7", "seed-8", "seed-9"]
    assert len(list(tmp_path.glob("seed-*/tensorboard/events*"))) == 3
    scored = puffer(capfd, "eval", tmp_path, "--episodes=32", "--device=cpu")
    for found in (result, scored):
        test = stats.ttest_1samp([run["episode_return"] for run in found["runs"]], 0)
        assert found["episode_return_ci95"] == pytest.approx(test.confidence_interval(), rel=1e-4)
    one = puffer(capfd, "eval", tmp_path / "seed-8", "--episodes=32", "--device=cpu")
    assert scored["runs"][1] == one | {"seed": 8}
    (curve,) = puffer(capfd, "plot", tmp_path)["curves"]
    assert len(curve["runs"]) == 3
    for again in (words, [word for word in words if word != "--seeds=3"]):
        assert "a group of runs" in puffer(capfd, *again, status=2)["error"]
    assert "Name one" in puffer(capfd, "export", tmp_path, tmp_path / "a.h", status=2)["error"]


def test_wandb_sees_the_runs_as_a_group(tmp_path):
    from wandb.proto.wandb_internal_pb2 import RunRecord

    offline = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    words = ["train", "cartpole", "--seeds=2", f"--run-dir={tmp_path}/tried", "--wandb", *flags()]
    subprocess.run([*PUFFER, *words], check=True, env=offline)
    logs = [path.read_bytes() for path in tmp_path.glob("tried/seed-*/wandb/offline*/*.wandb")]
    assert len(logs) == 2
    assert all(RunRecord(run_group="tried").SerializeToString() in log for log in logs)


def test_a_run_that_diverges_is_marked_and_the_rest_go_on(tmp_path, capfd):
    good, bad = pt.train_many(config(str(tmp_path)), [0], {"train.learning_rate": [0.01, 1e30]})
    assert good.failure is None and good.steps == 2048
    assert "diverged" in bad.failure
    assert (Path(bad.run_dir) / "failure.txt").read_text().strip() == bad.failure
    assert [group["runs"] for group in puffer(capfd, "compare", tmp_path)["groups"]] == [1]
    with pytest.raises(pt.RunError, match=r"Every run .* diverged"):
        pt.train_many(config(str(tmp_path / "all"), **{"train.learning_rate": 1e30}), [0, 1])


def test_a_run_that_kills_its_process_costs_only_itself(tmp_path):
    def make(crashes):
        import gymnasium

        class Crashing(gymnasium.Wrapper):
            def step(self, action):
                return os.abort() if crashes else super().step(action)

        return Crashing(gymnasium.make("CartPole-v1"))

    own = config(str(tmp_path), None, **{"vec.num_workers": 0})
    runs = pt.train_many(own, [0], {"env.crashes": [True, False]}, jobs=1, env=make)
    assert [run.failure for run in runs] == ["Its process ended by SIGABRT.", None]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--seeds=2", "--env.gravityy=1"], "gravityy"),
        (["--vary=train.gamma=0.9,2"], "gamma"),
        (["--vary=train.gamma=0.9,0.90"], "twice"),
        (["--vary=train.gamma"], "train.gamma=0.9,0.99"),
        (["--vary=base.seed=1,2"], "cannot be varied"),
        (["--seeds=2", "--device=cuda:99"], "cuda:99"),
        (["--jobs=2"], "--seeds"),
    ],
)
def test_a_mistake_is_told_once_and_leaves_no_folder(tmp_path, capfd, words, said):
    words = ["train", "cartpole", f"--run-dir={tmp_path}/group", *words]
    assert said in puffer(capfd, *words, status=2)["error"]
    assert not (tmp_path / "group").exists()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_group_goes_on_to_the_bits_of_one_that_never_stopped(tmp_path, device, stop):
    steps = 400_000 if device == "cpu" else 1_500_000
    own = {"base.device": device, "train.total_timesteps": steps, "base.checkpoint_seconds": 0.05}
    group = tmp_path / "group"
    words = ["train", "cartpole", "--seeds=3", "--jobs=1", f"--run-dir={group}", *flags(**own)]
    with subprocess.Popen([*PUFFER, *words, "--json"], stdout=subprocess.PIPE) as command:
        while not any(group.glob("seed-0/checkpoints/step-*")):
            assert command.poll() is None
            time.sleep(0.005)
        everything = psutil.Process(command.pid).children(recursive=True)
        for process in [command, *everything] if stop == signal.SIGKILL else [command]:
            process.send_signal(stop)
        printed = command.communicate()[0]
    psutil.wait_procs(everything, 2)
    if stop == signal.SIGINT:
        result = json.loads(printed)
        assert (command.returncode, result["stopped_by"]) == (130, "SIGINT")
        assert result["runs"][-1]["stopped_by"] == "SIGINT" and result["failed"] == 0
    runs = pt.resume_many(group)
    for run in (runs[0], runs[2]):
        same = config(**own | {"base.seed": run.seed})
        assert bits(run.checkpoint) == alone(same, tmp_path / str(run.seed))


def test_jobs_save_and_end_when_their_command_is_killed(tmp_path):
    words = ["train", "cartpole", "--seeds=2", "--jobs=2", f"--run-dir={tmp_path}"]
    with subprocess.Popen(
        [*PUFFER, *words, *flags(**{"train.total_timesteps": 10**10})]
    ) as command:
        while sum(path.stat().st_size > 0 for path in tmp_path.glob("*/metrics.jsonl")) < 2:
            assert command.poll() is None
            time.sleep(0.01)
        jobs = psutil.Process(command.pid).children()
        command.kill()
    for job in jobs:
        while job.is_running() and job.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
    assert len(list(tmp_path.glob("*/checkpoints/step-*"))) == 2


def test_a_group_of_format_1_is_extended_with_the_run_that_it_had_not_begun(tmp_path, capfd):
    group = shutil.copytree(FIXTURE, tmp_path / "group")
    assert [run["seed"] for run in puffer(capfd, "eval", group, "--episodes=4")["runs"]] == [0]
    refused = puffer(capfd, "train", "--resume", group, "--seed=3", status=2)
    assert "its own base.seed" in refused["error"]
    before = (group / "group.json").read_text()
    puffer(capfd, "train", "--resume", group, "--policy.hidden_size=64", status=2)
    assert (group / "group.json").read_text() == before
    longer = puffer(capfd, "train", "--resume", group, "--train.total_timesteps=1024")
    assert [run["steps"] for run in longer["runs"]] == [1024, 1024]
    shutil.rmtree(group / "seed-1")
    assert [run.steps for run in pt.resume_many(group)] == [1024, 1024]
    for text, said in (("{", "damaged"), ('{"format_version": 2}', "later")):
        (group / "group.json").write_text(text)
        assert said in puffer(capfd, "train", "--resume", group, status=2)["error"]


def test_under_torchrun_each_process_trains_its_share(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--standalone", "--local-addr=127.0.0.1"]
    words = ["train", "cartpole", "--seeds=3", f"--run-dir={tmp_path}/group", *flags(), "--json"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    printed = subprocess.check_output([*launch, "-m", "puffer_train", *words], env=loopback)
    runs = json.loads(printed)["runs"]
    assert [run["seed"] for run in runs] == [0, 1, 2]
    assert bits(runs[1]["checkpoint"]) == alone(config(**{"base.seed": 1}), tmp_path / "alone")
