"""What RUN stands for, a run folder or one checkpoint file, and which code it may name."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any

import numpy as np

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.collect.opponent_pool import slot_section
from puffer_train.config import Config, load_config, recorded
from puffer_train.config.sections import ADDED_KEYS
from puffer_train.core.device import CPU, Device
from puffer_train.core.environment import Environment
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.core.spaces import Spaces
from puffer_train.core.teams import Team, check_teams
from puffer_train.engines.critic import CRITIC
from puffer_train.environments import names_user_code
from puffer_train.policy import Code, with_code
from puffer_train.policy.teams import TeamWeights
from puffer_train.policy.weights import Weights, new_weights
from puffer_train.runs.checkpoint import (
    Checkpoint,
    DamagedCheckpointError,
    read_checkpoint,
    untagged,
)
from puffer_train.runs.folder import BEST, CONFIG, newest_checkpoint
from puffer_train.runs.group import is_group, runs_in

if TYPE_CHECKING:
    from puffer_train.policy.module import Policy

RunPath = str | os.PathLike[str]

POLICY_SHAPE = tuple(
    f"policy.{key}" for key in ("hidden_size", "num_layers", "cell", "normalize_observations")
)
POLICY_SHAPE += ("selfplay.teams",)
# The step count and the optimiser's moments mean something only under these.
RUN_SHAPE = (*POLICY_SHAPE, "vec.total_agents", "train.horizon", "train.optimizer")
RUN_SHAPE += ("selfplay.pool_size", "selfplay.latest_share")
RUN_SHAPE += ("policy.critic", "policy.actor_observations", "policy.critic_observations")
CODE_KEYS = ("base.env_name", "policy.encoder", "policy.factory")
_BEFORE_CRITICS = {"policy.critic": ADDED_KEYS["policy.critic"]}
_POLICY_CODE = {"encoder": "encoder", "factory": "policy"}  # [policy] key: Python argument


@dataclass(eq=False)
class TrainedPolicy:
    weights: Weights  # on the CPU
    spaces: Spaces
    config: Config
    config_file: Path | None = None  # of the run folder that it was loaded from

    @property
    def policy(self) -> "Policy":
        """The torch module. Asking for it imports torch."""
        return self.weights.module if self.weights.has_module else self.weights.module.eval()

    @policy.setter
    def policy(self, module: "Policy") -> None:
        self.weights = Weights.of(module, self.spaces)


@dataclass
class SavedRun:
    path: Path  # of the checkpoint
    checkpoint: Checkpoint
    spaces: Spaces
    config: Config  # as in force at the checkpoint; from a lone file, without the user's code
    folder_config: Config | None = None  # as its config.ini has it now
    teams: tuple[Team, ...] = ()  # if each has its own policy

    @classmethod
    def of(cls, agent: TrainedPolicy) -> "SavedRun":
        """As if its policy had been saved. The path serves only to name it in messages."""
        weights = agent.weights
        checkpoint = Checkpoint(weights.saved(), 0, 0.0, {}, {}, "", own_code=weights.own_code)
        config = agent.config.replace({"selfplay.teams": "shared"})  # it may be one team's
        return cls(Path("the given agent"), checkpoint, agent.spaces, config)

    @property
    def config_file(self) -> Path | None:
        return self.path.parents[1] / CONFIG if self.folder_config else None

    def environment(self, given: Any) -> Any:
        """`given`, else the environment that the run may name."""
        if given is not None:
            return given
        if self.config.base.env_name is None:
            raise UsageError(
                f"{self.path} was trained on the user's own environment "
                f"({self.checkpoint.environment[:200]}), and a checkpoint never runs code. "
                "Name it with --env ENV, or in Python with env=."
            )
        announce(self.config.base.env_name, self.config_file)
        return self.config.base.env_name

    def check_policy_code(self, config: Config, encoder: Code, factory: Code) -> None:
        for key, given in (("encoder", encoder), ("factory", factory)):
            if key in self.checkpoint.own_code and not (given or config[f"policy.{key}"]):
                argument = _POLICY_CODE[key]
                raise UsageError(
                    f"{self.path} was trained with the user's own {argument}, and a checkpoint "
                    f"never runs code. Name it with --policy.{key} FILE.py:NAME, or in Python "
                    f"with {argument}=."
                )

    def check_fit(self, environment: Environment, config: Config, fixed: tuple[str, ...]) -> None:
        """`fixed` are the keys that must not have changed."""
        if self.teams and config.selfplay.teams == "separate":
            check_teams(self.teams, self.path, environment.name, environment.teams)
        elif not self.teams:
            check_spaces(self.spaces, self.path, environment)
        before, now = self.config.to_flat(), config.to_flat()
        if changed := [key for key in fixed if before[key] != now[key]]:
            other_way = (
                "" if changed[0] in POLICY_SHAPE else ", or start from its weights with --init"
            )
            raise UsageError(
                f"{self.path} cannot be used with {_as_flags({key: now[key] for key in changed})}. "
                f"Keep its own {_as_flags({key: before[key] for key in changed})}{other_way}."
            )

    def lend_policy_shape(self, config: Config, device: Device) -> Config:
        """For --init: the saved policy's shape, in each key that `config` leaves at its default."""
        usual = load_config(None, {"base.env_name": config.base.env_name}).for_device(device)
        own = {key: self.config[key] for key in POLICY_SHAPE}
        taken = {key: value for key, value in own.items() if config[key] == usual[key] != value}
        if taken:
            note(f"The policy takes its shape from {self.path.name}: {_as_flags(taken)}.")
        return config.replace(taken)

    def load_policy(self, encoder: Code = None, factory: Code = None) -> TrainedPolicy:
        config = with_code(self.config, None, encoder, factory)
        self.check_policy_code(config, encoder, factory)
        for spaces in [team.spaces for team in self.teams] or [self.spaces]:
            self._check_size(spaces)
        for key, given in (("policy.encoder", encoder), ("policy.factory", factory)):
            announce(None if given else config[key], self.config_file)
        weights = (
            TeamWeights.new(self.teams, config, CPU, encoder, factory)
            if self.teams
            else new_weights(self.spaces, config, CPU, encoder, factory)
        )
        self.load_weights(weights)
        for own in weights.each:
            if own.has_module:
                own.module.eval()
        return TrainedPolicy(weights, self.spaces, config, self.config_file)

    def pool(self) -> dict[int, "SavedRun"]:
        """Its past policies, by the step at which each joined."""
        state, members = self.checkpoint.section("selfplay"), {}
        for slot in np.flatnonzero(state.get("is_member", [])).tolist():
            tensors = self.checkpoint.section(slot_section(slot))
            own = replace(self, checkpoint=replace(self.checkpoint, tensors=tensors))
            members[int(state["joined_at"][slot])] = own
        return dict(sorted(members.items()))

    def load_weights(self, weights: Weights) -> None:
        stored = {f"policy.{name}": x for name, x in self.checkpoint.section("policy").items()}
        if problem := mismatch(weights.saved(), stored):
            raise UsageError(f"The weights in {self.path} are for another policy: {problem}.")
        weights.load(stored)

    @property
    def critic_tensors(self) -> dict[str, Array]:
        """A separate critic's weights, named as a policy's are."""
        own = self.checkpoint.section(CRITIC.rstrip("."))
        return {name: x for name, x in own.items() if name.startswith("policy.")}

    def _check_size(self, spaces: Spaces) -> None:
        """A policy far larger than the file's tensors must not be built just to find that out."""
        own, shape = _POLICY_CODE.keys() & self.checkpoint.own_code, self.config.policy
        rows = (
            0
            if "factory" in own
            else shape.hidden_size * shape.num_layers + spaces.layout.head_size
        )
        if not own and not spaces.needs_encoder:
            rows += spaces.layout.features
        claimed = max(rows * shape.hidden_size, spaces.layout.features)
        for part in () if own else spaces.observation_parts:
            if part.leaf.use == "index":
                claimed = max(claimed, int(part.leaf.counts.max()))
        held = sum(map(arrays.size, self.checkpoint.section("policy").values()))
        if claimed > max(held, 2**20):
            raise DamagedCheckpointError(
                self.path,
                f"it describes a policy of {claimed:,} weights or more, and holds {held:,}",
            )


