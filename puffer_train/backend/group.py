"""The processes that train one policy together, as the learner sees them."""

from typing import TYPE_CHECKING, TypeVar

from puffer_train.backend.arrays import Array, tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Item = TypeVar("Item")


class Group:
    """Without a process group, every method gives back what it was given, and needs no torch."""

    def __init__(self, processes: "ProcessGroup | None" = None) -> None:
        self._processes, self.uses_torch = processes, processes is not None
        self.size = 1 if processes is None else processes.size()
        self.rank = 0 if processes is None else processes.rank()

    def sum_(self, values: Array) -> Array:
        return self._reduce(values, "SUM")

    def max_(self, values: Array) -> Array:
        return self._reduce(values, "MAX")

    def mean_(self, values: Array) -> Array:
        self.sum_(values)
        if self.size > 1:
            tensor(values).div_(self.size)
        return values

    def _reduce(self, values: Array, operation: str) -> Array:
        if self._processes is not None:
            import torch.distributed as dist

            dist.all_reduce(tensor(values), getattr(dist.ReduceOp, operation), self._processes)
        return values

    def gather(self, own: Item) -> list[Item]:
        """Every process's item, in rank order. Waits for the host."""
        items = [own] * self.size
        if self.size > 1:
            import torch.distributed as dist

            dist.all_gather_object(items, own, group=self._processes)
        return items
