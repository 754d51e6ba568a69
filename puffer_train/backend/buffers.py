"""The tables of the schema as tensors on a device."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor

from puffer_train.backend import memory
from puffer_train.core import schema
from puffer_train.core.schema import Layout


class Buffers:
    """A dataclass with a tensor for each field of its `table`."""

    table: ClassVar[schema.Table]
    sized_by: ClassVar[str] = memory.ROLLOUT_KEYS  # what to lower if they do not fit

    def __init_subclass__(cls, table: schema.Table) -> None:
        cls.table = table
        cls.__annotations__ = dict.fromkeys(table, Tensor)
        dataclasses.dataclass(cls, eq=False)

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]

        def __init__(self, *tensors: Tensor | None, **named: Tensor | None) -> None: ...
        def __getattr__(self, name: str) -> Tensor: ...
        def __setattr__(self, name: str, tensor: Tensor) -> None: ...

    @classmethod
    def of_sizes(
        cls, sizes: Mapping[str, int], device: torch.device, leading: tuple[int, ...] = ()
    ) -> Self:
        """`leading` axes come before each field's own."""
        wanted = {name: field for name, field in cls.table.items() if not field.optional}
        size = math.prod(leading) * sum(field.bytes(sizes) for field in wanted.values())
        memory.require(size, device, cls.sized_by)
        tensors = {
            name: torch.full(
                (*leading, *field.shape(sizes)), field.fill, dtype=dtype_of(field), device=device
            )
            for name, field in wanted.items()
        }
        return cls(*map(tensors.get, cls.table))

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def saved(self) -> dict[str, Tensor]:
        """Those that a checkpoint holds, by their names there."""
        saved = {name: field.saved_in for name, field in self.table.items() if field.saved_in}
        return {f"{section}.{name}": getattr(self, name) for name, section in saved.items()}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*[x if x is None else change(x) for x in vars(self).values()])

    def __getitem__(self, index: int | slice | Tensor | tuple[int | slice | None, ...]) -> Self:
        return self.map(lambda tensor: tensor[index])

    def copy_(self, other: Self) -> None:
        for name, tensor in other.tensors().items():
            getattr(self, name).copy_(tensor)


def dtype_of(field: schema.Field) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, field.dtype.name)
    return dtype


class Observed(Buffers, table=schema.OBSERVED):
    """Under any leading axes."""

    @classmethod
    def allocate(cls, layout: Layout, shape: tuple[int, ...], device: torch.device) -> "Observed":
        return cls.of_sizes(layout.sizes(), device, shape)


class Decision(Buffers, table=schema.DECISION):
    """Where a policy step writes its results. The rows may be strided views of a rollout."""


class HiddenState(Buffers, table=schema.HIDDEN_STATE):
    """What agents carry from one step to the next."""


class Rollout(Buffers, table=schema.ROLLOUT):
    """What a collector fills and the learner reads: each agent's sequence, contiguous."""

    @classmethod
    def allocate(
        cls, layout: Layout, agents: int, horizon: int, state_size: int, device: torch.device
    ) -> "Rollout":
        return cls.of_sizes(layout.sizes(agents=agents, horizon=horizon, state=state_size), device)

    @property
    def agents(self) -> int:
        return self.rewards.shape[0]

    @property
    def horizon(self) -> int:
        return self.rewards.shape[1]

    @property
    def observed(self) -> Observed:
        return Observed(*[getattr(self, name) for name in Observed.table])

    @property
    def terminated(self) -> Tensor:
        return self.ended & self.valid & (self.next_values == 0)

    def decision(self, step: int) -> Decision:
        return Decision(*[getattr(self, name)[:, step] for name in Decision.table])


class Minibatch(Buffers, table=schema.MINIBATCH):
    pass


class Settings:
    """The continuous settings in force, on the device, so that changing one compiles nothing."""

    def __init__(self, device: torch.device) -> None:
        self.data = torch.zeros(len(schema.SETTINGS), dtype=torch.float32, device=device)

    def __getitem__(self, name: str) -> Tensor:
        """A 0-d view."""
        return self.data[schema.SETTINGS.index(name)]

    def __setitem__(self, name: str, value: float | None) -> None:
        self[name].fill_(math.inf if value is None else value)

    @property
    def loss_coefficients(self) -> Tensor:
        return self.data[: len(schema.LOSS_COEFFICIENTS)]
