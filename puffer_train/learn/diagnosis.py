"""The hook that tells of what spoils learning, or a report's meaning, without raising an error."""

import numpy as np
from torch import Tensor

from puffer_train.backend.buffers import Rollout
from puffer_train.core.hooks import Hook, Report, RunState
from puffer_train.core.notes import note
from puffer_train.learn.learner import Learner

_SAMPLE_VALUES = 1 << 17  # of a rollout's features
_REPLAY_LIMIT = 0.05  # several times what rounding to bfloat16 explains
_FAINT = 1e-3  # a scaled feature that varies by less is lost on weights of about 1
_FAINT_REWARD = 1e-4  # after scaling, beside returns that deviate by 1
_LONG_EPISODE = 0.05  # as a share of all the steps that an agent has taken


class Diagnosis(Hook):
    """Looks at a sample of the rollout each time that the run's length has doubled."""

    def __init__(self, learner: Learner, rollout: Rollout) -> None:
        self._learner, self._rollout = learner, rollout
        self._looked_at = 0  # the iteration
        self._spreads = np.zeros(rollout.features.shape[-1])  # each feature's widest so far
        self._largest_reward = 0.0
        self._told: set[str] = set()

    def on_reports(self, reports: list[Report]) -> None:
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
            agents = slice(max(1, _SAMPLE_VALUES // max(1, rollout.features[0].numel())))
            valid = _on_host(rollout.valid[agents])
            if valid.any():
                self._check_features(_on_host(rollout.features[agents])[valid])
                self._check_rewards(_on_host(rollout.rewards[agents])[valid])
        if run.finished:
            self._check_lag(run)

    def _check_features(self, rows: np.ndarray) -> None:
        scaler, spaces = self._learner.engine.policy.scaler, self._learner.environment.spaces
        # Without the extremes, which may be the very cause.
        rows.sort(axis=0)
        low, high = rows[len(rows) // 50], rows[-1 - len(rows) // 50]
        self._spreads = np.maximum(self._spreads, high.astype(np.float64) - low)
        seen = self._spreads * _on_host(scaler.scale)
        faint = (seen > 0) & (seen < _FAINT) & spaces.scaled_features
        for column in np.flatnonzero(faint)[:1].tolist() if scaler.kind else ():
            other_way = ", or set policy.normalize_observations = standard"
            self._tell(
                "feature",
                f"Feature {column} of the observation varies by about {self._spreads[column]:.2g}, "
                f"but is divided by {self._spreads[column] / seen[column]:.2g}, so the policy "
                "hardly sees it. A large offset does that, and so does one wild value. Centre or "
                f"clip it in the environment{other_way if scaler.kind == 'range' else ''}.",
            )

    def _check_rewards(self, rewards: np.ndarray) -> None:
        sizes = np.sort(np.abs(rewards[rewards != 0]))
        if len(sizes) < 50 or not self._learner.train.normalize_rewards:
            return
        self._largest_reward = max(self._largest_reward, float(sizes[-1 - len(sizes) // 50]))
        scale = self._learner.reward_scaler.reward_scale.item()
        if self._largest_reward * scale < _FAINT_REWARD:
            self._tell(
                "reward",
                f"Nearly all rewards are {self._largest_reward:.2g} or less in size, but a few far "
                f"larger ones make returns deviate by {1 / scale:.2g}, so the others hardly count. "
                "If those few are faults, mend them or set train.reward_clip.",
            )

    def _check_lag(self, run: RunState) -> None:
        """Episodes are counted when they end, so the latest were played some time ago."""
        length = run.latest.get("episode_length") or 0
        share = length / (run.iteration * self._rollout.horizon)
        if share > _LONG_EPISODE:
            self._tell(
                "lag",
                f"An episode lasts {min(share, 1):.0%} of this run, so episode_return mostly shows "
                "earlier policies, and the episodes that ended soonest. Evaluate the run for the "
                "score of its last policy.",
            )

    def _tell(self, topic: str, message: str) -> None:
        if topic not in self._told and self._learner.group.rank == 0:
            self._told.add(topic)
            note(message)


def _on_host(tensor: Tensor) -> np.ndarray:
    """A plain copy of contiguous rows: a GPU would stall to load any other kernel mid-run."""
    return tensor.cpu().numpy()
