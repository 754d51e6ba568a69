"""Which agents' sequences an update takes."""

import torch
from torch import Tensor

from puffer_train.backend.settings import Settings

_GOLDEN = 2_654_435_769  # 2³² over the golden ratio
_TICKETS = 2.0**30  # of the likeliest sequence


def in_turn(order: Tensor, iteration: Tensor, agents: int) -> Tensor:
    """Round the agents, going on from where the last iteration stopped. `order` is 0, 1, 2, …"""
    return torch.add(order, iteration, alpha=len(order)).remainder_(agents)


def prioritized(
    advantages: Tensor, count: int, draw: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """`count` rows, each drawn with P ∝ (Σ|A|)^α, and their weights (N · P)^−β.

    The draws are evenly spaced along the cumulative distribution, from a start that `draw` sets.
    That keeps each row's expected share, with less noise than independent draws have.
    """
    sizes = advantages.abs().sum(1)
    shares = (sizes / sizes.max()).nan_to_num(nan=1.0) ** settings["prio_alpha"]
    # Whole numbers, as a GPU's running sum of floats differs from run to run.
    tickets = (shares * _TICKETS).long()
    ends = tickets.cumsum(0)
    start = ((draw + 1) * _GOLDEN % 2**32).double() / 2**32
    points = (torch.arange(count, device=ends.device) + start) / count * ends[-1]
    rows = torch.searchsorted(ends, points.long(), right=True).clamp(max=len(ends) - 1)
    odds = (tickets[rows].double() * len(ends) / ends[-1]).float()
    return rows, odds ** -settings["prio_beta"]
