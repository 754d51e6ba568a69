"""The processes that train one policy together, as the learner sees them."""

from typing import TYPE_CHECKING, TypeVar

import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Item = TypeVar("Item")


class Group:
    """Without a process group, every method gives back what it was given."""

    def __init__(self, processes: "ProcessGroup | None" = None) -> None:
        self._processes = processes
        self.size = 1 if processes is None else dist.get_world_size(processes)
        self.rank = 0 if processes is None else dist.get_rank(processes)

    def sum_(self, values: Tensor) -> Tensor:
        if self._processes is not None:
            dist.all_reduce(values, dist.ReduceOp.SUM, group=self._processes)
        return values

    def mean_(self, values: Tensor) -> Tensor:
        self.sum_(values)
        return values.div_(self.size) if self.size > 1 else values

    def max_(self, values: Tensor) -> Tensor:
        if self._processes is not None:
            dist.all_reduce(values, dist.ReduceOp.MAX, group=self._processes)
        return values

    def gather(self, own: Item) -> list[Item]:
        """Every process's item, in rank order. Waits for the host."""
        items = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(items, own, group=self._processes)
        return items
