import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_an_install_from_git_trains_breakout_from_another_folder(tmp_path):
    """pip builds a wheel of the last commit, so this covers wheels too."""
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--target", site, f"git+{ROOT.as_uri()}"], check=True)
    train = ["train", "--config", "ocean/breakout.ini", "--train.total_timesteps=50000", "--json"]
    result = subprocess.run(
        [site / "bin" / "puffer", *train, "--device=cpu"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        stdout=subprocess.PIPE,
        check=True,
    )
    assert json.loads(result.stdout)["engine"] == "fused"
    for carried in (
        "envs/breakout.h",
        "csrc/cuda/game.cu",
        "configs/default.ini",
        "benchmarks/sb3.py",
    ):
        assert (site / "puffer_train" / "bundled" / carried).is_file()
    for words in (["new", "own", "--python"], ["envs", "own.py:Own"]):
        in_site = os.environ | {"PYTHONPATH": str(site)}
        subprocess.run([site / "bin" / "puffer", *words], cwd=tmp_path, env=in_site, check=True)
    race = [site / "bin" / "puffer", "bench", "sb3", "--help"]
    subprocess.run(race, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="only Linux lists the flags")
def test_the_extension_finds_the_instruction_sets_that_linux_lists():
    from puffer_train import _native

    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2, avx512 = {"avx2", "fma"}, {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    assert _native.best_isa() == (avx2 <= flags) + (avx512 <= flags)


@pytest.mark.slow
def test_an_extension_that_zig_builds_has_this_processors_kernels(tmp_path):
    pytest.importorskip("ziglang")
    folders = ("--build-lib", tmp_path, "--build-temp", tmp_path / "objects")
    no_compiler = {"PATH": "", "CXX": "", "PUFFER_BUILD_NATIVE": "1", "PUFFER_WERROR": "1"}
    build = [sys.executable, "setup.py", "build_ext", *folders]
    subprocess.run(build, cwd=ROOT, env=os.environ | no_compiler, check=True)
    ask = "import _native as n, sys; sys.exit(not n.kernels_for(n.best_isa()))"
    subprocess.run([sys.executable, "-c", ask], cwd=tmp_path / "puffer_train", check=True)


def test_no_class_name_is_used_twice():
    sources = (ROOT / "puffer_train").rglob("*.py")
    names = [name for file in sources for name in re.findall(r"(?m)^class (\w+)", file.read_text())]
    assert {name for name in names if names.count(name) > 1} == set()


def test_training_a_native_game_does_not_load_gymnasium():
    program = """
import sys, puffer_train as pt
keys = {"vec.total_agents": 8, "train.total_timesteps": 1}
pt.Trainer(pt.load_config("cartpole", keys), run_folder=False).run()
sys.exit("gymnasium" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0
