"""scripts/puffer on a miniature checkout, whose build and whose pip only record their calls."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "my checkout"
    shutil.copytree(ROOT / "scripts", root / "scripts")
    shutil.copytree(ROOT / "requirements", root / "requirements")
    files = {
        "csrc/a.h": "",
        "envs/b.h": "",
        "puffer_train/__main__.py": "import os, sys; print(os.getcwd(), sys.argv[1:])",
        "setup.py": "import os; print('built', os.environ['PUFFER_BUILD_NATIVE']);"
        "open('puffer_train/_native.so', 'w')",
        ".venv/bin/python": f'#!/bin/sh\n[ "$2" = pip ] && exec echo "pip $3"\n'
        f'exec "{sys.executable}" "$@"',
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / ".venv/bin/python").chmod(0o755)
    return root


def puffer(root, python="", script="puffer", **variables):
    env = os.environ | {"PUFFER_PYTHON": python, "PYTHONPATH": "", **variables}
    command = [root / "scripts" / script, "a b"]
    return subprocess.run(command, cwd=root.parent, env=env, capture_output=True, text=True)


def test_it_sets_up_only_what_is_stale_and_keeps_standard_output_clean(checkout):
    def work():
        result = puffer(checkout)
        assert result.stdout == f"{checkout.parent} ['a b']\n", result.stderr
        return [word for word in ("pip install", "built") if word in result.stderr]

    assert work() == ["pip install", "built"]
    assert work() == []
    (checkout / "envs/b.h").write_text("// changed")
    assert work() == ["built"]
    (checkout / "puffer_train/_native.so").unlink()
    assert work() == ["built"]
    (checkout / "requirements/run.txt").write_text("rich==1")
    assert work() == ["pip install"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="others have one instruction set")
def test_a_run_builds_for_its_processor_and_the_tests_for_all(checkout):
    (checkout / "pytest.py").touch()

    def built(**options):
        return re.findall("built (.)", puffer(checkout, sys.executable, **options).stderr)

    assert built() == ["1"]
    stamp = checkout / "build/native-state"
    stamp.write_text(stamp.read_text().replace(" sse2 ", " "))  # as another processor left it
    assert built() == ["1"]
    assert built(PUFFER_CPU_ISA="baseline") == ["1"]
    assert built(script="test") == ["0"]
    assert built() == built(PUFFER_CPU_ISA="baseline") == []


def test_on_a_machine_with_no_compiler_it_installs_one_before_the_build(checkout, tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("bash", "cat", "cksum", "dirname", "echo", "find", "mkdir", "readlink", "sort"):
        (programs / name).symlink_to(shutil.which(name))
    said = puffer(checkout, PATH=str(programs), CXX="").stderr
    assert re.search("Zig's goes into .venv.\npip install.*built", said, re.DOTALL)
    (checkout / ".venv/pins-run").unlink()
    assert "Zig" not in puffer(checkout, PATH=str(programs), CXX="cat").stderr


def test_puffer_python_installs_nothing(checkout):
    shutil.rmtree(checkout / ".venv")
    assert puffer(checkout, sys.executable).returncode == 0
    assert not (checkout / ".venv").exists()
    wrong = puffer(checkout, "/no/such/python")
    assert (wrong.returncode, "PUFFER_PYTHON" in wrong.stderr) == (2, True)


def test_every_dependency_is_pinned_within_its_range():
    lines = (ROOT / "requirements/run.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for dependency in map(Requirement, project["dependencies"]):
        assert pins[dependency.name] in dependency.specifier
