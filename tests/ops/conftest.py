import math

import pytest
import torch
from operator_checks import Backend

from puffer_train.ops import kernels

GUARD = 64


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    """Each form of the kernels. All that they allocate is poisoned, and fenced on both sides."""
    if request.param == "emulated":
        request.getfixturevalue("emulated_cuda")
        monkeypatch.setattr(kernels, "uses_cuda", lambda tensor: True)
    blocks = []

    def poisoned(self, *size, dtype=None):
        shape = size if isinstance(size[0], int) else tuple(size[0])
        block = self.new_full((math.prod(shape) + 2 * GUARD,), math.nan, dtype=dtype)
        blocks.append(block)
        return block[GUARD:-GUARD].view(shape).detach()

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    torch.manual_seed(0)
    yield Backend(request.param)
    for block in blocks:
        assert block[:GUARD].isnan().all() and block[-GUARD:].isnan().all(), "a stray write"
