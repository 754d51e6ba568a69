"""How the built-in network computes: on which operators, and in which type."""

import contextlib
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from puffer_train.backend import cuda
from puffer_train.ops import reference
from puffer_train.policy.scaling import ObservationScaler

# cuBLAS leaves its fast kernels when the rows of a bfloat16 matrix are not 16 bytes apart.
_ALIGNMENT = 8


class Arithmetic:
    def __init__(
        self,
        ops: ModuleType = reference,
        dtype: torch.dtype | None = None,
        image_dtype: torch.dtype | None = None,
    ) -> None:
        """`dtype` is that of matrix products, and `image_dtype` that of the image encoders' if it
        differs. None keeps the weights' own."""
        self.ops, self.dtype, self.image_dtype = ops, dtype, image_dtype or dtype
        self._held: dict[Tensor, Tensor] | None = None

    def inputs(self, scaler: ObservationScaler, features: Tensor) -> Tensor:
        """The scaled features, then a 1 for the bias, then any padding."""
        width = self._aligned(features.shape[-1] + 1)
        if self.ops is not reference:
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


_THREADS = 256


def padded_inputs(
    scaler: ObservationScaler, features: Tensor, width: int, dtype: torch.dtype
) -> Tensor:
    """(..., width): the scaled features, a 1, and zeros."""
    count = features.shape[-1]
    inputs = features.new_empty(*features.shape[:-1], width, dtype=dtype)
    if features.is_cuda:
        launch_inputs(scaler, features, inputs)
    else:
        inputs[..., count] = 1.0
        inputs[..., count + 1 :] = 0.0
        scaled = torch.sub(features, scaler.center, out=inputs[..., :count])
        scaled.mul_(scaler.scale).clamp_(-scaler.limit, scaler.limit)
    return inputs


def launch_inputs(scaler: ObservationScaler, features: Tensor, inputs: Tensor) -> None:
    count, width = features.shape[-1], inputs.shape[-1]
    rows = features.reshape(inputs.numel() // width, count)
    rows = rows if count <= 1 or rows.stride(1) == 1 else rows.contiguous()
    element = "float" if inputs.dtype == torch.float32 else "bf16"
    module = cuda.module("inputs.cu", PT_FLOAT=element, PT_FEATURES=count, PT_WIDTH=width)
    blocks = min(-(-inputs.numel() // _THREADS), 8 * cuda.card(inputs.device).multiprocessors)
    scaling = (scaler.center, scaler.scale, scaler.limit)
    arguments = (rows, rows.stride(0), len(rows), *scaling, inputs)
    module.launch("padded_inputs", inputs.device, blocks, _THREADS, *arguments)
