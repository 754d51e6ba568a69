"""Registration with `torch.library`, without the import of dynamo that `custom_op` costs."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("puffer", "DEF")

Function = Callable[..., Any]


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
