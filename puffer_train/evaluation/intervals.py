"""How sure a mean is, over episodes or over seeds."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pstdev

# Student's t at 97.5% for 1 to 4 degrees of freedom. From 5 on, the series is within 0.02%.
_FEW = (12.7062, 4.30265, 3.18245, 2.77645)


def mean_interval(mean: float, deviation: float, count: int) -> list[float] | None:
    """`deviation` is that of the `count` values themselves, without Bessel's correction."""
    if count < 2:
        return None
    half = _t_quantile(count - 1) * deviation / math.sqrt(count - 1)
    return [mean - half, mean + half]


def _t_quantile(freedom: int) -> float:
    if freedom <= len(_FEW):
        return _FEW[freedom - 1]
    z = NormalDist().inv_cdf(0.975)
    terms = (  # Cornish-Fisher, in powers of 1 / freedom
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))


def mean_and_interval(values: Sequence[float]) -> tuple[float | None, list[float] | None]:
    if not values:
        return None, None
    return fmean(values), mean_interval(fmean(values), pstdev(values), len(values))
