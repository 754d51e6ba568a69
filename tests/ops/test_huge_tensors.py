"""Offsets beyond 2^31 elements: the last rows of a huge input give what they give alone."""

import pytest
import torch
from operator_checks import BF16, as_tuple

from puffer_train import ops

pytestmark = pytest.mark.parametrize(
    "place",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda:0", marks=pytest.mark.gpu)],
)


def huge(place, *row, dtype=BF16):
    """One row over and over, then three others, which all lie beyond element 2^31."""
    if place != "cpu" and torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of GPU memory")
    rows = torch.randn(4, *row, dtype=dtype, device=place)
    x = rows[0].expand(2**31 // rows[0].numel() + 4, *row).contiguous()
    x[-3:] = rows[1:]
    return x


@pytest.fixture(autouse=True)
def memory_given_back():
    yield
    torch.cuda.empty_cache()


def zeros(x, *shape, dtype=torch.float32):
    return x.new_zeros(len(x), *shape, dtype=dtype)


def ppo_loss(x):
    numbers, one = zeros(x, 1), torch.ones(4, device=x.device)
    rows = (x, numbers, numbers, numbers - 9, numbers + 2, numbers[:, 0] + 1, numbers, numbers)
    return ops.ppo_loss(*rows, one[:2], one, heads=[x.shape[-1]], valid_count=one[:1])[::-2]


CALLS = {
    "mingru_scan": ((16, 3 * 256), lambda x: ops.mingru_scan(x, zeros(x, 256))),
    "logcumsumexp": ((16, 256), ops.logcumsumexp),
    "rmsnorm": ((128,), lambda x: ops.rmsnorm(x, None, 1e-5)),
    "logp": ((50_257,), lambda x: ops.batch_invariant_logp(x, zeros(x, dtype=torch.int64))),
    "ppo_loss": ((1, 5000), ppo_loss),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients(place, name):
    row, call = CALLS[name]
    x = huge(place, *row)

    def last_rows(x):
        results = as_tuple(call(x.requires_grad_()))
        learned = next(result for result in results if result.requires_grad)
        return results[0][-3:], torch.autograd.grad(learned, x, learned.detach().sign())[0][-3:]

    for found, alone in zip(last_rows(x.detach()), last_rows(x[-3:].clone()), strict=True):
        assert torch.equal(found, alone) and alone.any()


def test_sampling(place):
    logits = huge(place, 5000)

    def draw(x):
        actions, offset = zeros(x, dtype=torch.int64), zeros(x[:1], dtype=torch.int64)
        first = len(logits) - len(x)
        ops.sample_logits(x, zeros(x), actions, zeros(x), zeros(x), 1, offset, first_row=first)
        return actions[-3:].tolist()

    assert draw(logits) == draw(logits[-3:].clone())


def test_a_pool_of_states(place):
    pool = huge(place, 2, 128, 128, dtype=torch.float32)
    vectors, gates = torch.randn(3, 1, 1, 2, 128).to(place), torch.randn(2, 1, 1, 2).to(place)
    inputs, alone = (*gates[:, 0, 0], *vectors, *gates), pool[-1:].clone()
    last = torch.tensor([len(pool) - 1], device=place)
    out = ops.gated_delta_update(*inputs, pool, last)
    assert torch.equal(out, ops.gated_delta_update(*inputs, alone, last * 0))
    assert torch.equal(pool[-1:], alone)