def announce(name: str | None, config_file: Path | None) -> None:
    """A run folder may be someone else's, so code that it names is never run unannounced."""
    if name and config_file and names_user_code(name):
        note(f"Running {name}, which {config_file} names.")


def check_spaces(trained_for: Spaces, source: object, environment: Environment) -> None:
    if not trained_for.fits(environment.actor_spaces):
        raise UsageError(
            f"{source} was trained for other spaces than {environment.name} has.\n"
            f"  trained for: {trained_for}\n  environment: {environment.actor_spaces}"
        )
    for old, new in zip(
        trained_for.action_parts, environment.actor_spaces.action_parts, strict=False
    ):
        ranges = [np.stack([part.leaf.low, part.leaf.high]).ravel() for part in (old, new)]
        if not np.array_equal(ranges[0], ranges[1]):
            note(
                f"{source} was trained for other action bounds than {environment.name} has, so "
                "its actions are mapped onto the new ones."
            )
            break
    if trained_for.layout.masked and not environment.actor_spaces.layout.masked:
        note(f"{source} was trained with action masks, and {environment.name} gives none.")


def mismatch(live: Mapping[str, Array], saved: Mapping[str, Array]) -> str | None:
    def form(tensor: Array | None) -> str:
        return "absent" if tensor is None else f"{arrays.dtype_name(tensor)} {tuple(tensor.shape)}"

    for name in sorted(live.keys() | saved.keys()):
        if (there := form(saved.get(name))) != (here := form(live.get(name))):
            return f"{name} is {there} in the file and {here} here"
    return None


