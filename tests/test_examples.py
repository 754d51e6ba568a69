"""Each script of examples/ runs as it stands, and shows what it says that it does."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
# Random play earns 22 in CartPole and -200 in MountainCar, and turns right half of the time.
PROMISES = {
    "auxiliary_loss": lambda x: x["prediction error"] < 0.1 and x["return"] > 100,
    "clone_then_fine_tune": lambda x: -160 < x["cloned"] < x["fine-tuned"],
    "curriculum": lambda x: x["right turns at length 60"] >= 0.9 and x["steps"] < 2_000_000,
    "own_encoder": lambda x: x["return"] > 100,
    "simulator": lambda x: x["untrained"] < 1700 < 1850 < x["trained"],
}


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_keeps_its_promise(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    lines = (line.split(": ") for line in capsys.readouterr().out.splitlines())
    printed = {name: float(number) for name, number in lines}
    assert PROMISES[script.stem](printed), printed
