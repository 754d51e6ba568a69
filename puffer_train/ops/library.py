"""Registration with `torch.library`, without the import of dynamo that `custom_op` costs."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from puffer_train.backend import cpu, cuda
from puffer_train.core.notes import note
from puffer_train.ops import reference

_LIBRARY = torch.library.Library("puffer", "DEF")

Function = Callable[..., Any]
Arguments, Result = ParamSpec("Arguments"), TypeVar("Result")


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
