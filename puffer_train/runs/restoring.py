"""Putting a checkpoint's tensors back into a policy or a whole training."""

from collections.abc import Mapping

import torch
from torch import Tensor

from puffer_train.config import Config, load_config
from puffer_train.core.errors import UsageError
from puffer_train.learn.training import Training
from puffer_train.core.notes import note
from puffer_train.policy import Policy
from puffer_train.runs.ranks import PER_AGENT, Ranks
from puffer_train.runs.saved import SavedRun
from puffer_train.core.spaces import Spaces

POLICY_SHAPE = tuple(
    f"policy.{key}" for key in ("hidden_size", "num_layers", "cell", "normalize_observations")
)
# The step count and the optimiser's moments mean something only under these.
RUN_SHAPE = (*POLICY_SHAPE, "vec.total_agents", "train.horizon", "train.optimizer")


def with_policy_shape(config: Config, saved: SavedRun, device: torch.device) -> Config:
    """For --init: the saved policy's shape, in each key that the config leaves at its default."""
    usual = load_config(None, {"base.env_name": config.base.env_name}).for_device(device)
    taken = {
        key: saved.config[key]
        for key in POLICY_SHAPE
        if config[key] == usual[key] != saved.config[key]
    }
    if taken:
        note(f"The policy takes its shape from {saved.path.name}: {_as_flags(taken)}.")
    return config.replace(taken)


def check_unchanged(saved: SavedRun, config: Config, keys: tuple[str, ...]) -> None:
    before, now = saved.config.to_flat(), config.to_flat()
    if changed := [key for key in keys if before[key] != now[key]]:
        other_way = "" if changed[0] in POLICY_SHAPE else ", or start from its weights with --init"
        raise UsageError(
            f"{saved.path} cannot be used with {_as_flags({key: now[key] for key in changed})}. "
            f"Keep its own {_as_flags({key: before[key] for key in changed})}{other_way}."
        )


def _as_flags(values: Mapping[str, object]) -> str:
    return " ".join(f"--{key} {str(value).lower()}" for key, value in values.items())


def check_spaces(saved: Spaces, source: object, spaces: Spaces, environment: str) -> None:
    if not saved.fits(spaces):
        raise UsageError(
            f"{source} was trained for other spaces than {environment} has.\n"
            f"  trained for: {saved}\n  environment: {spaces}"
        )


def load_weights(policy: Policy, saved: SavedRun) -> None:
    weights = saved.checkpoint.section("policy")
    if problem := _mismatch(policy.state_dict(), weights):
        raise UsageError(f"The weights in {saved.path} are for another policy: {problem}.")
    policy.load_state_dict(weights)


def restore_training(training: Training, saved: SavedRun, state_layout: str, ranks: Ranks) -> None:
    checkpoint = saved.checkpoint
    iteration, rest = divmod(checkpoint.step, training.steps_per_iteration)
    if rest:
        raise UsageError(
            f"{saved.path} was trained with another number of agents than the environment has "
            "now. Use as many as before, or start from its weights with --init."
        )
    if training.total_iterations < iteration:
        raise UsageError(
            f"{saved.path} is at step {checkpoint.step:,}, beyond train.total_timesteps, which "
            "counts from the start of the run. Set it higher than that step."
        )
    live_shared, live_own = _split(training.state_tensors())
    shared, own = _split(checkpoint.tensors)
    if problem := _mismatch(live_shared, shared):
        raise UsageError(f"{saved.path} does not fit this run: {problem}.")
    own = ranks.share_of(own)
    if not state_layout:
        note("A Python environment's state is not saved, so the run goes on with new episodes.")
    elif checkpoint.state_layout != state_layout or _mismatch(live_own, own):
        note("The game's saved state no longer fits it, so the run goes on with new episodes.")
    else:
        copy_into(live_own, own)
    copy_into(live_shared, shared)
    training.restore(iteration)
    for name, value in checkpoint.metrics.items():
        if name.endswith("_seconds") and not name.startswith("env_"):
            training.phase_seconds[name.removesuffix("_seconds")] = value or 0.0


@torch.no_grad()
def copy_into(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])


def _split(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """What all agents share, and what each has of its own."""
    own = {name: tensor for name, tensor in tensors.items() if name.startswith(PER_AGENT)}
    return {name: tensor for name, tensor in tensors.items() if name not in own}, own


def _mismatch(live: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> str | None:
    def form(tensor: Tensor | None) -> str:
        return "absent" if tensor is None else f"{tensor.dtype} {tuple(tensor.shape)}"

    for name in sorted(live.keys() | saved.keys()):
        if (there := form(saved.get(name))) != (here := form(live.get(name))):
            return f"{name} is {there} in the file and {here} here"
    return None
