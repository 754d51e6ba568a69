"""Makes a PyTorch operator of one function, which checks its arguments, allocates and launches.

The function is also the operator's fake form, so on the meta device it must not launch.
`torch.library.custom_op` would do, but it imports dynamo.
"""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from puffer_train.backend import cpu, cuda
from puffer_train.core.notes import note

_LIBRARY = torch.library.Library("puffer", "DEF")

Function = Callable[..., Any]
Definition = TypeVar("Definition", bound=Function)


def or_reference(definition: Definition) -> Callable[[Function], Definition]:
    """Where the kernels cannot run, `definition` does, with a note. It gives the signature."""
    first_name = next(iter(inspect.signature(definition).parameters))

    def decorate(operator: Function) -> Definition:
        @functools.wraps(operator)
        def either(*args: Any, **kwargs: Any) -> Any:
            first = args[0] if args else kwargs.get(first_name)
            if isinstance(first, torch.Tensor) and _lacks_kernels(first.device):
                return definition(*args, **kwargs)
            return operator(*args, **kwargs)

        either.__wrapped__ = definition
        return cast(Definition, either)

    return decorate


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


def define(
    backward: Function | None = None, of: str = "", outputs: int = 1, *, mutates: str = ""
) -> Callable[[Function], Function]:
    """The function's annotations are the schema. `of` and `mutates` list some of its arguments.

    Its first `outputs` results have a gradient. If it has more, the last is kept from the caller.
    `backward` takes the arguments, then that last result, then the outputs' gradients, of which an
    unused one is None. It returns the gradients `of` the arguments named. Tensors come first.
    """

    def decorate(forward: Function) -> Function:
        schema = torch.library.infer_schema(forward, mutates_args=mutates.split())
        operator = _register(f"{forward.__name__.lstrip('_')}_forward{schema}", forward)
        if backward is None:
            _LIBRARY.impl(operator, torch.library.fallthrough_kernel, "Autograd")
        else:
            _add_gradient(operator, backward, of.split(), outputs)
        last = len(operator._schema.returns) - 1

        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            results = operator(*args, **kwargs)
            if last < outputs:
                return results
            return results[0] if last == 1 else results[:last]

        return call

    return decorate


def _register(schema: str, function: Function) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CompositeExplicitAutograd", "Meta"):
        _LIBRARY.impl(name, function, key)
    return getattr(torch.ops.puffer, name).default


def _add_gradient(operator: Any, function: Function, learned: Sequence[str], outputs: int) -> None:
    """The backward pass is an operator too, so that torch.compile need not look inside it."""
    name = operator.name().removeprefix("puffer::").removesuffix("_forward")
    arguments, saves = operator._schema.arguments, len(operator._schema.returns) > outputs
    own_arguments = re.split(r"[()]", str(operator._schema))[1]
    declared = [re.sub(r"=[^,]*", "", own_arguments), *["Tensor saved"] * saves]  # no defaults
    declared += [f"Tensor? gradient{number}" for number in range(outputs)]
    results = ", ".join("Tensor" for _ in learned)
    backward = _register(f"{name}_backward({', '.join(declared)}) -> ({results})", function)
    tensors = sum("Tensor" in str(argument.type) for argument in arguments)
    places = [[argument.name for argument in arguments].index(name) for name in learned]

    def keep(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)  # which saves filling an unused gradient with zeros
        rest = output[outputs:] if saves else ()
        ctx.mark_non_differentiable(*rest)
        ctx.save_for_backward(*inputs[:tensors], *rest[-1:])
        ctx.constants = inputs[tensors:]

    def gradients(ctx: Any, *upstream: torch.Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"puffer::{name} has no second derivative. "
                "Use puffer_train.ops.reference with create_graph=True."
            )
        found = [None] * len(arguments)
        if any(gradient is not None for gradient in upstream):
            kept = ctx.saved_tensors
            own = backward(*kept[:tensors], *ctx.constants, *kept[tensors:], *upstream[:outputs])
            for place, gradient in zip(places, own if len(places) > 1 else [own], strict=True):
                found[place] = None if kept[place] is None else gradient
        return tuple(found)

    torch.library.register_autograd(operator, gradients, setup_context=keep, lib=_LIBRARY)
