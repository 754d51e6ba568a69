"""The hook that tells of what spoils learning, or a report's meaning, without raising an error."""

import math
from typing import Any

import numpy as np

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Rollout
from puffer_train.core.device import CPU
from puffer_train.core.hooks import Hook, Report, RunState
from puffer_train.core.notes import note
from puffer_train.learn.learner import Learner

_SAMPLE_VALUES = 1 << 17  # of a rollout's features
_LOOK_AFTER_SECONDS = 2  # a look takes milliseconds, which a shorter run would feel
_REPLAY_LIMIT = 0.05  # several times what rounding to bfloat16 explains
_FAINT = 1e-3  # a scaled feature that varies by less is lost on weights of about 1
_ROUNDING = 1e-6  # of a feature's size, up to 1: a constant that was computed varies by less
_FAINT_REWARD = 1e-4  # after scaling, beside returns that deviate by 1
_OFFSET_REWARD = 0.02  # the range of rewards, as a share of their size
_LAG = 0.05  # an episode's share of the run, and the return's last change as a share of all
_TAIL = 50  # one value in so many, at either end, may be wild


class Diagnosis(Hook):
    """Looks at a sample of the rollout each time that the run's length has doubled."""

    def __init__(self, learner: Learner, rollout: Rollout) -> None:
        self._learner, self._rollout = learner, rollout
        self._looked_at = 0  # the iteration
        self._samples: list[tuple[np.ndarray | None, np.ndarray]] = []
        self._spreads = np.zeros(rollout.features.shape[-1])  # each feature's widest so far
        self._rewards = math.inf, -math.inf  # their usual range so far
        self._returns: dict[int, float] = {}  # by step
        self._told: set[str] = set()

    def on_reports(self, reports: list[Report]) -> None:
        known = (report for report in reports if report["episode_return"] is not None)
        self._returns |= {report["step"]: report["episode_return"] for report in known}
        error = max((report["replay_error"] or 0 for report in reports), default=0)
        if error > _REPLAY_LIMIT:
            self._tell(
                "replay",
                f"replay_error is {error:.2g}: training does not find the probabilities that the "
                "actions were played with, which misleads PPO. Randomness inside a policy does "
                "that, and so does a very small spread of actions in bfloat16.",
            )

    def after_sync(self, run: RunState) -> None:
        if run.iteration and (run.iteration >= 2 * self._looked_at or run.finished):
            self._looked_at = run.iteration
            rollout = self._rollout
            agents = slice(max(1, _SAMPLE_VALUES // max(1, arrays.size(rollout.features[0]))))
            valid = _on_host(rollout.valid[agents])
            if valid.any():
                is_scaled = self._learner.engine.weights.config.normalize_observations is not None
                features = _on_host(rollout.features[agents])[valid] if is_scaled else None
                self._samples.append((features, _on_host(rollout.rewards[agents])[valid]))
        if run.finished or run.iteration * run.iteration_seconds > _LOOK_AFTER_SECONDS:
            self._look()
        if run.finished and "eval_step" not in run.latest:
            self._check_lag(run)

    def _look(self) -> None:
        for features, rewards in self._samples:
            if features is not None:
                self._check_features(features)
            self._check_rewards(rewards)
        self._samples.clear()

    def _check_features(self, rows: np.ndarray) -> None:
        weights, spaces = self._learner.engine.weights, self._learner.engine.weights.spaces
        kind = weights.config.normalize_observations
        low, high = _usual_range(rows)
        self._spreads = np.maximum(self._spreads, high - low)
        seen = self._spreads * _on_host(weights.scaling.scale)
        varies = self._spreads > _ROUNDING * np.minimum(abs(high), 1)
        faint = varies & (seen > 0) & (seen < _FAINT) & spaces.scaled_features
        for column in np.flatnonzero(faint)[:1].tolist():
            other_way = ", or set policy.normalize_observations = standard"
            self._tell(
                "feature",
                f"Feature {column} of the observation varies by about {self._spreads[column]:.2g}, "
                f"but is divided by {self._spreads[column] / seen[column]:.2g}, so the policy "
                "hardly sees it. A large offset does that, and so does one wild value. Centre or "
                f"clip it in the environment{other_way if kind == 'range' else ''}.",
            )

    def _check_rewards(self, rewards: np.ndarray) -> None:
        if np.count_nonzero(rewards) < _TAIL:
            return
        low, high = _usual_range(rewards[rewards != 0])
        self._rewards = low, high = min(self._rewards[0], low), max(self._rewards[1], high)
        size, scale = max(-low, high), _on_host(self._learner.reward_scale).item()
        if self._learner.train.center_rewards:
            size = high - low or math.inf
        if rewards.all() and 0 < high - low < _OFFSET_REWARD * size < math.inf:
            self._tell(
                "reward",
                f"Nearly all rewards lie between {low:.6g} and {high:.6g}, so their differences "
                "hardly count. Take the constant out, or set train.center_rewards = true.",
            )
        elif self._learner.train.normalize_rewards and size * scale < _FAINT_REWARD:
            self._tell(
                "reward",
                f"Nearly all rewards are {size:.2g} or less in size, but a few far larger ones "
                f"make returns deviate by {1 / scale:.2g}, so the others hardly count. If those "
                "few are faults, mend them or set train.reward_clip.",
            )

    def _check_lag(self, run: RunState) -> None:
        """Episodes are counted when they end, so the latest were played some time ago."""
        share = (run.latest.get("episode_length") or 0) / (run.iteration * self._rollout.horizon)
        returns = list(self._returns.values())
        late = [x for step, x in self._returns.items() if step >= run.step * (1 - 2 * share)]
        if share > _LAG and late and np.ptp(late) > _LAG * np.ptp(returns):
            self._tell(
                "lag",
                f"An episode lasts {min(share, 1):.0%} of this run and episode_return was still "
                "changing, so it mostly shows earlier policies. Evaluate the run for the score of "
                "its last one.",
            )

    def _tell(self, topic: str, message: str) -> None:
        if topic not in self._told and self._learner.group.rank == 0:
            self._told.add(topic)
            note(message, topic)


def _usual_range(values: np.ndarray) -> tuple[Any, Any]:
    """Along the first axis, without the extremes, which may be the very cause."""
    ordered, tail = np.sort(values, axis=0), len(values) // _TAIL
    return ordered[tail].astype(np.float64), ordered[-1 - tail].astype(np.float64)


def _on_host(array: Array) -> np.ndarray:
    """A plain copy of contiguous rows: a GPU would stall to load any kernel mid-run."""
    return arrays.placed(array, CPU)
