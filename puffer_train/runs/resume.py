"""What a stopped run goes on from, with which settings, and putting its state back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.config import Config, recorded
from puffer_train.config.config import entries_of, respelt
from puffer_train.config.sections import USUAL
from puffer_train.core.errors import UsageError
from puffer_train.core.hooks import RunState
from puffer_train.core.notes import note
from puffer_train.core.schema import PER_AGENT, RATE_CONTROL
from puffer_train.runs.assembly import Parts
from puffer_train.runs.checkpoint import storable
from puffer_train.runs.folder import CONFIG, RunFolder
from puffer_train.runs.ranks import Ranks
from puffer_train.runs.saved import CODE_KEYS, RunPath, SavedRun, announce, find_saved, mismatch

# Keys that leave the weights as they would have been.
_BYSTANDERS = (
    "base.run_dir",
    "base.checkpoint_seconds",
    "base.keep_checkpoints",
    "vec.num_workers",
    "vec.summed_metrics",
    *("eval.every_steps", "eval.episodes", "eval.greedy", "eval.video"),
    "play.",
    "sweep.",
)


@dataclass
class Resumption:
    config: Config  # as config.ini is to hold it
    changes: dict[str, Any] = field(default_factory=dict)  # made by `Trainer.set`, over `config`
    saved: SavedRun | None = None  # None if the run was stopped before its first checkpoint
    in_place: bool = False  # in its own folder, not from a lone file
    folder: RunFolder | None = None  # that folder, locked; in rank 0 alone
    code: dict[str, str | None] = field(default_factory=dict)  # what the folder's config.ini names
    config_file: Path | None = None
    remarks: list[str] = field(default_factory=list)  # why `config` alone does not repeat the run

    def check_code(self, config: Config, env: Any) -> None:
        """`config` and `env` are what the run is about to be made from."""
        if self.saved and env is None and config.base.env_name is None:
            self.saved.environment(None)  # says what is lacking
        for key, name in self.code.items():
            if config[key] == name:
                announce(name, self.config_file)


def plan_resume(run: RunPath, overrides: Mapping[str, Any] | None, ranks: Ranks) -> Resumption:
    """Only rank 0 reads the run, so other machines need not see its files."""
    folder: RunFolder | None = None

    def read() -> Resumption:
        nonlocal folder
        path = Path(run).expanduser()
        if (path / CONFIG).is_file():
            folder = RunFolder(path)  # first, so that no live run moves on from what is read
        try:
            return _plan(path, overrides, in_place=folder is not None)
        except BaseException:
            if folder:
                folder.unlock()
            raise

    plan = ranks.by_first(read)
    plan.folder = folder
    return plan


def _plan(path: Path, overrides: Mapping[str, Any] | None, in_place: bool) -> Resumption:
    saved = find_saved(path)
    config_file = path / CONFIG if in_place else None
    config = (
        (saved.folder_config or saved.config) if saved else recorded.read(path / CONFIG, None)[0]
    )
    code = {key: config[key] for key in CODE_KEYS}
    if saved is None:
        note(f"{path} has no checkpoint, so the run starts from the beginning.")
    entries = respelt(entries_of(overrides), config.base.env_name)
    config = config.layered(entries)
    if in_place and config.base.run_dir and Path(config.base.run_dir).resolve() != path.resolve():
        raise UsageError(
            f"A run folder is resumed where it is. To branch off into {config.base.run_dir}, "
            f"resume one of the files in {path / 'checkpoints'}."
        )
    changes = (
        {key: saved.config[key] for key in saved.checkpoint.changes} if saved and in_place else {}
    )
    for entry in entries:
        changes.pop(entry.name, None)
    remarks = _remarks(saved, config.replace(changes)) if saved else []
    return Resumption(config, changes, saved, in_place, None, code, config_file, remarks)


def _remarks(saved: SavedRun, config: Config) -> list[str]:
    checkpoint = saved.checkpoint
    remarks = [*map(str, checkpoint.remarks)]
    remarks += [f"Trainer.set changed {key}" for key in checkpoint.changes]
    before, now = storable(saved.config.to_flat()), storable(config.to_flat())
    for key, value in now.items() if checkpoint.step else ():
        if value != before.get(key) and not key.startswith((*_BYSTANDERS, *CODE_KEYS)):
            remarks.append(f"{key} was {before.get(key)} until step {checkpoint.step:,}")
    return remarks


def restore(parts: Parts, run: RunState, plan: Resumption, ranks: Ranks) -> None:
    assert plan.saved is not None
    path, checkpoint, environment = plan.saved.path, plan.saved.checkpoint, parts.environment
    iteration, rest = divmod(checkpoint.step, run.steps_per_iteration)
    if rest:
        raise UsageError(
            f"{path} was trained with another number of agents than the environment has "
            "now. Use as many as before, or start from its weights with --init."
        )
    if run.total_iterations < iteration:
        raise UsageError(
            f"{path} is at step {checkpoint.step:,}, beyond train.total_timesteps, which "
            "counts from the start of the run. Set it higher than that step."
        )
    (live_shared, live_own), (shared, own) = _split(parts.saved()), _split(checkpoint.tensors)
    for name in live_shared.keys() ^ shared.keys():
        if name.rpartition(".")[2] in RATE_CONTROL:  # train.target_kl has been turned on or off
            del (shared if name in shared else live_shared)[name]
    if problem := mismatch(live_shared, shared):
        raise UsageError(f"{path} does not fit this run: {problem}.")
    if plan.saved.config.train.gamma is None and checkpoint.step:
        note(
            f"{path} does not record what train.gamma = auto came to. Under a time limit of less "
            f"than 200 steps, that was lower than the {USUAL['gamma']} which it is now."
        )
    own, loss = ranks.share_of(own), None
    if not environment.native:
        loss = f"The state of {environment.name} is not saved"
    elif checkpoint.state_layout != environment.state_layout or mismatch(live_own, own):
        loss = "The game's saved state no longer fits it"
    if loss:
        note(f"{loss}, so the run goes on with new episodes.")
        plan.remarks.append(f"it was resumed with new episodes at step {checkpoint.step:,}")
    parts.restore(shared if loss else shared | own)
    arrays.fill(parts.learner.state.iteration, iteration)
    run.iteration, run.latest = iteration, checkpoint.metrics


def _split(tensors: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
    """What all agents share, and what each has of its own."""
    own = {name: tensor for name, tensor in tensors.items() if name.startswith(PER_AGENT)}
    return {name: tensor for name, tensor in tensors.items() if name not in own}, own
