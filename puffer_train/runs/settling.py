"""The settings that follow from what kind of environment a run has."""

from typing import Any

from puffer_train.config import Config
from puffer_train.core.environment import Environment
from puffer_train.core.errors import UsageError
from puffer_train.core.spaces.groups import ObservationKeys
from puffer_train.environments import is_native
from puffer_train.runs.saved import SavedRun


def observation_keys(config: Config, source: Any) -> ObservationKeys:
    policy = config.policy
    for key in ("policy.actor_observations", "policy.critic_observations"):
        if config[key] and (is_native(source) or config.selfplay.teams == "separate"):
            raise UsageError(f"{key} is for a Python environment whose agents share one policy.")
    if policy.critic_observations and policy.critic == "shared":
        raise UsageError("policy.critic_observations needs policy.critic = separate, or auto.")
    if (policy.critic == "separate" or policy.critic_observations) and _plays_others(config):
        raise UsageError(
            "A separate critic does not go with selfplay.pool_size or selfplay.teams = separate."
        )
    possible = policy.critic != "shared" and not _plays_others(config)
    return ObservationKeys(policy.actor_observations, policy.critic_observations, possible)


def settled(config: Config, environment: Environment, resumed: SavedRun | None) -> dict[str, Any]:
    """Values for keys that the user has left open."""
    if config.policy.critic != "auto":
        return {}
    sees_more = environment.spaces is not environment.actor_spaces
    return {
        "policy.critic": "separate" if sees_more or config.policy.critic_observations else "shared"
    }


def _plays_others(config: Config) -> bool:
    return bool(config.selfplay.pool_size) or config.selfplay.teams == "separate"
