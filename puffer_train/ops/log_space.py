"""MinGRU as its paper writes it, in logarithms."""

from typing import Any

from torch import Tensor

from puffer_train.ops import reference
from puffer_train.ops.checks import FLOATS, expect, leading
from puffer_train.ops.kernels import blank
from puffer_train.ops.library import define, or_reference
from puffer_train.ops.mingru import new_saved, run_scan


def _run_elementwise(*tensors: Tensor) -> None:
    """The inputs, the outputs and, backward, the inputs' gradients, as one step of a scan."""
    if not tensors[0].is_meta and (count := tensors[0].numel()):
        width = count if all(x.is_contiguous() for x in tensors) else tensors[0].shape[-1]
        gate, hidden, first, second, *gradients = [x.reshape(-1, width) for x in tensors]
        padded = (*gradients, None, None, None)[:3]
        run_scan("LogGatesCell", (gate, hidden), (first, second), gradients=padded)


def _gates_backward(gate: Tensor, hidden: Tensor, *upstream: Any) -> tuple[Tensor, Tensor]:
    gradients = blank(gate), blank(hidden)
    filled = [gate.new_zeros(gate.shape) if part is None else part for part in upstream]
    _run_elementwise(gate, hidden, *filled, *gradients)
    return gradients


@or_reference(reference.log_coeffs_and_values)
@define(_gates_backward, of="gate hidden", outputs=2)
def log_coeffs_and_values(gate: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """log(1 - sigmoid(gate)) and log sigmoid(gate) + log candidate(hidden), element by element."""
    leading("gate", gate if gate.dim() else gate[None], "..., H", FLOATS)
    expect("hidden", hidden, gate.shape, (gate.dtype,), gate.device)
    results = blank(gate), blank(gate)
    _run_elementwise(gate, hidden, *results)
    return results


def _scan_backward(*arguments: Any) -> tuple[Tensor, ...]:
    log_coeffs, log_values, state, saved, out, final = arguments
    inputs, wide_state = (log_coeffs, log_values), state.float()
    out = log_coeffs.new_zeros(log_coeffs.shape) if out is None else out
    final = None if final is None else final.float()
    gradients = blank(log_coeffs), blank(log_values), blank(wide_state)
    run_scan("LinearCell", inputs, (out, None), wide_state, None, final, saved, gradients)
    return *gradients[:2], gradients[2].to(state.dtype)


@or_reference(reference.fused_scan)
@define(_scan_backward, of="log_coeffs log_values state", outputs=2)
def fused_scan(
    log_coeffs: Tensor, log_values: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """h = exp(log_coeff) * h + exp(log_value) along T, for inputs of (B, T, H).

    Gives every h, and the last as the next `state` (B, 1, H). The state is no logarithm.
    """
    shape = batch, _, width = leading("log_coeffs", log_coeffs, "B, T, H", FLOATS)
    expect("log_values", log_values, shape, (log_coeffs.dtype,), log_coeffs.device)
    expect("state", state, (batch, 1, width), FLOATS, log_coeffs.device)
    wide_state = state.float()
    out, final, saved = blank(log_coeffs), blank(wide_state), new_saved(log_coeffs)
    run_scan("LinearCell", (log_coeffs, log_values), (out, None), wide_state, None, final, saved)
    return out, final.to(state.dtype), saved


def _sums_backward(x: Tensor, saved: Tensor, out: Tensor) -> Tensor:
    gradient = blank(x)
    run_scan("LogSumCell", (x, None), (out, None), saved=saved, gradients=(gradient, None, None))
    return gradient


@or_reference(reference.logcumsumexp)
@define(_sums_backward, of="x")
def logcumsumexp(x: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.logcumsumexp(x, 1)` for `x` of (B, T, H)."""
    leading("x", x, "B, T, H", FLOATS)
    out, saved = blank(x), new_saved(x, states=2)
    run_scan("LogSumCell", (x, None), (out, None), saved=saved)
    return out, saved
