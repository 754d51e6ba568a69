"""The settings that follow from what kind of environment a run has."""

from typing import Any

from puffer_train.config import Config
from puffer_train.config.task_defaults import (
    FEWEST_OF_A_SIMULATOR,
    defaults_of,
    open_keys,
    simulator_minibatch,
)
from puffer_train.core.device import Device
from puffer_train.core.environment import Environment
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.core.registries import is_ale
from puffer_train.core.spaces.groups import ObservationKeys
from puffer_train.environments import is_native
from puffer_train.runs.saved import POLICY_SHAPE, SavedRun

_FEWEST_ITERATIONS = 100  # that a simulator's number of worlds leaves a short run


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


def total_agents(config: Config, source: Any) -> int:
    takes_default = is_ale(source) and "vec.total_agents" in open_keys(config)
    return defaults_of("atari")["vec.total_agents"] if takes_default else config.vec.total_agents


def simulator_agents(config: Config, device: Device) -> int | None:
    """How many there are to be, if the environment turns out to be a simulator on the GPU."""
    if device.type != "cuda" or "vec.total_agents" not in (keys := open_keys(config)):
        return None
    usual = defaults_of("simulator")
    agents: int = usual["vec.total_agents"]
    train = config.replace({key: x for key, x in usual.items() if key in keys}).train
    while agents >= FEWEST_OF_A_SIMULATOR:
        if agents * train.horizon * _FEWEST_ITERATIONS <= train.total_timesteps:
            return agents
        agents //= 2
    return None


def settled(
    config: Config,
    environment: Environment,
    processes: int,
    init: SavedRun | None,
    resumed: SavedRun | None,
) -> dict[str, Any]:
    """Values for keys that the user has left open."""
    if config.train.terminal_on_life_loss and not environment.has_lives:
        raise UsageError(
            "train.terminal_on_life_loss is for ALE's and EnvPool's Atari games, and "
            f"{environment.name} is none."
        )
    values = {} if resumed else _by_kind(config, environment, processes, bool(init))
    if config.policy.critic == "auto":
        sees_more = environment.spaces is not environment.actor_spaces
        usual = "separate" if sees_more or config.policy.critic_observations else "shared"
        values.setdefault("policy.critic", usual)
    return values


def _by_kind(
    config: Config, environment: Environment, processes: int, has_shape: bool
) -> dict[str, Any]:
    if not environment.kinds:
        return {}
    keys = open_keys(config) - {*POLICY_SHAPE * has_shape}
    keys -= {"policy.critic"} if _plays_others(config) else set()
    keys -= set() if "train.learning_rate" in keys else {"train.target_kl"}  # it would overrule it
    values = {key: x for kind in environment.kinds for key, x in defaults_of(kind).items()}
    agents = environment.num_agents * processes
    if "vec.total_agents" in values:  # it is too late for another number
        values["vec.total_agents"] = agents
    if "simulator" in environment.kinds:
        least = config.train.minibatch_size
        values["train.minibatch_size"] = max(simulator_minibatch(agents), least)
    values = {key: x for key, x in values.items() if key in keys}
    if values:
        listed = ", ".join(f"{key} = {x}" for key, x in values.items())
        note(f"Using the {environment.kinds[-1]} defaults: {listed}.")
    return values


def _plays_others(config: Config) -> bool:
    return bool(config.selfplay.pool_size) or config.selfplay.teams == "separate"
