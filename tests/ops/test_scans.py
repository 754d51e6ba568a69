import math

import pytest
import torch
from operator_checks import BF16, F32, assert_matches_float64, assert_near

from puffer_train import ops

# Whole vectors and chunks in one; in the others, sizes and strides that nothing divides.
CASES = [(BF16, 16, 64, "dense"), (F32, 19, 261, "sliced"), (F32, 3, 5, "transposed")]
cases = pytest.mark.parametrize(("dtype", "steps", "width", "layout"), CASES)


def mingru_inputs(backend, steps, width, dtype=F32, layout="dense", batch=3):
    return {
        "combined": backend.normal(batch, *steps, 3 * width, dtype=dtype, scale=2, layout=layout),
        "state": backend.normal(batch, width, layout=layout),
        "reset": backend.flags(batch, *steps, chance=0.2, layout=layout),
    }


def test_the_reference_gate_gives_the_values_worked_by_hand():
    combined = torch.tensor([[1.5, -math.log(3), 0.0, math.log(3), 0.0, -math.log(4)]])
    out, state = ops.reference.mingru_gate(torch.tensor([[1.0, 2.0]]), combined)
    assert state[0].tolist() == pytest.approx([1.5, 2 + 0.75 * (0.25 - 2)])
    assert out[0].tolist() == pytest.approx([0.75, 0.6875 / 5])


@cases
def test_mingru_scan_matches_float64(backend, dtype, steps, width, layout):
    inputs = mingru_inputs(backend, [steps], width, dtype, layout)
    assert_matches_float64("mingru_scan", inputs, ["combined", "state"], dtype, layout)


@pytest.mark.parametrize(("dtype", "width", "layout"), [(BF16, 64, "dense"), (F32, 13, "sliced")])
def test_mingru_gate_matches_float64(backend, dtype, width, layout):
    inputs = mingru_inputs(backend, [], width, dtype, layout, batch=37)
    assert_matches_float64("mingru_gate", inputs, ["combined", "state"], dtype, layout)


@pytest.mark.parametrize("used", [[0], [1]])
def test_a_gradient_flows_back_from_either_result_alone(backend, used):
    inputs = mingru_inputs(backend, [11], 7) | {"reset": None}
    assert_matches_float64("mingru_scan", inputs, ["combined", "state"], used=used)


def test_the_scan_is_so_many_calls_of_the_gate(backend):
    combined, state, reset = mingru_inputs(backend, [11], 7).values()
    out, final = ops.mingru_scan(combined, state, reset)
    for step in range(11):
        one, state = ops.mingru_gate(state, combined[:, step], reset[:, step])
        assert_near(one, out[:, step], 1e-6)
    assert_near(state, final, 1e-6)


def test_nothing_crosses_a_reset(backend):
    combined, state, reset = mingru_inputs(backend, [11], 7).values()
    reset.fill_(False)[:, 5] = True
    out, _ = ops.mingru_scan(combined.requires_grad_(), state.requires_grad_(), reset)
    out[:, 5:].sum().backward()
    assert not combined.grad[:, :5].any() and not state.grad.any()
    assert combined.grad[:, 5].all()
    assert torch.equal(ops.mingru_scan(combined, state * torch.nan, reset)[0][:, 5:], out[:, 5:])


def test_a_scan_of_no_steps_keeps_the_state(backend):
    combined, state, reset = mingru_inputs(backend, [0], 7).values()
    out, final = ops.mingru_scan(combined, state, reset)
    assert out.shape == (3, 0, 7) and torch.equal(final, state)


@cases
def test_fused_scan_matches_float64(backend, dtype, steps, width, layout):
    def normal(length, **options):
        return backend.normal(3, length, width, dtype=dtype, layout=layout, **options)

    inputs = {
        "log_coeffs": normal(steps, mean=-1, scale=0.5),
        "log_values": normal(steps),
        "state": normal(1),
    }
    assert_matches_float64("fused_scan", inputs, list(inputs), dtype, layout)


@cases
def test_logcumsumexp_matches_float64(backend, dtype, steps, width, layout):
    x = backend.normal(3, steps, width, dtype=dtype, scale=5, layout=layout)
    assert_matches_float64("logcumsumexp", {"x": x}, ["x"], dtype, layout)


@pytest.mark.parametrize(("dtype", "width", "layout"), [(BF16, 64, "dense"), (F32, 13, "sliced")])
def test_log_coeffs_and_values_match_float64(backend, dtype, width, layout):
    inputs = {
        name: backend.normal(3, 5, width, dtype=dtype, scale=3, layout=layout)
        for name in ("gate", "hidden")
    }
    assert_matches_float64("log_coeffs_and_values", inputs, list(inputs), dtype, layout)


def test_log_coeffs_and_values_are_right_at_plus_and_minus_100(backend):
    gate, hidden = backend.place(torch.cartesian_prod(*[torch.tensor([-100.0, 0, 100])] * 2)).T
    inputs = {"gate": gate, "hidden": hidden}
    assert_matches_float64("log_coeffs_and_values", inputs, list(inputs))


def test_the_log_space_operators_compose_to_mingru(backend):
    combined, state, _ = mingru_inputs(backend, [11], 7).values()
    hidden, gate, proj = combined.chunk(3, dim=-1)
    states, _ = ops.fused_scan(*ops.log_coeffs_and_values(gate, hidden), state[:, None])
    assert_near(states * proj.sigmoid(), ops.reference.mingru_scan(combined, state)[0], 1e-5)


def test_errors_do_not_grow_over_4096_steps_from_a_zero_state(backend):
    combined, state, _ = mingru_inputs(backend, [4097], 3, batch=1).values()
    combined[..., 3:6] -= 7  # a memory of hundreds of steps
    inputs = {"combined": combined, "state": state * 0}
    assert_matches_float64("mingru_scan", inputs, list(inputs))
    coeffs, values = ops.reference.log_coeffs_and_values(combined[..., 3:6], combined[..., :3])
    inputs = {"log_coeffs": coeffs, "log_values": values, "state": state[:, None] * 0}
    assert_matches_float64("fused_scan", inputs, list(inputs))
    assert_matches_float64("logcumsumexp", {"x": combined + 50}, ["x"])


def test_logcumsumexp_takes_infinities(backend):
    x = backend.place(
        torch.tensor([-math.inf, -math.inf, 2, -math.inf, 2, math.inf, 1, math.inf, 0])
    )
    expected = [-math.inf, -math.inf, 2, 2, 2 + math.log(2), *[math.inf] * 4]
    assert ops.logcumsumexp(x.view(1, -1, 1)).flatten().tolist() == pytest.approx(expected)
