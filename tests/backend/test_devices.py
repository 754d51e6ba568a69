"""A driver or a GPU that falls short is named, and the run goes on where it can."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch
from small_runs import small

import puffer_train as pt
from puffer_train import ops
from puffer_train.backend import cuda, driver, memory, nvrtc
from puffer_train.backend.devices import choose_device, synchronize
from puffer_train.backend.gpu_array import Allocation
from puffer_train.core import lazy_torch
from puffer_train.core.device import CPU, Device
from puffer_train.core.errors import RunError, UsageError

GPU = Device("cuda:0")
OBSTACLES = {"rocm": "ROCm", "old": "this one has 7.5", "no bindings": "cuda-bindings==12.*"}
OUT_OF_MEMORY, MISMATCH = 2, 803


class StandInDriver:
    """libcuda with one GPU. A function fails with the status that `statuses` has for it."""

    def __init__(self):
        self.statuses, self.results = {}, {"cuDriverGetVersion": 13_000, "cuDeviceGetCount": 1}

    def cuGetErrorName(self, status, name):
        name._obj.value = {MISMATCH: b"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"}.get(status)

    def __getattr__(self, function):
        def call(first=None, *others):
            if function in self.results:
                first._obj.value = self.results[function]
            return self.statuses.get(function, 0)

        return call


def built_for(monkeypatch, cuda=None, hip=None):
    monkeypatch.setattr(lazy_torch, "build", lambda: lazy_torch.Build(cuda, hip))


@pytest.fixture
def h100(monkeypatch):
    library = StandInDriver()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(driver, "_library", lambda: library)
    monkeypatch.setattr(lazy_torch, "on_gpu", lambda: None)
    monkeypatch.setattr(cuda, "card", lambda device: cuda.Card(90, 132, 227 * 1024))
    built_for(monkeypatch, cuda="13.0")
    for module, name in [(driver, "count"), (driver, "context"), (nvrtc, "unavailable")]:
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    return library


@pytest.fixture(params=OBSTACLES)
def cause(request, h100, monkeypatch):
    """Takes the kernels away in one way, and gives the words that must tell of it."""
    if request.param == "rocm":
        built_for(monkeypatch, hip="6.3")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    elif request.param == "old":
        monkeypatch.setattr(cuda, "card", lambda device: cuda.Card(75, 40, 64 * 1024))
    else:
        built_for(monkeypatch, cuda="12.6")
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
        monkeypatch.setattr(nvrtc, "_facts", nvrtc._facts.__wrapped__)
    return OBSTACLES[request.param]


@pytest.mark.parametrize(
    ("fault", "words", "surprising"),
    [
        ("missing", "driver did not load.*Install it", False),
        ("old", r"too old: it runs CUDA 12\.4.* are for 13\.0\. Update", True),
        ("mismatched", r"does not start \(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH\)", True),
        ("no GPU", "finds no GPU", False),
        ("CPU torch", "PyTorch has no CUDA support", True),
    ],
)
def test_a_driver_that_cannot_be_used_is_named(h100, monkeypatch, caplog, fault, words, surprising):
    if fault == "missing":
        monkeypatch.setattr(driver, "_library", lambda: ctypes.CDLL("libcuda.so.absent"))
    elif fault == "old":
        h100.results["cuDriverGetVersion"] = 12_040
    elif fault == "CPU torch":
        built_for(monkeypatch)
    else:
        h100.statuses["cuInit"] = MISMATCH if fault == "mismatched" else driver.NO_DEVICE
    with pytest.raises(UsageError, match=words):
        choose_device("cuda")
    assert choose_device("auto") == CPU
    assert ("Running on the CPU" in caplog.text) == surprising


def test_a_gpu_that_others_have_filled_is_told_apart_from_a_run_that_is_too_large(h100):
    h100.statuses["cuMemAlloc_v2"] = OUT_OF_MEMORY
    too_large = r"more memory than cuda:0 has free.*1,000 bytes.*Lower train\.minibatch_size"
    with pytest.raises(UsageError, match=too_large), memory.explained(GPU, UsageError):
        Allocation(1000, GPU)
    h100.statuses["cuDevicePrimaryCtxRetain"] = OUT_OF_MEMORY
    with pytest.raises(RunError, match="other programs hold it all"):
        synchronize(GPU)


@pytest.mark.gpu
def test_a_rollout_larger_than_the_gpu_is_refused_with_the_keys_to_lower():
    config = small(base__device="cuda", vec__total_agents=2**20, train__horizon=2**10)
    with pytest.raises(UsageError, match=r"Lower .*vec\.total_agents or train\.horizon"):
        pt.Trainer(config, run_folder=False)


@pytest.mark.gpu
def test_a_hidden_gpu_is_not_found():
    command = [sys.executable, "-m", "puffer_train", "train", "cartpole", "--device=cuda"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert done.returncode == 2 and "finds no GPU" in done.stderr


def test_a_gpu_with_kernels_is_chosen_without_a_note(h100, caplog):
    assert choose_device("auto", native_game=True) == GPU
    assert not caplog.text


def test_without_kernels_a_native_game_moves_to_the_cpu_with_a_note(cause, caplog):
    assert choose_device("auto", native_game=True) == CPU
    assert cause in caplog.text


def test_without_kernels_a_native_game_is_refused_the_gpu_that_was_asked_for(cause):
    with pytest.raises(UsageError, match="--device cpu") as refusal:
        choose_device("cuda", native_game=True)
    assert cause in str(refusal.value)


def test_without_kernels_a_python_environment_keeps_the_gpu_and_a_launch_says_why(cause):
    assert choose_device("auto") == GPU
    with pytest.raises(UsageError) as refusal:
        cuda.Module(nvrtc.Source("sum_rows.cu")).launch("sum_rows", GPU, 1, 1)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("architecture", "known", "target"),
    [
        (103, [80, 90, 100, 101, 120], 100),
        (110, [80, 90, 100, 101, 120], 100),
        (121, [80, 90, 100, 101, 120], 120),
        (120, [80, 89, 90], 90),
    ],
)
def test_a_gpu_that_nvrtc_does_not_know_gets_ptx_of_the_newest_before_it(
    monkeypatch, architecture, known, target
):
    if target not in nvrtc.known_architectures():
        pytest.skip("this NVRTC is too old to pose as that one")
    monkeypatch.setattr(nvrtc, "known_architectures", lambda: known)
    code = nvrtc.compiled(nvrtc.Source("sum_rows.cu"), architecture)
    assert f"\n.target sm_{target}\n".encode() in code
    assert b".entry sum_rows" in code and code.endswith(b"\0")


@pytest.mark.gpu
def test_ptx_for_an_older_gpu_runs_on_this_one(monkeypatch):
    if cuda.card(GPU).architecture == 80:
        pytest.skip("there is no older architecture with kernels")
    loaded, compiled = [], nvrtc.compiled
    monkeypatch.setattr(nvrtc, "known_architectures", lambda: [80])
    monkeypatch.setattr(nvrtc, "compiled", lambda *x: loaded.append(compiled(*x)) or loaded[-1])
    monkeypatch.setattr(cuda, "_module", cuda.Module)  # none that an earlier test loaded
    x = torch.randn(33, 100, device=GPU)
    found = ops.rmsnorm(x, None, 1e-5)
    assert len(loaded) == 1 and b"\n.target sm_80\n" in loaded[0]
    torch.testing.assert_close(found, torch.nn.functional.rms_norm(x, (100,), eps=1e-5))