def _as_flags(values: Mapping[str, object]) -> str:
    return " ".join(f"--{key} {str(value).lower()}" for key, value in values.items())


def open_run(run: RunPath, *, best: bool = False) -> SavedRun:
    """A folder stands for its newest checkpoint, or for its `best`."""
    path = Path(run).expanduser()
    saved = _find_best(path.absolute()) if best else find_saved(path)
    if saved is None:
        raise UsageError(f"{run} has no checkpoint yet.")
    return saved


def _find_best(folder: Path) -> SavedRun:
    if (folder / BEST).is_file():
        return _decode(folder / BEST, read_checkpoint(folder / BEST), folder / CONFIG)
    if folder.is_file():
        raise UsageError(f"{folder} is one checkpoint. For a run's best, name its folder.")
    find_saved(folder)  # which says if it is no run
    raise UsageError(
        f"{folder} has no best checkpoint, as it has had no evaluation. Train with "
        "--eval.every_steps N."
    )


def find_saved(path: Path) -> SavedRun | None:
    """None for a run folder that has not saved yet."""
    if not os.path.isdir(path):  # noqa: PTH112 (never raises)
        if not os.path.isfile(path):  # noqa: PTH113
            raise UsageError(f"There is no run folder or checkpoint file {path}.")
        return _decode(path.absolute(), read_checkpoint(path), None)
    if is_group(path):
        raise UsageError(f"{path} holds a group of runs. Name one: {next(iter(runs_in(path)))}")
    found = newest_checkpoint(path.absolute())
    if found is None and not (path / CONFIG).is_file():
        inside = sorted(child.parent for child in path.glob(f"*/{CONFIG}"))
        inside = [path.parent] if (path.parent / CONFIG).is_file() else inside
        advice = f" Did you mean {inside[-1]}?" if inside else ""
        raise UsageError(f"{path} is not a run folder: it has no {CONFIG}.{advice}")
    if found is None and (path / "sweep.json").is_file():
        raise UsageError(
            f"{path} holds a sweep, which keeps no weights. Train its best config: "
            f"puffer train --config {path / 'best.ini'}"
        )
    return None if found is None else _decode(*found, path.absolute() / CONFIG)


def _decode(path: Path, checkpoint: Checkpoint, config_file: Path | None) -> SavedRun:
    try:
        typed = {key: untagged(data) for key, data in checkpoint.typed.items()}
        config = Config.from_flat(_BEFORE_CRITICS | checkpoint.config | typed)
        config.replace(checkpoint.changes)
        spaces = Spaces.from_json(json.dumps(checkpoint.spaces))
        teams = Team.all_from(checkpoint.teams)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise DamagedCheckpointError(path, str(error).rstrip(".")) from error
    if not all(
        key.startswith(("train.", "env.")) and key in checkpoint.config
        for key in checkpoint.changes
    ):
        raise DamagedCheckpointError(path, "it changes a key that cannot change mid-run")
    if not all(type(value) in (int, float, NoneType) for value in checkpoint.metrics.values()):
        raise DamagedCheckpointError(path, "one of its metrics is not a number")
    name = config.base.env_name
    harmless = None if name is None or names_user_code(name) else name
    config = config.replace(
        dict.fromkeys(CODE_KEYS) | {"base.env_name": harmless, "base.run_dir": None}
    )
    if config_file is None or not config_file.is_file():
        return SavedRun(path, checkpoint, spaces, config, teams=teams)
    own, in_force = recorded.read(config_file, config, checkpoint.changes)
    assert in_force is not None
    in_force = in_force.replace({key: own[key] for key in CODE_KEYS})
    return SavedRun(path, checkpoint, spaces, in_force, own, teams)
