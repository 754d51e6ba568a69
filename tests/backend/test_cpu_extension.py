"""The extension's build, its binding, its instruction sets and its threads."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

from puffer_train.backend import cpu, quotas
from puffer_train.core.errors import UsageError

ROOT = Path(__file__).parents[2]
LANES = {"baseline": 4, "avx2": 8, "avx512": 16}


def python(code, cwd=ROOT, **variables):
    command = [sys.executable, "-c", code] if isinstance(code, str) else [sys.executable, *code]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=120
    )


@pytest.fixture(params=cpu.supported_isas())
def isa(request):
    with cpu.using_isa(request.param):
        yield request.param


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_precision_number_widens_as_in_torch(isa, dtype):
    halves = torch.arange(1, 2**16).to(torch.int16).view(dtype)
    out = torch.full((len(halves) + 1,), 7.0)
    cpu.kernel(f"simd_from_{str(dtype).removeprefix('torch.')}")(halves, out, len(halves))
    torch.testing.assert_close(out[:-1], halves.float(), rtol=0, atol=0, equal_nan=True)
    assert out[-1] == 7


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrowing_rounds_as_in_torch(isa, dtype):
    bits = torch.randint(-(2**31), 2**31, (100_001,), generator=torch.Generator().manual_seed(0))
    ties = bits >> 12 << 12
    floats = torch.cat([bits, ties[1:]]).int().view(torch.float32)
    out = torch.full((len(floats) + 1,), 7.0, dtype=dtype)
    cpu.kernel(f"simd_to_{str(dtype).removeprefix('torch.')}")(floats, out, len(floats))
    torch.testing.assert_close(out[:-1], floats.to(dtype), rtol=0, atol=0, equal_nan=True)
    assert out[-1] == 7


def test_the_variable_forces_an_instruction_set(isa):
    code = "from puffer_train.backend import cpu; print(cpu.kernel('simd_lanes')())"
    assert int(python(code, PUFFER_CPU_ISA=isa).stdout) == LANES[isa]
    assert cpu.kernel("simd_lanes")() == LANES[isa]


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("PUFFER_CPU_ISA", "avx1024")
    cpu._chosen_isa.cache_clear()
    with pytest.raises(UsageError, match=f"is 'avx1024'.*{cpu.supported_isas()[-1]}"):
        cpu.kernel("simd_lanes")


def test_a_kernel_refuses_the_wrong_number_or_kind_of_arguments():
    kernel, array = cpu.kernel("simd_to_bfloat16"), np.zeros(4, np.float32)
    with pytest.raises(TypeError, match="takes 3 arguments, not 2"):
        kernel(array, array)
    for arguments, place in [
        ((array, 1.5, 1), 1),
        ((array, array, 1.5), 2),
        ((array[::2], array, 1), 0),
    ]:
        with pytest.raises(TypeError, match=f"argument {place}"):
            kernel(*arguments)


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    cpu.set_threads(3)
    yield
    cpu.set_threads(before)


@pytest.mark.parametrize("scope", [nullcontext, cpu.apart_from_torch])
def test_loops_from_two_python_threads_at_once_each_cover_every_tile(three_threads, scope):
    numbers, results = np.arange(20_001, dtype=np.float32) % 1000 + 1, []

    def work():
        for _ in range(20):
            out = np.zeros(len(numbers), np.float16)
            with scope():
                cpu.kernel("simd_to_float16")(numbers, out, len(numbers))
                results.append((cpu.thread_count(), int((out != numbers).sum())))

    callers = [threading.Thread(target=work) for _ in range(2)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert results == [(3, 0)] * 40


def test_torch_has_one_thread_while_the_kernels_are_apart_and_all_afterwards(three_threads):
    with pytest.raises(KeyError), cpu.apart_from_torch():
        with cpu.apart_from_torch():
            pass
        assert (torch.get_num_threads(), cpu.thread_count()) == (1, 3)
        raise KeyError
    assert (torch.get_num_threads(), cpu.thread_count()) == (3, 3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_threads_sleep_and_spare_ones_end():
    code = """
import threading, time, psutil
from puffer_train.backend import cpu, quotas
def helpers():
    try:
        tasks = {thread.id for thread in psutil.Process().threads()} - before
        lines = [open(f"/proc/self/task/{task}/stat").read() for task in tasks]
        return "".join(line.rpartition(")")[2][1] for line in lines)
    except (OSError, psutil.Error):
        return None
