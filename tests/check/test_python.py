import json

import numpy as np
import pytest
from python_envs import Flawed

from puffer_train.check.python import check_python
from puffer_train.cli.main import main


def findings(source, **parameters):
    report = check_python(source, parameters, steps=100, seed=0)
    assert all(finding.fix for finding in report.findings)
    return {(f.level, f.topic): f.problem for f in report.findings if f.topic != "speed"}


def test_a_sound_environment_passes(capfd):
    assert main(["check", "gym:Taxi-v4", "--steps", "250", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert [finding for finding in result["findings"] if finding["topic"] != "speed"] == []
    assert (result["facts"]["masks"], result["facts"]["steps"]) == (True, 1000)


def test_a_fault_fails_the_command_and_is_shown_with_its_fix(capfd):
    assert main(["check", "python_envs:Faulty", "--env.fault", "mask"]) == 1
    shown = capfd.readouterr().out
    assert "error (masks): python_envs:Faulty (copy 0) at step 5: the action mask allows" in shown
    assert "fix: From reset() and step()" in shown


@pytest.mark.parametrize(
    ("flaw", "level", "topic", "problem"),
    [
        ("out of bounds", "error", "spaces", "observation[1] was 7, outside its bounds of -1 to 1"),
        ("not finite", "error", "values", "observation[1] is nan"),
        ("raises", "error", "exception", "KeyError"),
        ("unseeded", "error", "seeding", "the same seed"),
        ("fixed seed", "warning", "seeding", "another seed gave the same"),
        ("no reward", "warning", "rewards", "no reward in 100 steps"),
        ("huge rewards", "warning", "rewards", "the typical reward is 1e+06"),
        ("endless", "warning", "episodes", "no episode ended"),
    ],
)
def test_each_flaw_is_found_and_nothing_else(flaw, level, topic, problem):
    found = findings(Flawed(flaw))
    assert list(found) == [(level, topic)]
    assert problem in found[level, topic]


def test_copies_that_share_a_generator_are_found_but_the_global_one_is_not_shared():
    assert "affect each other" in findings(Flawed, flaw="shared")["error", "seeding"]
    assert ("error", "seeding") not in findings(Flawed, flaw="global")


def test_the_speed_is_that_of_the_environment(monkeypatch):
    clock = iter(np.arange(1000.0))
    monkeypatch.setattr("puffer_train.check.python.perf_counter", lambda: next(clock))
    (finding,) = check_python(Flawed(None), {}, steps=100, seed=0).findings
    assert "makes 50 steps/s: a million steps take 333 minutes" in finding.problem
