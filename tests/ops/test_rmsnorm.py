import pytest
import torch
from operator_checks import BF16, F32, assert_matches_float64, assert_near

from puffer_train import ops
from puffer_train.ops import norm


def test_the_reference_is_pytorchs_rms_norm():
    x, weight = torch.randn(5, 9, dtype=torch.float64), torch.randn(9, dtype=torch.float64)
    expected = torch.nn.functional.rms_norm(x, [9], weight, 0.1)
    assert_near(ops.reference.rmsnorm(x, weight, 0.1), expected, 1e-12)


@pytest.mark.parametrize(
    ("shape", "dtype", "weight_type", "layout"),
    [
        ((7, 19, 128), BF16, F32, "dense"),
        ((67, 37), F32, F32, "sliced"),
        ((3, 5, 64), F32, None, "transposed"),
        ((5, 520), BF16, BF16, "sliced"),
        ((7, 1031), F32, F32, "dense"),
    ],
)
def test_both_gradients_match_float64(backend, monkeypatch, shape, dtype, weight_type, layout):
    monkeypatch.setattr(norm, "GPU_PARTS", 3)  # so that a block goes round its loop
    inputs = {"x": backend.normal(*shape, dtype=dtype, layout=layout), "weight": None, "eps": 0.01}
    if weight_type:
        inputs["weight"] = backend.normal(shape[-1], dtype=weight_type, layout=layout)
    assert_matches_float64(
        "rmsnorm", inputs, ["x", "weight"][: 1 + bool(weight_type)], dtype, layout
    )


def test_the_weights_gradient_sums_many_rows(backend):
    x = backend.normal(backend.size(40_001, 601), 37)
    inputs = {"x": x, "weight": backend.normal(37), "eps": 1e-5}
    assert_matches_float64("rmsnorm", inputs, ["x", "weight"])


def test_no_rows_give_the_weight_a_zero_gradient(backend):
    weight = backend.normal(4).requires_grad_()
    ops.rmsnorm(backend.normal(0, 4), weight, 1e-5).sum().backward()
    assert weight.grad.tolist() == [0, 0, 0, 0]
