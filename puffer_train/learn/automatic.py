"""What `auto` comes to in [train], given what is known of the environment."""

from dataclasses import replace

from puffer_train.config import TrainConfig
from puffer_train.config.sections import USUAL
from puffer_train.core.environment import Traits
from puffer_train.core.notes import note

_LOWEST_GAMMA = 0.9
# A policy that plays itself soon meets only its own favourite positions, and forgets the others.
_SELF_PLAY_ENT_COEF = 0.2


class AutomaticSettings:
    """Fills in the `auto` keys, with a note whenever one leaves or regains its usual value."""

    def __init__(self) -> None:
        self._told = dict(USUAL)

    def fill(self, train: TrainConfig, traits: Traits) -> TrainConfig:
        values = {}
        for key, rule in (("gamma", _gamma), ("ent_coef", _ent_coef)):
            if getattr(train, key) is None:
                values[key], reason = rule(traits)
                if values[key] != self._told[key]:
                    note(f"train.{key} = auto is {values[key]:.3g}, as {reason}.")
        self._told |= values
        return replace(train, **values)  # type: ignore[arg-type]


def _gamma(traits: Traits) -> tuple[float, str]:
    """Looks at most half of a time limit ahead.

    The final observation of a cut-off episode is bootstrapped from but never trained on. With 0.99
    and 25 steps, three quarters of each value would be that guess, which then drifts unchecked.
    """
    if traits.time_limit is None:
        return USUAL["gamma"], "episodes are cut off at several lengths"
    gamma = min(max(1 - 2 / traits.time_limit, _LOWEST_GAMMA), USUAL["gamma"])
    return gamma, f"episodes are cut off after {traits.time_limit} steps"


def _ent_coef(traits: Traits) -> tuple[float, str]:
    coefficient = _SELF_PLAY_ENT_COEF if traits.board_game else USUAL["ent_coef"]
    return coefficient, "the policy plays a board or card game with itself"
