"""The hook that settles the `auto` keys of [train], between a rollout and its update."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from puffer_train.backend import arrays
from puffer_train.backend.buffers import Rollout
from puffer_train.config.sections import USUAL
from puffer_train.core.hooks import Hook, RunState
from puffer_train.core.notes import note
from puffer_train.learn.learner import Learner

# A policy that plays itself soon meets only its own favourite positions, and forgets the others.
_SELF_PLAY_ENT_COEF = 0.2


class AutoSettings(Hook):
    """Each is settled once and for all, so that the number can be recorded in place of `auto`."""

    def __init__(
        self, learner: Learner, rollout: Rollout, record: Callable[[dict[str, Any]], None]
    ) -> None:
        self._learner, self._rollout, self._record = learner, rollout, record

    def start(self, run: RunState) -> None:
        train = self._learner.train
        if train.gamma is not None and train.ent_coef is not None:
            self._settle()  # no rollout is needed, so it costs no training time

    def after_rollout(self, run: RunState) -> None:
        self._settle()

    def _settle(self) -> None:
        train = self._learner.train
        if None in (train.gamma, train.ent_coef, train.center_rewards):
            rules = {
                "gamma": lambda: USUAL["gamma"],
                "ent_coef": self._ent_coef,
                "center_rewards": self._center_rewards,
            }
            values: Any = {
                key: rule() for key, rule in rules.items() if getattr(train, key) is None
            }
            self._record({f"train.{key}": value for key, value in values.items()})
            self._learner.configure(replace(train, **values))

    def _ent_coef(self) -> float:
        group = self._learner.group
        if not any(group.gather(self._learner.environment.board_game)):
            return USUAL["ent_coef"]
        if group.rank == 0:
            note(
                f"train.ent_coef = auto is {_SELF_PLAY_ENT_COEF}, as the policy plays a board or "
                "card game with itself."
            )
        return _SELF_PLAY_ENT_COEF

    def _center_rewards(self) -> bool:
        """Under a short time limit, most of each value is a guess at what would have followed.

        A discount that was chosen by hand has been chosen with that in it.
        """
        if self._learner.train.gamma is not None:
            return False
        own, group = self._rollout, self._learner.group
        unread = dict.fromkeys(own.table.keys() - {"rewards", "valid", "ended", "next_values"})
        rollout = replace(own, **unread).map(arrays.on_host)
        rewards = rollout.rewards[rollout.valid]
        found = [rewards != rewards[:1], rollout.ended & rollout.valid, rollout.terminated]
        vary, end, terminate = (any(group.gather(bool(flags.any()))) for flags in found)
        centred = vary and end and not terminate
        if centred and group.rank == 0:
            note(
                "train.center_rewards = auto is true, as episodes are short and only truncated. If "
                "no reward comes long after its cause, --train.gamma 0.9 may learn more."
            )
        return centred
