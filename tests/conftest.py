import signal

import emulator
import pytest
import torch

from puffer_train.collect.choice import fused_gpu_engine
from puffer_train.core.device import Device
from puffer_train.engines import fused_cpu
from puffer_train.engines.layered import engine as layered


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device, and torch sees none"))


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu, id="cuda")])
def device(request):
    return Device(request.param)


@pytest.fixture
def emulated_cuda(monkeypatch):
    """CUDA kernels run on CPU arrays."""
    emulator.install(monkeypatch)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request, monkeypatch):
    """The `base.device` of a whole run on the CUDA kernels."""
    if request.param == "cuda":
        return "cuda"
    emulator.install(monkeypatch)
    monkeypatch.setattr(fused_cpu, "FusedCpuEngine", lambda *parts: fused_gpu_engine(*parts[:2]))
    monkeypatch.setattr(fused_cpu, "unsupported", lambda own: layered.unsupported(own, "bfloat16"))
    return "cpu"
