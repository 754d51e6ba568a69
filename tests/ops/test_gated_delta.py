import math

import pytest
import torch
from operator_checks import (
    BF16,
    F32,
    TOLERANCE,
    Backend,
    assert_matches_float64,
    assert_near,
    exact,
)

from puffer_train import ops


def inputs_of(backend, batch, steps, heads, dims, dtype=F32, layout="dense"):
    def normal(*shape, **options):
        return backend.normal(batch, steps, *shape, dtype=dtype, layout=layout, **options)

    return {
        "A_log": backend.normal(heads[1], mean=-2, scale=0.5, layout=layout),
        "dt_bias": backend.normal(heads[1], layout=layout),
        "q": normal(heads[0], dims[0]),
        "k": normal(heads[0], dims[0], scale=0.3),
        "v": normal(heads[1], dims[1]),
        "a": normal(heads[1]),
        "b": normal(heads[1]),
    }


def assert_update_matches_float64(inputs, dtype=F32):
    wide = {name: exact(x) for name, x in inputs.items()}
    before = inputs["state"].clone()
    out, expected = ops.gated_delta_update(**inputs), ops.reference.gated_delta_update(**wide)
    assert_near(out, expected, TOLERANCE[dtype])
    assert_near(inputs["state"], wide["state"], 1e-5)
    untouched = sorted(set(range(len(before))) - set(inputs["indices"].tolist()))
    assert torch.equal(inputs["state"][untouched], before[untouched])


def test_a_key_gives_back_the_value_last_stored_under_it():
    keys, values = torch.eye(4)[[0, 1, 0, 3, 3]], torch.randn(5, 6)
    queries = torch.eye(4)[[0, 0, 0, 1, 0]] * 3
    # No decay, until it halves the state at the last step; beta is 1.
    a = torch.tensor([-50.0, -50, -50, -50, 0]).view(1, 5, 1)
    parts = [x[None, :, None] for x in (queries, keys, values)]
    gates = (a, torch.full((1, 5, 1), 50.0))
    for library in (ops, ops.reference):
        pool = (torch.zeros(1, 1, 4, 6), torch.tensor([0]))
        out = library.gated_delta_update(torch.zeros(1), torch.zeros(1), *parts, *gates, *pool, 1.0)
        assert_near(out[0, :, 0], torch.stack([*values[[0, 0, 2, 1]], values[2] / 2]), 1e-5)


@pytest.mark.parametrize(
    ("steps", "heads", "dims", "dtype", "layout"),
    [
        (1, (2, 4), (128, 128), BF16, "dense"),
        (5, (2, 6), (13, 37), F32, "sliced"),
        (2, (1, 1), (13, 5), F32, "transposed"),
    ],
)
def test_the_update_matches_float64(backend, steps, heads, dims, dtype, layout):
    inputs = inputs_of(backend, 3, steps, heads, dims, dtype, layout)
    inputs["state"] = backend.normal(5, heads[1], *dims, layout=layout)
    inputs["indices"] = backend.place(torch.tensor([3, -1, 1]), layout)
    assert_update_matches_float64(inputs, dtype)


def test_packed_sequences_and_every_option_match_float64(backend):
    inputs = inputs_of(backend, 1, 12, (1, 2), (13, 5)) | {
        "state": backend.normal(6, 2, 13, 5),
        "indices": backend.place(torch.tensor([4, 2, -1, 0], dtype=torch.int32)),
        "cu_seqlens": backend.place(torch.tensor([0, 5, 5, 6, 12], dtype=torch.int32)),
        "scale": 0.7,
        "softplus_beta": 2.0,
        "softplus_threshold": 1.0,
        "use_qk_l2norm": False,
    }
    assert_update_matches_float64(inputs)


@pytest.mark.parametrize(
    ("steps", "heads", "dims", "dtype", "layout"),
    [
        (16, (2, 2), (32, 32), BF16, "dense"),
        (19, (2, 4), (13, 37), F32, "sliced"),
        (1, (1, 1), (13, 5), F32, "transposed"),
    ],
)
def test_the_scan_and_all_its_gradients_match_float64(backend, steps, heads, dims, dtype, layout):
    inputs = inputs_of(backend, 2, steps, heads, dims, dtype, layout)
    inputs["state"] = backend.normal(2, heads[1], *dims, layout=layout)
    reset = backend.flags(2, steps, chance=0.15 * (steps > 1), layout=layout)
    assert_matches_float64(
        "gated_delta_scan", inputs | {"reset": reset}, list(inputs), dtype, layout
    )


def test_a_reset_clears_whatever_the_state_held(backend):
    inputs = inputs_of(backend, 2, 3, (1, 1), (13, 5))
    state, reset = (
        backend.normal(2, 1, 13, 5),
        backend.place(torch.tensor([[True, False, False]] * 2)),
    )
    found = ops.gated_delta_scan(**inputs, state=state * math.nan, reset=reset)
    assert_near(found[0], ops.reference.gated_delta_scan(**inputs, state=state * 0)[0], 1e-5)


def test_errors_do_not_grow_over_4096_steps_from_a_zero_state(device):
    torch.manual_seed(0)
    backend = Backend(device.type)
    inputs = inputs_of(backend, 1, 4096, (1, 2), (8, 4))
    inputs["A_log"] -= 3
    inputs["state"] = backend.normal(1, 2, 8, 4) * 0
    assert_matches_float64("gated_delta_scan", inputs, list(inputs))
