"""Real processes and real signals. Children are forked from one server that has the imports."""

import json
import multiprocessing
import os
import random
import signal
import time

import pytest
from small_runs import STEPS, command, differing, reports, small, tensors

import puffer_train as pt
from puffer_train.runs.folder import list_checkpoints

PRELOADED = ["puffer_train.trainer", "puffer_train.cli.train", "puffer_train.cli.main"]


def start(tmp_path, config):
    """`puffer train` in a process of its own, whose output goes to files."""
    (tmp_path / "run.ini").write_text(config.to_ini())
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=command, args=(tmp_path,))
    process.start()
    return process


def wait_for(path, process):
    deadline = time.monotonic() + 120
    while not (path.exists() and path.stat().st_size):
        assert process.is_alive() and time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_group_exits_with_a_checkpoint_and_no_traceback(tmp_path, number):
    run = tmp_path / "run"
    process = start(tmp_path, small(run, 10**9))
    try:
        wait_for(run / "metrics.jsonl", process)
        with pytest.raises(pt.UsageError, match="still going"):
            pt.Trainer.resume(run)
        os.killpg(process.pid, number)
        process.join(60)
    finally:
        process.kill()
    assert process.exitcode == 128 + number
    assert "Traceback" not in (tmp_path / "stderr").read_text()
    steps = json.loads((tmp_path / "stdout").read_text())["steps"]
    assert list(list_checkpoints(run)) == [steps] == [reports(run)[-1]["step"]]


@pytest.mark.parametrize("kills", [2, pytest.param(100, marks=pytest.mark.slow)])
def test_a_run_killed_at_any_moment_resumes_from_its_newest_checkpoint(tmp_path, caplog, kills):
    def config(run, iterations):
        often = {"base__checkpoint_seconds": 0, "base__keep_checkpoints": 2}
        return small(run, iterations, train__anneal_lr=False, **often)

    rng, ends = random.Random(0), {}
    for kill in range(kills):
        run = tmp_path / f"run-{kill}"
        process = start(tmp_path, config(run, 10**9))
        try:
            wait_for(run / "config.ini", process)
            time.sleep(rng.uniform(0, 0.25))
        finally:
            process.kill()
            process.join()
        newest = max(list_checkpoints(run), default=0)
        more = {"train.total_timesteps": newest + STEPS}
        with pt.Trainer.resume(run, overrides=more) as trainer:
            assert trainer.step == newest
            ends[run] = trainer.run().steps
        steps = [row["step"] for row in reports(run)]
        assert steps == sorted(set(steps))
        assert not list(run.rglob("*.partial"))
    assert "damaged" not in caplog.text

    never_stopped = config(tmp_path / "whole", 1).replace({"base.checkpoint_seconds": None})
    with pt.Trainer(never_stopped) as trainer:
        for run in sorted(ends, key=ends.get):
            trainer.set("train.total_timesteps", ends[run])
            assert not differing(tensors(trainer.run().checkpoint), tensors(run))
