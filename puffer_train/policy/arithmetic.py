"""How the built-in network computes: on which operators, and in which type."""

import contextlib
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from puffer_train.ops import reference
from puffer_train.policy.scaling import ObservationScaler

# cuBLAS leaves its fast kernels when the rows of a bfloat16 matrix are not 16 bytes apart.
_ALIGNMENT = 8


class Arithmetic:
    def __init__(self, ops: ModuleType = reference, dtype: torch.dtype | None = None) -> None:
        """`dtype` is that of matrix products; None keeps the weights' own."""
        self.ops, self.dtype = ops, dtype
        self._held: dict[Tensor, Tensor] | None = None

    def inputs(self, scaler: ObservationScaler, features: Tensor) -> Tensor:
        """The scaled features, then a 1 for the bias, then any padding."""
        width = self._aligned(features.shape[-1] + 1)
        if self.ops is not reference:
            from puffer_train.policy.inputs import padded_inputs

            return padded_inputs(scaler, features, width, self.dtype or features.dtype)
        inputs = functional.pad(scaler(features), (0, 1), value=1.0)
        if self.dtype is None:
            return inputs
        return functional.pad(inputs.to(self.dtype), (0, width - inputs.shape[-1]))

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """x times the transposed weight. Columns of `x` beyond the weight's are padding."""
        if self.dtype is None:
            return functional.linear(x, weight)
        rows, columns = weight.shape
        ready = None if self._held is None else self._held.get(weight)
        if ready is None:
            padding = (0, x.shape[-1] - columns, 0, self._aligned(rows) - rows)
            ready = weight.to(self.dtype)
            ready = functional.pad(ready, padding) if any(padding) else ready
            if self._held is not None:
                self._held[weight] = ready
        product = functional.linear(x.to(self.dtype), ready)
        return product if len(ready) == rows else product[..., :rows]

    @contextlib.contextmanager
    def holding_weights(self) -> Iterator[None]:
        """Convert each weight only once, while none of them changes."""
        self._held = {}
        try:
            yield
        finally:
            self._held = None

    def _aligned(self, size: int) -> int:
        return size if self.dtype is None else -(-size // _ALIGNMENT) * _ALIGNMENT


PLAIN = Arithmetic()
