import math

import pytest
import torch
from operator_checks import BF16, F16, F32, assert_matches_float64, assert_near

from puffer_train import ops


def with_gradient(logits, targets, upstream, **options):
    logits = logits.detach().requires_grad_()
    result = ops.batch_invariant_logp(logits, targets, **options)
    return result, torch.autograd.grad(result, logits, upstream)[0]


def test_the_reference_is_minus_pytorchs_cross_entropy():
    logits, targets = torch.randn(4, 9, dtype=torch.float64), torch.tensor([8, -100, 0, 3])
    expected = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    assert_near(ops.reference.batch_invariant_logp(logits, targets), expected, 1e-12)


@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((5, 50_257), BF16, "dense"),
        ((2, 3, 50_257), F32, "sliced"),
        ((2, 3, 2, 77), F16, "sliced"),
        ((9, 77), F32, "transposed"),
        ((3,), F32, "dense"),
    ],
)
def test_results_and_gradients_match_float64(backend, shape, dtype, layout):
    logits = backend.normal(*shape, dtype=dtype, scale=3, mean=100, layout=layout)
    targets = torch.randint(1, shape[-1], shape[:-1])
    logits[..., 0] = -math.inf
    if targets.dim():
        targets.view(-1)[:2] = torch.tensor([-100, shape[-1] - 1])
    inputs = {"logits": logits, "target_ids": backend.place(targets, layout)}
    (result,) = assert_matches_float64("batch_invariant_logp", inputs, ["logits"], dtype, layout)
    assert_near(
        result, ops.reference.batch_invariant_logp(logits.double(), inputs["target_ids"]), 1e-5
    )


@pytest.mark.parametrize(("vocabulary", "dtype"), [(50_257, BF16), (128_256, BF16), (50_257, F32)])
def test_a_row_has_the_same_bits_in_any_batch(backend, vocabulary, dtype):
    row, upstream = backend.normal(1, vocabulary, dtype=dtype, scale=4), backend.normal(1)
    target = backend.place(torch.tensor([vocabulary - 2]))
    alone = with_gradient(row, target, upstream)
    for rows in {"emulated": [3], "cpu": [2, 9], "cuda": [2, 9, 4096]}[backend.name]:
        storage = torch.randn(rows * vocabulary + 1, dtype=dtype, device=backend.device)
        for batch in (
            storage[:-1].view(rows, -1),
            storage[1:].view(rows, -1),
            storage[1:].view(-1, rows).T,
        ):
            places = [0, rows - 1, *range(2, rows, 3 if rows < 100 else 511)]
            batch[places] = row
            together = with_gradient(batch, target.expand(rows), upstream.expand(rows))
            for one, many in zip(alone, together, strict=True):
                assert (many[places] == one).all()


def test_an_ignored_row_gives_zero_whatever_it_holds(backend):
    logits = backend.normal(2, 77)
    logits[0] = math.nan
    targets = backend.place(torch.tensor([7, 3]))
    result, gradient = with_gradient(logits, targets, backend.normal(2), ignore_index=7)
    assert result[0] == 0 and not gradient[0].any() and gradient[1].isfinite().all()


@pytest.mark.parametrize("target", [77, -1, 2**40, -(2**63)])
def test_a_target_out_of_range_is_refused_or_gives_nan(backend, target):
    logits, targets = backend.normal(2, 77), backend.place(torch.tensor([3, target]))
    with pytest.raises(ValueError, match=f"target_ids holds {target}"):
        ops.batch_invariant_logp(logits, targets)
    result, gradient = with_gradient(logits, targets, backend.normal(2), validate=False)
    assert result.isnan().tolist() == [False, True] and not gradient[1].any()


@pytest.mark.gpu
def test_a_slice_of_the_logits_needs_no_memory_but_its_gradient():
    logits = torch.randn(4, 65, 50_257, dtype=BF16, device="cuda")[:, :-1]
    targets, upstream = torch.randint(50_257, (4, 64)).cuda(), torch.randn(4, 64).cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with_gradient(logits, targets, upstream)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * 2 * logits.numel()
