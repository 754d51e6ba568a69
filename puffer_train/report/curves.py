"""Runs' curves: read from their folders, and joined over seeds."""

import contextlib
import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors

from puffer_train.config import ini, recorded
from puffer_train.config.config import kind_of
from puffer_train.config.sections import ADDED_KEYS
from puffer_train.core.errors import UsageError, did_you_mean
from puffer_train.core.notes import note
from puffer_train.report.progress import numbers_in
from puffer_train.report.text import short_name
from puffer_train.runs.group import is_group, runs_in

_NOT_A_DIFFERENCE = (
    "base.seed",
    "base.run_dir",
    "base.checkpoint_seconds",
    "base.keep_checkpoints",
    "vec.summed_metrics",
    "eval.video",
    "play.",
    "sweep.",
)
_UNNAMED = ("none", "environment")  # of an environment from Python: not saved yet, or a lambda
_MAX_POINTS = 1000
_MAX_LABEL_KEYS = 3


@dataclass(frozen=True)
class RunReports:
    folder: Path
    seed: str | None
    settings: dict[str, str]  # all else that is known to have decided the run
    rows: list[dict[str, float]]

    @property
    def is_finished(self) -> bool:
        """One with an eval.target may have ended early."""
        total = float(self.settings.get("train.total_timesteps", 0))
        has_target = self.settings.get("eval.target", "none") != "none"
        return has_target or any(row.get("step", 0) >= total for row in self.rows[-1:])


@dataclass(frozen=True)
class Curve:
    """The median of one or more runs, their lowest and highest, and the median's 95% interval."""

    label: str
    runs: list[str]
    x: np.ndarray
    median: np.ndarray
    low: np.ndarray
    high: np.ndarray
    ci95_low: np.ndarray
    ci95_high: np.ndarray


def read_curves(paths: Sequence[str], metric: str, against: str) -> list[Curve]:
    """`metric` against another, such as "step"."""
    runs = [*map(read_run, dict.fromkeys(x for path in paths for x in run_folders(path)))]
    groups: dict[tuple[tuple[str, str], ...], list[RunReports]] = {}
    lacking = []
    for run in runs:
        if any(metric in row and against in row for row in run.rows):
            groups.setdefault(tuple(sorted(run.settings.items())), []).append(run)
        else:
            lacking.append(str(run.folder))
    if not groups:
        raise unknown_metric(metric, [row for run in runs for row in run.rows])
    if lacking:
        note(f"Left out, as they have no value for {metric}: {', '.join(lacking)}.")
    seeds = [part for group in groups.values() for part in _seeds_of_one_run(group)]
    labelled = zip(_labels(seeds), seeds, strict=True)
    return [_join(name, group, metric, against) for name, group in labelled]


def unknown_metric(metric: str, reports: Sequence[Mapping[str, float]]) -> UsageError:
    known = sorted({key for row in reports for key in row})
    advice = did_you_mean(metric, known) or f" They have: {', '.join(known) or 'no reports yet'}."
    return UsageError(f"none of these runs has a value for {metric!r}.{advice}")


def run_folders(given: str) -> list[Path]:
    """Of a run, or of those of a group that have begun."""
    path = Path(given).expanduser().resolve()
    if is_group(path):
        return [folder for folder in runs_in(path) if (folder / "metrics.jsonl").is_file()]
    for folder in (path, *(path.parents[:2] if path.is_file() else ())):
        if (folder / "metrics.jsonl").is_file():
            return [folder]
    inside = any(path.glob("*/metrics.jsonl"))
    advice = f" For the runs in it, write {path}/*" if inside else ""
    raise UsageError(f"{path} is not a run folder: it has no metrics.jsonl.{advice}")


def read_run(folder: Path) -> RunReports:
    try:
        lines = (folder / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}.") from error
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append(numbers_in(json.loads(line)))
        except (ValueError, AttributeError, OverflowError, RecursionError):
            if line.strip() and line.endswith(b"\n"):  # a live run's last line may be half written
                note(f"{folder / 'metrics.jsonl'}:{number} is not a report, and is skipped.")
    if not (folder / "config.ini").exists():
        return RunReports(folder, None, {"base.env_name": str(folder)}, rows)
    written = {key: kind_of(key).write(x) for key, x in ADDED_KEYS.items()}
    written |= {e.name: str(e.value) for e in ini.read_file(folder / "config.ini")}
    settings = {k: v for k, v in written.items() if not k.startswith(_NOT_A_DIFFERENCE)}
    # Such as the weights that it began with, or the step at which it was extended.
    settings["remarks"] = "; ".join(recorded.remarks_in(folder / "config.ini"))
    saved = _saved_facts(folder)
    name = saved.pop("environment", "none")
    if settings.get("base.env_name", "none") == "none":
        settings["base.env_name"] = name
    return RunReports(folder, written.get("base.seed"), settings | saved, rows)


