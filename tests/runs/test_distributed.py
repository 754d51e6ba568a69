import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from small_runs import STEPS, differing, reports, small, tensors, train, train_until
from two_processes import ENGINES, ONE_UPDATE

import puffer_train as pt
from puffer_train.runs.saved import open_run

TESTS = Path(__file__).parents[1]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def torchrun(*arguments, processes=2, timeout=300):
    launch = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    path = os.pathsep.join([str(TESTS.parent), str(TESTS)])
    return subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, arguments)],
        env=os.environ
        | {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """What one launch of two_processes.py has left."""
    root = tmp_path_factory.mktemp("two")
    with pt.Trainer(small(root / "from-one", train__learning_rate=0)) as trainer:
        train_until(trainer, 2)
    result = torchrun(TESTS / "two_processes.py", root)
    assert (root / "seen-1.json").exists(), result.stderr
    (root / "ending.json").write_text(json.dumps([result.returncode, result.stderr]))
    return root


def seen(root, key):
    return [json.loads((root / f"seen-{rank}.json").read_text())[key] for rank in range(2)]


@pytest.mark.parametrize("engine", ENGINES)
def test_two_processes_make_the_update_that_one_makes(root, tmp_path, engine):
    train(tmp_path, 1, base__engine=engine, **ONE_UPDATE)
    one, two = tensors(tmp_path), tensors(root / f"update-{engine}")
    assert abs(one["optimizer.first_moment"]).max() > 1e-3
    torch.testing.assert_close(
        two["optimizer.first_moment"], one["optimizer.first_moment"], rtol=1e-4, atol=1e-7
    )
    torch.testing.assert_close(two, one, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_both_ranks_hold_the_same_bits_after_100_updates(root, engine):
    assert not differing(*(torch.load(root / f"weights-{engine}-{rank}.pt") for rank in range(2)))


def test_both_ranks_stop_at_the_target_that_the_first_has_seen_reached(root):
    assert seen(root, "evaluated") == [[2 * STEPS, 3]] * 2
    assert open_run(root / "evaluated", best=True).checkpoint.step == 2 * STEPS


def test_a_losss_parameters_start_from_the_first_ranks(root):
    first, second = seen(root, "bias")
    assert -1 < first == second < 0


def test_a_resumed_pair_ends_with_the_bits_of_one_never_stopped(root):
    assert not differing(tensors(root / "whole"), tensors(root / "parts"))
    assert [row["step"] for row in reports(root / "parts")] == [STEPS * n for n in range(1, 7)]


@pytest.mark.parametrize("run", ["from-one", "to-one"])
def test_the_games_go_on_under_another_number_of_processes(root, tmp_path, run):
    train(tmp_path, train__learning_rate=0)
    pt.Trainer.resume(root / run).run()
    worlds = "collector.game.worlds"
    assert np.array_equal(tensors(root / run)[worlds], tensors(tmp_path)[worlds])


def test_a_signal_to_one_process_stops_both_at_one_checkpoint(root):
    first, second = seen(root, "stopped")
    assert first["stopped_by"] == second["stopped_by"] == "SIGTERM"
    assert first["steps"] == second["steps"] == open_run(root / "stopped").checkpoint.step


def test_metrics_cover_the_agents_of_all_processes(root):
    assert reports(root / "stopped")[0]["episode_return"] == (3 + 6) / 2


def test_an_auto_key_comes_to_the_same_in_all_processes(root):
    assert seen(root, "endless") == [True, True]
    assert seen(root, "ending") == [False, False]


def test_a_mistake_is_reported_by_every_process(root):
    assert all("already holds a run" in message for message in seen(root, "taken"))
    assert all("Use 8" in message for message in seen(root, "uneven"))


def test_when_one_process_dies_all_stop_and_the_last_checkpoint_is_whole(root):
    status, errors = json.loads((root / "ending.json").read_text())
    assert status != 0
    assert "lost contact with another process" in errors
    assert open_run(root / "killed").checkpoint.step >= STEPS


@pytest.mark.slow
def test_the_benchmark_compares_a_group_of_one_with_no_group():
    flags = ["--pairs=1", "--base.device=cpu", "--train.total_timesteps=1", "--json"]
    command = [sys.executable, "-m", "puffer_train", "bench", "group", *flags]
    result = json.loads(subprocess.check_output(command, cwd=TESTS.parent))
    assert result["ratio"] == result["sps"]["group"][0] / result["sps"]["alone"][0]


@pytest.mark.gpu
def test_a_group_of_one_over_nccl_trains_as_one_process_does(tmp_path):
    config = small(None, base__device="cuda")
    (tmp_path / "run.ini").write_text(config.to_ini())
    flags = ["--config", tmp_path / "run.ini", "--run-dir", tmp_path / "group", "--json"]
    result = torchrun("-m", "puffer_train", "train", *flags, processes=1, timeout=90)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["device"] == "cuda:0"
    train(tmp_path / "alone", base__device="cuda")
    assert not differing(tensors(tmp_path / "alone"), tensors(tmp_path / "group"))


@pytest.mark.slow
def test_two_cpu_processes_solve_breakout(tmp_path):
    flags = ["breakout", "--device", "cpu", "--run-dir", tmp_path, "--json"]
    result = torchrun("-m", "puffer_train", "train", *flags, timeout=1800)
    assert result.returncode == 0, result.stderr
    run_dir = json.loads(result.stdout)["run_dir"]
    assert pt.evaluate(run_dir, episodes=4096, device="cpu").score >= 850
