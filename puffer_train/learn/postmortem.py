"""The hook that says, when a run has ended without learning, what its metrics suggest."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Rollout
from puffer_train.core.device import CPU
from puffer_train.core.hooks import Hook, Report, RunState
from puffer_train.core.notes import note
from puffer_train.core.spaces.description import UNBOUNDED
from puffer_train.learn.learner import Learner

_FEWEST_REPORTS = 8  # below which a run is too short to be blamed for anything but its rewards
_EARLY, _LATE = (0.01, 0.1), 0.25  # shares of the run; an easy task is learned within the second
_CLEARLY = 3.0  # standard errors
_COLLAPSED = 0.05  # of a uniform choice's entropy, and of a Gaussian's first deviation
_EXPLAINED = 0.05  # of the variance of returns
_AT_BOUNDS = 0.75  # of actions, of which a new policy puts a third there
_SAMPLE_ROWS = 1 << 16
_GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)  # at a deviation of 1


class Postmortem(Hook):
    """It comes last among the hooks, so that its notes follow the dashboard."""

    def __init__(self, learner: Learner, rollout: Rollout) -> None:
        self._learner, self._rollout = learner, rollout
        self._reports: list[Report] = []
        self._began_trained = self._has_news = False

    def go_on_from(self, earlier: Sequence[Report], *, trained: bool) -> None:
        """`trained` says that the run began with weights that may have learned all already."""
        self._reports, self._began_trained = list(earlier), trained

    def on_reports(self, reports: list[Report]) -> None:
        self._reports += reports
        self._has_news |= bool(reports)

    def finish(self, run: RunState) -> None:
        has_news, self._has_news = self._has_news, False
        if has_news and run.finished and not run.reached_target and self._learner.group.rank == 0:
            # Without its beginning, as on a branch, a run may have learned all before.
            self._began_trained |= self._reports[0]["step"] > run.steps_per_iteration
            for finding in self._findings():
                note(f"The run shows no sign of learning. {finding}", "postmortem")

    def _findings(self) -> Iterator[str]:
        returns = _series(self._reports, "episode_return", "episodes")
        rewards = _series(self._reports, "reward_per_step")
        if not rewards[1].any():
            squares = arrays.on_host(self._learner.reward_scaler.state.return_moments)[2]
            if not (squares or self._sample(self._rollout.rewards).any()):
                yield (
                    "No reward was ever seen. Check that random play can earn one, with "
                    "`puffer check`; if it cannot, reward progress too, or begin easier."
                )
            return  # or the game is zero-sum, and its returns say nothing
        if not len(returns[0]) and _change(*rewards) < _CLEARLY and not self._began_trained:
            yield (
                "No episode ended, and reward_per_step did not rise. Check terminated and "
                "truncated, train for longer, or set vec.max_episode_steps."
            )
        change = _change(*(returns if len(returns[0]) > 1 else rewards))
        has_learned = change > -_CLEARLY if self._began_trained else change >= _CLEARLY
        if has_learned or len(self._reports) < _FEWEST_REPORTS:
            return
        if len(returns[0]) > 1 and not np.ptp(returns[1]):
            if self._learner.environment.agents_per_world > 1 and not returns[1].any():
                return  # zero-sum, with some rewards paid off the record
            yield (
                f"Every episode earned {returns[1][0]:.6g}, so nothing told one action from "
                "another. Reward progress too, or begin easier."
            )
            return
        valid = self._sample(self._rollout.valid)
        if valid.any():
            yield from self._of_entropy(valid)
            yield from self._of_bounds(valid)
            yield from self._of_values(valid)

    def _of_entropy(self, valid: np.ndarray) -> Iterator[str]:
        weights, rollout = self._learner.engine.weights, self._rollout
        layout, entropy = weights.layout, self._reports[-1]["entropy"]
        log_std = np.zeros(0) if weights.log_std is None else arrays.on_host(weights.log_std)
        choices = np.array(layout.heads)
        if layout.masked:
            starts = np.cumsum(layout.heads) - layout.heads
            choices = np.add.reduceat(self._sample(rollout.masks)[valid], starts, 1, np.int64)
        uniform = np.log(choices).sum(-1).mean()
        discrete = entropy - (log_std + _GAUSSIAN_ENTROPY).sum()
        if (uniform > 0 and discrete < _COLLAPSED * uniform) or (
            log_std.size and log_std.max() < math.log(_COLLAPSED)
        ):
            yield (
                f"Its entropy collapsed, to {entropy:.2g}, so the policy has stopped exploring. "
                "Raise train.ent_coef, or lower train.learning_rate."
            )

    def _of_bounds(self, valid: np.ndarray) -> Iterator[str]:
        actions, beyond = self._sample(self._rollout.actions)[valid], []
        for part in self._learner.environment.spaces.action_parts:
            if part.leaf.use == "continuous":
                (low, high), own = part.bounds, actions[:, part.columns]
                beyond += [((own <= -1) & (low > -UNBOUNDED)) | ((own >= 1) & (high < UNBOUNDED))]
        if beyond and (share := np.concatenate(beyond, 1).mean()) > _AT_BOUNDS:
            yield (
                f"{share:.0%} of its actions sit at their bounds, where a small change has no "
                "effect. Lower train.ent_coef or the learning rates, or widen the bounds."
            )

    def _of_values(self, valid: np.ndarray) -> Iterator[str]:
        batch = self._learner.minibatches.each[0]
        errors, returns = (self._sample(x)[valid].var() for x in (batch.advantages, batch.returns))
        if returns > 0 and (explained := 1 - errors / returns) < _EXPLAINED:
            yield (
                f"Its values explain nothing ({max(explained, 0):.0%} of the variance of returns). "
                "Check that the observation holds what the reward depends on, or train for longer."
            )

    def _sample(self, array: Array) -> np.ndarray:
        """The first agents' rows of the last rollout."""
        return arrays.placed(array[: max(1, _SAMPLE_ROWS // self._rollout.horizon)], CPU)


def _series(reports: Sequence[Report], name: str, weight: str | None = None) -> np.ndarray:
    """(3, n): the steps at which a metric was known, its values, and what each counts for."""
    known = (report for report in reports if report.get(name) is not None)
    rows = [(row["step"], row[name], row.get(weight or "") or 1) for row in known]
    return np.array(rows, float).reshape(-1, 3).T


def _change(steps: np.ndarray, values: np.ndarray, weights: np.ndarray) -> float:
    """From the run's beginning to its end, in standard errors."""
    if len(steps) < 2:
        return 0.0
    share = (steps - steps[0]) / (steps[-1] - steps[0])
    # From one report to the next, by a median: so neither a trend nor a leap counts as noise.
    jumps = np.diff(values) / np.sqrt(1 / weights[1:] + 1 / weights[:-1])
    deviation = 1.48 * np.median(np.abs(jumps - np.median(jumps)))

    def since(early: float) -> float:
        parts = share <= early, share >= 1 - _LATE
        first, last = (np.average(values[part], weights=weights[part]) for part in parts)
        error = deviation * math.sqrt(sum(1 / weights[part].sum() for part in parts))
        return float((last - first) / max(error, 1e-6 * abs(first), 1e-300))

    return max(map(since, _EARLY))