threading.Thread().start()  # a sanitiser starts a thread of its own with the first
before = {thread.id for thread in psutil.Process().threads()}
for count in (5, 3):
    cpu.set_threads(count)
    cpu.kernel("simd_to_float16")(bytearray(40_000), bytearray(20_000), 10_000)
    deadline = time.monotonic() + 10
    while helpers() != "S" * (count - 1) and time.monotonic() < deadline:
        time.sleep(0.01)
    print(helpers())
"""
    assert python(code).stdout.split() == ["SSSS", "SS"]


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/not/mounted", {"cpu.max": "300000 100000"}, 3),
        (
            "5:memory:/x\n4:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "50000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, float("inf")),
    ],
)
def test_the_quota_is_that_of_the_tightest_control_group(tmp_path, membership, files, cores):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert quotas.cpu_quota(tmp_path, tmp_path / "membership") == cores


@pytest.mark.parametrize(
    ("affinity", "quota", "asked", "threads"),
    [(6, 99, "", 6), (6, 2.5, "", 2), (6, 0.5, "", 1), (6, 99, "3", 3), (6, 99, "many", 6)],
)
def test_default_threads_respect_affinity_and_quota(monkeypatch, affinity, quota, asked, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)), raising=False)
    monkeypatch.setattr(quotas, "cpu_quota", lambda: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert cpu.default_threads() == threads


@pytest.fixture
def project(tmp_path):
    """The build script, with two small sources in place of the real ones."""
    modules = ("core/errors", "core/lazy_torch", "core/schema", "backend/cpu", "backend/quotas")
    for name in ("setup.py", *(f"puffer_train/{module}.py" for module in modules)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "puffer_train/__init__.py").touch()
    (tmp_path / "setup.cfg").write_text("[options]\npackages = puffer_train\n")
    (tmp_path / "csrc/cpu").mkdir(parents=True)
    (tmp_path / "csrc/number.h").write_text("constexpr int kNumber = 1;\n")
    (tmp_path / "csrc/cpu/a.cpp").write_text('#include "number.h"\nint a() { return kNumber; }\n')
    (tmp_path / "csrc/cpu/b.cpp").write_text("int b() { return 0; }\n")
    return tmp_path


BUILD = ["setup.py", "-q", "build_ext", "--inplace"]


def test_a_changed_header_rebuilds_only_what_includes_it(project):
    def build():
        assert python(BUILD, project, PUFFER_WERROR="1").returncode == 0
        made = [*project.glob("build/**/*.o"), *project.glob("puffer_train/*.so")]
        return {path.name.split(".")[0]: path.stat().st_mtime_ns for path in made}

    before = build()
    (project / "csrc/number.h").write_text("constexpr int kNumber = 2;\n")
    assert {name for name, time in build().items() if time != before[name]} == {"a", "_native"}


@pytest.mark.skipif(cpu.isa() == "baseline", reason="needs a second instruction set")
def test_a_native_build_has_only_the_instruction_sets_in_use(project):
    for name in ("cpu/module.cpp", "cpu/kernel.h", "portable.h"):
        shutil.copy(ROOT / "csrc" / name, project / "csrc" / name)
    (project / "csrc/cpu/kernels").mkdir()
    (project / "csrc/cpu/kernels/which.cpp").write_text(
        '#include "cpu/kernel.h"\nstatic int which() { return int(pt::Isa::PT_ISA); }\n'
        'PT_KERNEL("which", which);'
    )
    older = project / f"puffer_train/_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    older.write_text("would be imported first")

    def built(forced):
        build = python(BUILD, project, PUFFER_BUILD_NATIVE="1", PUFFER_CPU_ISA=forced)
        assert re.search(r"Compiled (\d) of \1 files", build.stderr)
        code = "from puffer_train.backend import cpu\n"
        code += "print(*(cpu.ISAS[cpu._kernels(x)['which']()] for x in cpu.supported_isas()))"
        return python(["-S", "-c", code], project).stdout.split()

    assert built("") == [cpu.supported_isas()[-1]]
    assert built("baseline") == ["baseline", cpu.supported_isas()[-1]]


def test_without_a_compiler_the_build_goes_on_and_the_package_says_why(project):
    assert python(BUILD, project, CXX="no-such-compiler", PUFFER_WERROR="1").returncode == 1
    assert python(BUILD, project, CXX="no-such-compiler", PUFFER_WERROR="").returncode == 0
    code = "from puffer_train.backend import cpu; print(cpu.unavailable())"
    assert "'no-such-compiler' cannot be run" in python(["-S", "-c", code], project).stdout
