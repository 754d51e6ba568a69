"""Bradley and Terry's ratings on the Elo scale: 400 points are odds of ten to one."""

import numpy as np

from puffer_train.core.teams import ELO
from puffer_train.matches.match import Z_95

_MOST_STEPS = 200


def fit_ratings(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`points[i, j]` are those that i took from j. Gives ratings with a mean of 0, and half the
    width of each one's 95% interval.

    Each player gets one more game, drawn, in shares against all others, so that a perfect score has
    a finite rating.
    """
    count = len(points)
    points = points + (1 - np.eye(count)) / (2 * (count - 1))
    games, strengths = points + points.T, np.zeros(count)
    for _ in range(_MOST_STEPS):  # Newton's method
        chances = 1 / (1 + np.exp(strengths - strengths[:, None]))
        variances = games * chances * chances.T
        covariance = np.linalg.pinv(np.diag(variances.sum(1)) - variances, 1e-12, hermitian=True)
        step = covariance @ (points - games * chances).sum(1)
        strengths += step / max(1, abs(step).max())
        if abs(step).max() < 1e-10:
            break
    return ELO * strengths, ELO * Z_95 * np.sqrt(covariance.diagonal())
