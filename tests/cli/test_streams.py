"""A command ends with its own status, whatever has become of its standard streams."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import puffer_train

TALKATIVE = """
import os, sys
import gymnasium

def make():
    print("hello", flush=True)
    os.read(0, 1)  # until the reader has left
    print("chatter" * 10_000, flush=True)
    print("chatter", file=sys.stderr)
    return gymnasium.make("CartPole-v1")
"""


def start(command, folder, **streams):
    line = f'exec "{sys.executable}" -m puffer_train {command}'
    env = os.environ | {"PYTHONPATH": str(Path(puffer_train.__file__).parents[1])}
    streams.setdefault("stderr", subprocess.PIPE)
    return subprocess.Popen(["bash", "-c", line], cwd=folder, env=env, text=True, **streams)


def outcome(command, folder, **streams):
    process = start(command, folder, **streams)
    err = process.communicate()[1]
    return process.returncode, err


@pytest.mark.parametrize("redirection", [">&-", "2>&-", "<&- >&- 2>&-", "2>/dev/full"])
@pytest.mark.parametrize("json", ["", "--json"])
def test_a_closed_or_full_stream_changes_no_status(redirection, json, tmp_path):
    assert outcome(f"new game {json} {redirection}", tmp_path) == (0, "")
    status, err = outcome(f"new game {json} {redirection}", tmp_path)
    assert (status, "Traceback" in err) == (2, False)


@pytest.mark.parametrize("command", ["--help", "new game --json"])
def test_a_reader_that_has_gone_is_not_mentioned(command, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    assert outcome(command, tmp_path, stdout=writer) == (0, "")
    os.close(writer)


def test_output_that_a_full_device_lost_is_told_of_once(tmp_path):
    status, err = outcome("--help >/dev/full", tmp_path)
    assert (status, err.count("\n"), "No space left" in err) == (0, 1, True)


def test_training_outlives_a_reader_that_leaves_while_the_environment_prints(tmp_path):
    (tmp_path / "talkative.py").write_text(TALKATIVE)
    small = "--vec.total_agents=2 --vec.num_workers=0 --train.total_timesteps=100 --run-dir=run"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with start(f"train talkative.py:make {small}", tmp_path, **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0
    assert list(tmp_path.glob("run/checkpoints/*"))
