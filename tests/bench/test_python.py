"""What the benchmark of games in Python compares."""

import json

from puffer_train.bench import python
from puffer_train.bench.startup import Timed
from puffer_train.cli.main import main


def measured(capsys, *flags):
    assert main(["bench", "python", "--device=cpu", "--seeds=2", *flags, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_each_twin_is_set_beside_its_header_on_the_same_seed(monkeypatch, capsys):
    def speed(config):
        return config.base.seed * (3 if config.base.env_name in python.TWINS.values() else 4)

    monkeypatch.setattr(python, "steps_per_second", speed)
    found = measured(capsys, "--parts", "twins")
    assert found["snake, C++, steps/s"] == [400, 404]
    assert found["snake, Python / C++"] == found["cartpole, Python / C++"] == [0.75, 0.75]


def test_each_edit_gives_rules_that_no_run_has_seen(monkeypatch, capsys):
    seen = []

    def time_python(arguments, folder):
        seen.append((folder / "invaders.py").read_text())
        return Timed(seen.count(seen[-1]), 0, None)

    monkeypatch.setattr(python, "time_python", time_python)
    assert list(measured(capsys, "--parts", "edit").values()) == [[1], [1, 1], [2, 2]]


def test_an_agent_that_has_hardly_trained_reaches_no_minatar_score(capsys):
    found = measured(capsys, "--parts", "minatar", "--episodes=64", "--train.total_timesteps=1")
    assert found["minatar_space_invaders, reach 145"] == [False, False]
    assert all(1 < score < 20 for score in found["minatar_space_invaders, score"])  # random: 4
