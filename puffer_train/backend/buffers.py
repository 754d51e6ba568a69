"""The tables of the schema as arrays on a device."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from puffer_train.backend import arrays, memory
from puffer_train.backend.arrays import Array
from puffer_train.core import schema
from puffer_train.core.device import Device
from puffer_train.core.schema import Layout


class Buffers:
    """A dataclass with an array for each field of its `table`."""

    table: ClassVar[schema.Table]
    sized_by: ClassVar[str] = memory.ROLLOUT_KEYS  # what to lower if they do not fit

    def __init_subclass__(cls, table: schema.Table) -> None:
        cls.table = table
        cls.__annotations__ = dict.fromkeys(table, Array)
        dataclasses.dataclass(cls, eq=False)

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]

        def __init__(self, *members: Array | None, **named: Array | None) -> None: ...
        def __getattr__(self, name: str) -> Array: ...
        def __setattr__(self, name: str, array: Array) -> None: ...

    @classmethod
    def of_sizes(
        cls, sizes: Mapping[str, int], device: Device, leading: tuple[int, ...] = ()
    ) -> Self:
        """`leading` axes come before each field's own."""
        wanted = {name: field for name, field in cls.table.items() if not field.optional}
        size = math.prod(leading) * sum(field.bytes(sizes) for field in wanted.values())
        memory.require(size, device, cls.sized_by)
        made = {
            name: arrays.full((*leading, *field.shape(sizes)), field.dtype.name, device, field.fill)
            for name, field in wanted.items()
        }
        return cls(*map(made.get, cls.table))

    def tensors(self) -> Self:
        """The same memory as torch sees it."""
        return self.map(arrays.tensor)

    def arrays(self) -> dict[str, Array]:
        return {name: array for name, array in vars(self).items() if array is not None}

    def saved(self) -> dict[str, Array]:
        """Those that a checkpoint holds, by their names there."""
        own = ((self.table[name].saved_in, name, x) for name, x in self.arrays().items())
        return {f"{section}.{name}": array for section, name, array in own if section}

    def map(self, change: Callable[[Array], Array]) -> Self:
        return type(self)(*[x if x is None else change(x) for x in vars(self).values()])

    def __getitem__(self, index: int | slice | Array | tuple[int | slice | None, ...]) -> Self:
        return self.map(lambda array: array[index])

    def copy_(self, other: Self) -> None:
        for name, array in other.arrays().items():
            arrays.copy(getattr(self, name), array)


class Observed(Buffers, table=schema.OBSERVED):
    """Under any leading axes."""

    @classmethod
    def allocate(cls, layout: Layout, shape: tuple[int, ...], device: Device) -> "Observed":
        return cls.of_sizes(layout.sizes(), device, shape)


class Decision(Buffers, table=schema.DECISION):
    """Where a policy step writes its results. The rows may be strided views of a rollout."""


class HiddenState(Buffers, table=schema.HIDDEN_STATE):
    """What agents carry from one step to the next."""


class Rollout(Buffers, table=schema.ROLLOUT):
    """What a collector fills and the learner reads: each agent's sequence, contiguous."""

    @classmethod
    def allocate(
        cls, layout: Layout, agents: int, horizon: int, state_size: int, device: Device
    ) -> "Rollout":
        return cls.of_sizes(layout.sizes(agents=agents, horizon=horizon, state=state_size), device)

    @property
    def agents(self) -> int:
        return len(self.rewards)

    @property
    def horizon(self) -> int:
        return int(self.rewards.shape[1])

    @property
    def observed(self) -> Observed:
        return Observed(*[getattr(self, name) for name in Observed.table])

    @property
    def terminated(self) -> Array:
        return self.ended & self.valid & (self.next_values == 0)

    def decision(self, step: int) -> Decision:
        return Decision(*[getattr(self, name)[:, step] for name in Decision.table])


class Minibatch(Buffers, table=schema.MINIBATCH):
    pass


class Settings:
    """The continuous settings in force, on the device, so that changing one compiles nothing."""

    def __init__(self, device: Device) -> None:
        self.data = arrays.full((len(schema.SETTINGS),), "float32", device)

    def __getitem__(self, name: str) -> Array:
        """A (1,) view."""
        index = schema.SETTINGS.index(name)
        return self.data[index : index + 1]

    @property
    def loss_coefficients(self) -> Array:
        return self.data[: len(schema.LOSS_COEFFICIENTS)]
