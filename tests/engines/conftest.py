import emulator
import pytest
import torch
from gpu_engines import Where

from puffer_train.backend import cuda, nvrtc
from puffer_train.core.device import CPU, Device

AMPERE = {"architecture": 86, "shared_bytes": 101_376}


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    torch.manual_seed(0)
    place, _, ampere = request.param.partition("-")
    if place == "emulated":
        emulator.install(monkeypatch, emulator.CARD._replace(**AMPERE if ampere else {}))
        yield Where(CPU)
        return
    device = Device("cuda:0")
    if ampere:  # the driver finishes that card's PTX for this one
        card = cuda.card(device)._replace(**AMPERE)
        monkeypatch.setattr(cuda, "card", lambda device: card)
        monkeypatch.setattr(nvrtc, "_target", lambda architecture: "compute_80")
        cuda._module.cache_clear()
    yield Where(device)
    if ampere:
        cuda._module.cache_clear()