def _saved_facts(folder: Path) -> dict[str, str]:
    """What the newest checkpoint knows of a run, and config.ini does not."""
    files = folder.glob("checkpoints/step-*.safetensors")
    for file in sorted(files, key=lambda file: (len(file.name), file.name), reverse=True):
        damage = (OSError, ValueError, KeyError, TypeError, AttributeError)
        with contextlib.suppress(safetensors.SafetensorError, *damage):
            with safetensors.safe_open(file, "numpy") as checkpoint:
                saved = checkpoint.metadata()
            changes = json.loads(saved["changes"]).items()
            return {
                "environment": str(json.loads(saved["environment"])),
                **{key: saved[key] for key in ("spaces", "state_layout", "own_code")},
                **{f"{key}(set)": str(value) for key, value in changes},
            }
    return {}


def _seeds_of_one_run(group: list[RunReports]) -> list[list[RunReports]]:
    """`group` whole, or each run alone where equal settings do not show that they are seeds."""
    if len(group) == 1:
        return [group]
    if len({run.seed for run in group}) < len(group):
        reason = "some share a seed. To join them, name one run for each seed"
    elif group[0].settings["base.env_name"] in _UNNAMED:
        reason = "their environments have no name. To join such runs, give Trainer a named function"
    else:
        return [group]
    note(f"{', '.join(run.folder.name for run in group)} are drawn apart, as {reason}.")
    return [[run] for run in group]


def _labels(groups: list[list[RunReports]]) -> list[str]:
    """The environment and the few settings that differ; where that is unclear, the folder."""
    labels = []
    for group in groups:
        own = group[0].settings
        env = own["base.env_name"]
        peers = [g[0].settings for g in groups if g[0].settings["base.env_name"] == env]
        differing = {key for peer in peers for key, _ in peer.items() ^ own.items()}
        keys = sorted(key for key in differing if "." in key)
        words = [f"{key.rpartition('.')[2]}={own.get(key, 'default')}" for key in keys]
        is_clear = env not in _UNNAMED and len(words) <= _MAX_LABEL_KEYS
        labels.append(" ".join([short_name(env), *words]) if is_clear else "")
    return [
        (label if label and labels.count(label) == 1 else group[0].folder.name)
        + f" (median of {len(group)})" * (len(group) > 1)
        for label, group in zip(labels, groups, strict=True)
    ]


def _join(label: str, group: list[RunReports], metric: str, against: str) -> Curve:
    lines = []
    for run in group:
        points = {row[against]: row[metric] for row in run.rows if metric in row and against in row}
        lines.append(np.array(sorted(points.items()), dtype=float).T)
    x = np.unique(np.concatenate([line[0] for line in lines]))
    if len(x) > _MAX_POINTS:
        x = x[np.linspace(0, len(x) - 1, _MAX_POINTS).astype(int)]
    # A run counts only over the steps that it has reported, and each x is some run's own.
    values = np.array([np.interp(x, own_x, y, left=np.nan, right=np.nan) for own_x, y in lines])
    band = [summary(values, axis=0) for summary in (np.nanmedian, np.nanmin, np.nanmax)]
    band += _median_interval(values)
    return Curve(label, [str(run.folder) for run in group], x, *band)


def _median_interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each column, by order statistics, which assume nothing of how seeds are distributed."""
    ordered, counts = np.sort(values, axis=0), np.isfinite(values).sum(0)
    outside, columns = np.array([*map(_runs_outside, counts.tolist())]), np.arange(len(counts))
    return ordered[outside, columns], ordered[counts - 1 - outside, columns]


@functools.cache
def _runs_outside(count: int) -> int:
    """At either end of the interval. Up to 8 runs, it is their whole range."""
    outside, ways = 0, 1 + count
    while 40 * ways <= 2**count:
        outside += 1
        ways += math.comb(count, outside + 1)
    return outside
