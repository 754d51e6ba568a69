"""A user's file imports here what it imports when its author runs it."""

import builtins
import os
import py_compile
import statistics
import sys

import pytest

from puffer_train.core.errors import UsageError
from puffer_train.core.user_code import load_callable


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.setattr(builtins, "__import__", builtins.__import__)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def test_a_neighbour_comes_before_an_installed_module_but_only_for_its_neighbours(write):
    write(
        {
            "game/statistics.py": "WHOSE = 'mine'",
            "game/rich/__init__.py": "from rich.rules import LIVES",
            "game/rich/rules.py": "LIVES = 3",
            "game/scoring_rules.py": "from statistics import WHOSE",
            "game/start.py": "import scoring_rules\n"
            "def make():\n    import rich.rules\n    return scoring_rules.WHOSE, rich.LIVES",
        }
    )
    assert load_callable("game/start.py:make")() == ("mine", 3)
    assert __import__("statistics", globals()) is statistics


def test_two_projects_each_get_their_own_neighbour_of_one_name(write):
    for name in "ab":
        write({f"{name}/tiles.py": f"def name(): return '{name}'"})
        write({f"{name}/board.py": "from tiles import name"})
    assert [load_callable(f"{name}/board.py:name")() for name in "aba"] == ["a", "b", "a"]


def test_a_file_that_is_named_after_a_library_can_import_that_library(write):
    write({"statistics.py": "from statistics import mean"})
    assert load_callable("statistics.py:mean") is statistics.mean


@pytest.mark.parametrize(("package", "marked"), [("farm", True), ("barn", False), ("json", True)])
def test_a_file_in_a_package_can_import_relatively(package, marked, write):
    write({f"src/{package}/size.py": "def size(): return 5"})
    write({f"src/{package}/env.py": "from .size import size"})
    if marked:
        write({f"src/{package}/__init__.py": ""})
    assert load_callable(f"src/{package}/env.py:size")() == 5


def test_a_file_in_a_package_can_import_the_package_by_its_name(write):
    write({"src/mill/__init__.py": "", "src/mill/size.py": "def size(): return 5"})
    write({"src/mill/envs/__init__.py": "", "src/mill/envs/one.py": "from mill.size import size"})
    assert load_callable("src/mill/envs/one.py:size")() == 5


@pytest.mark.parametrize("name", ["my-env", "env.v2"])
def test_a_file_runs_once_whatever_its_name(name, write):
    write({f"{name}.py": "def make(): pass"})
    assert load_callable(f"{name}.py:make") is load_callable(f"./{name}.py:make")


PARSING = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--size", type=int, default=4)
args = parser.parse_args()
def size(): return args.size
"""


@pytest.mark.parametrize(
    ("argv", "size"),
    [
        (["/bin/puffer", "train", "--seed", "1"], 4),
        (["/lib/puffer_train/__main__.py", "train"], 4),
        (["their_script.py", "--size", "9"], 9),
    ],
)
def test_a_file_parses_its_own_programs_flags_and_never_ours(argv, size, write, monkeypatch):
    monkeypatch.setattr(sys, "argv", list(argv))
    write({"parsing.py": PARSING})
    assert load_callable("parsing.py:size")() == size


def test_a_file_that_exits_as_it_is_imported_is_told_of(write):
    write({"leaving.py": "raise SystemExit"})
    with pytest.raises(UsageError, match="leaving.py exited as it was imported.*__main__"):
        load_callable("leaving.py:make")


def test_an_edit_of_one_digit_within_the_second_is_not_missed(tmp_path):
    file = tmp_path / "quick.py"
    file.write_text("def prize(): return 1")
    written = file.stat().st_mtime_ns
    bytecode = py_compile.compile(file, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    os.utime(bytecode, ns=(written, written))
    file.write_text("def prize(): return 2")
    os.utime(file, ns=(written, written + 1))
    assert load_callable(f"{file}:prize")() == 2
