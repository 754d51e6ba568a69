"""Defining an operator: its entry in `torch.library`, and the checks that its kernels trust.

`torch.library.custom_op` would do, but it imports dynamo.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from puffer_train.backend import cpu, cuda
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.ops import reference

_LIBRARY = torch.library.Library("puffer", "DEF")

Function = Callable[..., Any]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

FLOAT32 = (torch.float32,)
FLOATS = (torch.float32, torch.bfloat16)
LOGITS = (*FLOATS, torch.float16)
INDICES = (torch.int32, torch.int64)
FLAGS = (torch.bool,)


def or_reference(operator: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Where the kernels cannot run, the reference of the same name does, with a note."""
    definition: Callable[Arguments, Result] = getattr(reference, operator.__name__)
    first_name = operator.__code__.co_varnames[0]

    @functools.wraps(operator)
    def either(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        first = args[0] if args else kwargs.get(first_name)
        if isinstance(first, torch.Tensor) and _lacks_kernels(first.device):
            return definition(*args, **kwargs)
        return operator(*args, **kwargs)

    return either


@functools.cache
def _obstacle(device: torch.device) -> str | None:
    reason = cpu.unavailable() if device.type == "cpu" else cuda.unavailable(device)
    if reason:
        note(f"puffer_train.ops runs as plain PyTorch on {device}, which is slower, as {reason}.")
    return reason


def _lacks_kernels(device: torch.device) -> bool:
    return device.type != "meta" and _obstacle(device) is not None


# What `torch.compiler.assume_constant_result` sets, without its import of dynamo.
_lacks_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]


def define(schema: str, run: Function, allocate: Function) -> Any:
    """Make `torch.ops.puffer.NAME`. `allocate` checks the arguments and gives empty results."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, allocate, "Meta")
    return getattr(torch.ops.puffer, name).default


def without_gradient(operator: Any) -> None:
    """Its results never require a gradient, whatever its inputs do."""
    _LIBRARY.impl(operator, torch.library.fallthrough_kernel, "Autograd")


def with_gradient(operator: Any, keep: Function, backward: Function) -> None:
    """`keep(ctx, inputs, output)` saves what `backward(ctx, *gradients)` needs.

    The gradient of a result that nothing used is None, which saves filling it with zeros.
    """

    def setup(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        keep(ctx, inputs, output)

    def once(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{operator.name()} has no second derivative. "
                "Use puffer_train.ops.reference with create_graph=True."
            )
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        return backward(ctx, *gradients)

    torch.library.register_autograd(operator, once, setup_context=setup, lib=_LIBRARY)


def _names(dtypes: Sequence[torch.dtype]) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def leading(
    name: str, tensor: Tensor, shape: str, dtypes: Sequence[torch.dtype]
) -> tuple[int, ...]:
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
    name: str,
    tensor: Tensor | None,
    shape: Sequence[int],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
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


def expect_scalar(
    name: str, tensor: Tensor | None, dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    """One element, under any number of dimensions."""
    if tensor is not None:
        expect(name, tensor, (1,) * tensor.dim(), dtypes, device)


def expect_writable(name: str, tensor: Tensor) -> None:
    strides = tensor.stride()
    if 0 in strides and any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, strides, strict=True)
    ):
        raise UsageError(f"{name} is written to, so it cannot be an expanded tensor")
