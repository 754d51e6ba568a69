"""MinGRU as its paper writes it, in logarithms."""

from typing import Any

from torch import Tensor

from puffer_train.ops.library import FLOATS, define, expect, leading, or_reference, with_gradient
from puffer_train.ops.mingru import new_saved, run_scan


@or_reference
def log_coeffs_and_values(gate: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """log(1 - sigmoid(gate)) and log sigmoid(gate) + log candidate(hidden), element by element."""
    log_coeffs, log_values = _gates(gate, hidden)
    return log_coeffs, log_values


@or_reference
def fused_scan(log_coeffs: Tensor, log_values: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """h = exp(log_coeff) * h + exp(log_value) along T, for inputs of (B, T, H).

    Gives every h, and the last as the next `state` (B, 1, H). The state is no logarithm.
    """
    out, final, _ = _scan(log_coeffs, log_values, state)
    return out, final


@or_reference
def logcumsumexp(x: Tensor) -> Tensor:
    """`torch.logcumsumexp(x, 1)` for `x` of (B, T, H)."""
    out: Tensor = _sums(x)[0]
    return out


def _two_like(first: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return first.new_empty(first.shape), first.new_empty(first.shape)


def _gates_results(gate: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    leading("gate", gate if gate.dim() else gate[None], "..., H", FLOATS)
    expect("hidden", hidden, gate.shape, (gate.dtype,), gate.device)
    return _two_like(gate)


def _run_elementwise(*tensors: Tensor) -> None:
    """The inputs, the outputs and, backward, the inputs' gradients, as one step of a scan."""
    if count := tensors[0].numel():
        width = count if all(x.is_contiguous() for x in tensors) else tensors[0].shape[-1]
        gate, hidden, first, second, *gradients = [x.reshape(-1, width) for x in tensors]
        padded = (*gradients, None, None, None)[:3]
        shape = (count // width, 1, width)
        run_scan("LogGatesCell", shape, (gate, hidden), (first, second), gradients=padded)


def _run_gates(gate: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    results = _gates_results(gate, hidden)
    _run_elementwise(gate, hidden, *results)
    return results


def _run_gates_backward(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    gradients = _two_like(*tensors)
    _run_elementwise(*tensors, *gradients)
    return gradients


def _keep_gates(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _gates_gradient(ctx: Any, *upstream: Tensor | None) -> Any:
    gate, hidden = ctx.saved_tensors
    filled = [gate.new_zeros(gate.shape) if part is None else part for part in upstream]
    return _gates_backward(gate, hidden, *filled)


def _scan_results(log_coeffs: Tensor, log_values: Tensor, state: Tensor) -> tuple[Tensor, ...]:
    shape = batch, _, width = leading("log_coeffs", log_coeffs, "B, T, H", FLOATS)
    expect("log_values", log_values, shape, (log_coeffs.dtype,), log_coeffs.device)
    expect("state", state, (batch, 1, width), FLOATS, log_coeffs.device)
    return log_coeffs.new_empty(shape), state.new_empty(state.shape), new_saved(state, shape)


def _run_scan(log_coeffs: Tensor, log_values: Tensor, state: Tensor) -> tuple[Tensor, ...]:
    out, final, saved = _scan_results(log_coeffs, log_values, state)
    final = final.float()
    run_scan(
        "LinearCell",
        out.shape,
        (log_coeffs, log_values),
        (out, None),
        state=state.float(),
        final_state=final,
        saved=saved,
    )
    return out, final.to(state.dtype), saved


def _scan_gradients(
    log_coeffs: Tensor, log_values: Tensor, state: Tensor, *_: Tensor | None
) -> tuple[Tensor, ...]:
    return *_two_like(log_coeffs), state.new_empty(state.shape)


def _run_scan_backward(
    log_coeffs: Tensor,
    log_values: Tensor,
    state: Tensor,
    saved: Tensor,
    out_gradient: Tensor | None,
    final_gradient: Tensor | None,
) -> tuple[Tensor, ...]:
    wide_state = state.float()
    gradients = _scan_gradients(log_coeffs, log_values, wide_state)
    run_scan(
        "LinearCell",
        log_coeffs.shape,
        (log_coeffs, log_values),
        (log_coeffs.new_zeros(log_coeffs.shape) if out_gradient is None else out_gradient, None),
        state=wide_state,
        final_state=None if final_gradient is None else final_gradient.float(),
        saved=saved,
        gradients=gradients,
    )
    return *gradients[:2], gradients[2].to(state.dtype)


def _keep_with_saved(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.mark_non_differentiable(output[-1])
    ctx.save_for_backward(*inputs, output[-1])


def _sums_results(x: Tensor) -> tuple[Tensor, Tensor]:
    shape = leading("x", x, "B, T, H", FLOATS)
    return x.new_empty(shape), new_saved(x, shape, states=2)


def _run_sums(x: Tensor) -> tuple[Tensor, Tensor]:
    out, saved = _sums_results(x)
    run_scan("LogSumCell", x.shape, (x, None), (out, None), saved=saved)
    return out, saved


def _run_sums_backward(x: Tensor, saved: Tensor, out_gradient: Tensor) -> Tensor:
    gradient = x.new_empty(x.shape)
    wanted = (gradient, None, None)
    run_scan("LogSumCell", x.shape, (x, None), (out_gradient, None), saved=saved, gradients=wanted)
    return gradient


_gates = define(
    "log_coeffs_and_values(Tensor gate, Tensor hidden) -> (Tensor, Tensor)",
    _run_gates,
    _gates_results,
)
_gates_backward = define(
    "_log_coeffs_and_values_backward(Tensor gate, Tensor hidden, Tensor coeffs_gradient,"
    " Tensor values_gradient) -> (Tensor, Tensor)",
    _run_gates_backward,
    _two_like,
)
_scan = define(
    "fused_scan(Tensor log_coeffs, Tensor log_values, Tensor state) -> (Tensor, Tensor, Tensor)",
    _run_scan,
    _scan_results,
)
_scan_backward = define(
    "_fused_scan_backward(Tensor log_coeffs, Tensor log_values, Tensor state, Tensor saved,"
    " Tensor? out_gradient, Tensor? final_gradient) -> (Tensor, Tensor, Tensor)",
    _run_scan_backward,
    _scan_gradients,
)
_sums = define("logcumsumexp(Tensor x) -> (Tensor, Tensor)", _run_sums, _sums_results)
_sums_backward = define(
    "_logcumsumexp_backward(Tensor x, Tensor saved, Tensor out_gradient) -> Tensor",
    _run_sums_backward,
    lambda x, *_: x.new_empty(x.shape),
)
with_gradient(_gates, _keep_gates, _gates_gradient)
with_gradient(
    _scan,
    _keep_with_saved,
    lambda ctx, out, final, _: _scan_backward(*ctx.saved_tensors, out, final),
)
with_gradient(_sums, _keep_with_saved, lambda ctx, out, _: _sums_backward(*ctx.saved_tensors, out))
