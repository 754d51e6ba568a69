"""A GPU that the kernels cannot run on, or that NVRTC does not know, still trains."""

import sys

import pytest
import torch

from puffer_train import ops
from puffer_train.backend import cuda, nvrtc
from puffer_train.backend.devices import choose_device
from puffer_train.core.errors import UsageError

GPU = torch.device("cuda", 0)
OBSTACLES = {"rocm": "ROCm", "old": "this one has 7.5", "no bindings": "cuda-bindings==12.*"}


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(cuda, "card", lambda device: cuda.Card(90, 132, 227 * 1024))
    nvrtc.unavailable.cache_clear()
    yield
    nvrtc.unavailable.cache_clear()


@pytest.fixture(params=OBSTACLES)
def cause(request, h100, monkeypatch):
    """Takes the kernels away in one way, and gives the words that must tell of it."""
    if request.param == "rocm":
        monkeypatch.setattr(torch.version, "hip", "6.3")
    elif request.param == "old":
        monkeypatch.setattr(cuda, "card", lambda device: cuda.Card(75, 40, 64 * 1024))
    else:
        monkeypatch.setattr(torch.version, "cuda", "12.6")
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    return OBSTACLES[request.param]


def test_a_gpu_with_kernels_is_chosen_without_a_note(h100, caplog):
    assert choose_device("auto", native_game=True) == GPU
    assert not caplog.text


def test_without_kernels_a_native_game_moves_to_the_cpu_with_a_note(cause, caplog):
    assert choose_device("auto", native_game=True) == torch.device("cpu")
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
