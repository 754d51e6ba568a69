"""The checks of an operator's arguments, which its kernels trust."""

from collections.abc import Sequence

import torch
from torch import Tensor

from puffer_train.core.errors import UsageError

Types = Sequence[torch.dtype]

FLOAT32 = (torch.float32,)
FLOATS = (torch.float32, torch.bfloat16)
LOGITS = (*FLOATS, torch.float16)
INDICES = (torch.int32, torch.int64)
FLAGS = (torch.bool,)


def _names(dtypes: Types) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def leading(name: str, tensor: Tensor, shape: str, dtypes: Types) -> tuple[int, ...]:
    """Check the argument that sets the sizes and the device, and give its shape.

    `shape` names the dimensions, as in "B, T, H"; "..., V" takes any number of leading ones.
    """
    dimensions = tensor.dim()
    if dimensions == 0 or (dimensions != shape.count(",") + 1 and shape[0] != "."):
        raise UsageError(f"{name} must have the shape ({shape}), not {tuple(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise UsageError(f"{name} must be {_names(dtypes)}, not {_names([tensor.dtype])}")
    return tensor.shape


def expect(
    name: str, tensor: Tensor | None, shape: Sequence[int], dtypes: Types, device: torch.device
) -> None:
    """None passes."""
    if tensor is None:
        return
    if tensor.shape != shape:
        raise UsageError(f"{name} must have the shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise UsageError(f"{name} must be {_names(dtypes)}, not {_names([tensor.dtype])}")
    if tensor.device != device:
        raise UsageError(f"{name} is on {tensor.device}, but must be on {device} with the others")


def expect_scalar(name: str, tensor: Tensor | None, dtypes: Types, device: torch.device) -> None:
    """One element, under any number of dimensions."""
    if tensor is not None:
        expect(name, tensor, (1,) * tensor.dim(), dtypes, device)


def expect_writable(name: str, tensor: Tensor) -> None:
    strides = tensor.stride()
    if 0 in strides and any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, strides, strict=True)
    ):
        raise UsageError(f"{name} is written to, so it cannot be an expanded tensor")
