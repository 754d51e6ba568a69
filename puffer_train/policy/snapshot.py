"""The built-in policy's numbers, copied out for code that computes it without its module.

The user may change a module in any way that torch allows, and nothing tells of it: a write through
`.data` does not even advance a tensor's version. So a snapshot compares.
"""

from itertools import chain
from operator import eq, is_
from typing import TYPE_CHECKING, Any

import numpy as np

from puffer_train.backend import arrays
from puffer_train.backend.devices import own_defaults
from puffer_train.policy.weights import Weights

if TYPE_CHECKING:
    from puffer_train.policy.module import Policy

SCALING = ("center", "scale", "limit")


class Snapshot:
    """`numbers` go by their names in the module. There are none if there is an `obstacle`."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._had_module = weights, weights.has_module
        self._watch: _Changes | None = None
        self.obstacle: str | None = None
        live: dict[str, Any] = {}
        if weights.own_code:
            part = "network" if "factory" in weights.own_code else "encoder"
            self.obstacle = f"it has your own {part}"
        elif weights.layout.pixels:
            self.obstacle = "it sees images"
        elif weights.has_module:
            self._watch, self.obstacle = _Changes(weights.module), _alteration(weights)
            live = {} if self.obstacle else _tensors(weights.module)
        else:
            live = {name.removeprefix("policy."): x for name, x in weights.saved().items()}
            live |= {f"scaler.{name}": getattr(weights.scaling, name) for name in SCALING}
        self._live = [arrays.on_host(array) for array in live.values()]
        self._bytes = [bytearray(array.tobytes()) for array in self._live]
        self.numbers = {
            name: np.frombuffer(content, array.dtype).reshape(array.shape)
            for name, array, content in zip(live, self._live, self._bytes, strict=True)
        }

    def is_current(self, weights: Weights) -> bool:
        if weights is not self._weights or weights.has_module != self._had_module:
            return False
        # A bytearray compares itself with any dense buffer by memcmp.
        return not self._watch or (self._watch.is_quiet() and all(map(eq, self._bytes, self._live)))


def _tensors(policy: "Policy") -> dict[str, Any]:
    scaling = {f"scaler.{name}": getattr(policy.scaler, name, None) for name in SCALING}
    return dict(policy.named_parameters(remove_duplicate=False)) | scaling


def _alteration(weights: Weights) -> str | None:
    """What makes the module compute something other than a new one would with its numbers."""
    from puffer_train.policy.module import build_policy

    with own_defaults():
        policies = weights.module, build_policy(weights.spaces, weights.config, seed=0)
    found, usual = (
        dict(x.named_modules(prefix="policy", remove_duplicate=False)) for x in policies
    )
    for name in usual | found:
        if type(found.get(name)) is not type(usual.get(name)):
            return f"{name} has been replaced"
    for name, module in found.items():
        if module._forward_hooks or module._forward_pre_hooks:
            return f"{name} has a hook"
        if "forward" in vars(module):
            return f"{name}.forward has been replaced"
    tensors, wanted = map(_tensors, policies)
    for name in wanted | tensors:
        if _form(tensors.get(name)) != _form(wanted.get(name)):
            return f"policy.{name} is {_form(tensors.get(name))}, not {_form(wanted.get(name))}"
    return None


def _form(x: Any) -> str:
    if x is None:
        return "absent"
    gaps = "" if x.is_contiguous() else " and not contiguous"
    return f"{arrays.dtype_name(x)} {tuple(x.shape)} on {x.device}{gaps}"


class _Changes:
    """Whether a module still has the same parts, hooks and memory."""

    def __init__(self, policy: "Policy") -> None:
        modules = list(policy.modules())
        members = [x for m in modules for x in (m._modules, m._parameters, m._buffers)]
        hooks = [x for m in modules for x in (m._forward_hooks, m._forward_pre_hooks)]
        self._tables: list[Any] = [*members, *hooks, *map(vars, modules)]
        self._sizes = [*map(len, self._tables)]
        self._views = [table.values() for table in members if table]
        self._members = [*chain.from_iterable(self._views)]
        tensors = [x for x in _tensors(policy).values() if x is not None]
        # The second of a pair keeps the memory, so that no other tensor can get its address.
        self._places = [(x, x.detach()) for x in tensors]

    def is_quiet(self) -> bool:
        return (
            [*map(len, self._tables)] == self._sizes
            and all(map(is_, chain.from_iterable(self._views), self._members))
            and all(x.is_set_to(place) for x, place in self._places)
        )
