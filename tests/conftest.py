import signal

import emulator
import pytest
import torch

from puffer_train.core.device import Device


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
