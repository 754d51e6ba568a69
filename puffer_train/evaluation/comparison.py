"""Whether one group of runs scores higher than another, and how sure that is."""

from collections.abc import Sequence
from typing import Any

import numpy as np

FEWEST_SEEDS = 5  # below which a bootstrap's interval is far too narrow
_RESAMPLES, _LEVEL = 10_000, 0.05


def summarized(values: Sequence[float]) -> dict[str, Any]:
    """The mean and the interquartile mean, with percentile bootstrap intervals."""
    scores = np.array(values, float)
    resampled = np.random.default_rng(0).choice(scores, (_RESAMPLES, len(scores)))
    has_spread = len(scores) > 1
    return {
        "mean": float(scores.mean()),
        "iqm": float(_interquartile_mean(scores)),
        "ci95": _interval(resampled.mean(1)) if has_spread else None,
        "iqm_ci95": _interval(_interquartile_mean(resampled)) if has_spread else None,
    }


def improvement(first: Sequence[float], second: Sequence[float]) -> dict[str, Any]:
    """The chance that a run of the first beats one of the second, a tie counting as a half.

    The verdict is that of a two-sided permutation test of that chance (Mann and Whitney's).
    """
    random, pooled = np.random.default_rng(0), np.array([*first, *second], float)
    beats = (np.sign(pooled[:, None] - pooled) + 1) / 2
    n, m = len(first), len(second)
    wins = beats[:n, n:]
    ours, theirs = (random.multinomial(k, np.full(k, 1 / k), _RESAMPLES) / k for k in (n, m))
    ranks = beats.sum(1) - len(pooled) / 2
    shuffled = random.permuted(np.tile(ranks, (_RESAMPLES, 1)), axis=1)[:, :n].sum(1)
    p_value = (1 + (abs(shuffled) >= abs(ranks[:n].sum())).sum()) / (1 + _RESAMPLES)
    verdict = "unclear" if p_value > _LEVEL else "higher" if wins.mean() > 0.5 else "lower"
    interval = _interval((ours @ wins * theirs).sum(1)) if min(n, m) > 1 else None
    return {
        "probability_of_improvement": float(wins.mean()),
        "probability_of_improvement_ci95": interval,
        "p_value": float(p_value),
        "verdict": verdict if min(n, m) >= FEWEST_SEEDS else "too few seeds",
    }


def _interquartile_mean(scores: np.ndarray) -> np.ndarray:
    count = scores.shape[-1]
    return np.asarray(np.sort(scores)[..., count // 4 : count - count // 4].mean(-1))


def _interval(resampled: np.ndarray) -> list[float]:
    return list(np.quantile(resampled, [_LEVEL / 2, 1 - _LEVEL / 2]).tolist())
