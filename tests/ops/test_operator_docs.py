import re
from pathlib import Path

from puffer_train import ops

PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text(encoding="utf-8")


def run_example(containing):
    (code,) = [x for x in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if containing in x]
    names = {}
    exec(code, names)
    return names


def test_the_language_model_example_moves_each_completion_the_way_of_its_advantage():
    names = run_example("batch_invariant_logp")
    assert names["change"][0] > 0.1 and names["change"][1] < -0.1
    assert not names["old"][:, :3].any() and (names["old"][:, 3:] < -5).all()


def test_the_module_example_runs():
    names = run_example("MinGRU")
    assert names["out"].shape == names["state"].shape == (8, 64)


def test_every_operator_is_on_the_page():
    assert [name for name in ops.__all__ if f"{name}(" not in PAGE] == ["reference"]
