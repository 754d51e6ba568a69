"""Scores many runs, each on the same episodes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from puffer_train.core import notes
from puffer_train.core.errors import UsageError
from puffer_train.evaluation.intervals import mean_and_interval
from puffer_train.evaluation.scoring import evaluate
from puffer_train.policy import Code
from puffer_train.runs.folder import list_checkpoints
from puffer_train.runs.group import failure_of, runs_in
from puffer_train.runs.saved import open_run


def evaluate_runs(
    folders: Sequence[Path], best: bool = False, code: tuple[Code, Code] = (None, None), **how: Any
) -> list[dict[str, Any]]:
    """`code` is the user's own encoder and policy, and `how` holds `evaluate`'s arguments."""
    results = []
    with notes.only(notes.first_of_its_kind()):
        for folder in folders:
            saved = open_run(folder, best=best)
            own = how | {"env": saved.environment(how.get("env"))}
            result = evaluate(saved.load_policy(*code), **own).to_dict()
            results.append(result | {"checkpoint": str(saved.path)})
    return results


def evaluate_group(path: str, **how: Any) -> dict[str, Any]:
    """The fields of `eval GROUP --json`."""
    members = runs_in(path)
    if len({folder.parent for folder in members}) > 1:
        raise UsageError(
            f"{path} varies settings, so it has no one score. Name one of its folders, such as "
            f"{next(iter(members)).parent}, or run: puffer compare {path} --episodes 1024"
        )
    failed = [folder for folder in members if failure_of(folder) is not None]
    ready = [folder for folder in members if folder not in failed and list_checkpoints(folder)]
    if not ready:
        raise UsageError(f"{path} has no checkpoint yet of a run that has not failed.")
    if len(ready) < len(members):
        unsaved = len(members) - len(ready) - len(failed)
        notes.note(f"Left out: {len(failed)} runs that failed, and {unsaved} with no checkpoint.")
    results = evaluate_runs(ready, **how)
    runs = [x | {"seed": members[folder].seed} for folder, x in zip(ready, results, strict=True)]
    mean, interval = mean_and_interval([run["episode_return"] for run in runs])
    overall = {"episode_return": mean, "episode_return_ci95": interval, "failed": len(failed)}
    return {"runs": runs, "run_dir": str(Path(path).expanduser().absolute())} | overall
