"""Reads runs' curves from their folders, and joins the runs that differ only in their seed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from puffer_train.config import ini
from puffer_train.config.names import suggestion
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.report.progress import numbers_in
from puffer_train.report.text import short_name

_NOT_A_DIFFERENCE = (
    "base.seed",
    "base.run_dir",
    "base.checkpoint_seconds",
    "base.keep_checkpoints",
    "sweep.",
)
_MAX_POINTS = 1000
_MAX_LABEL_KEYS = 3


@dataclass(frozen=True)
class RunReports:
    folder: Path
    settings: dict[str, str]
    rows: list[dict[str, float]]


@dataclass(frozen=True)
class Curve:
    """The median of one or more runs, and the band from their lowest to their highest."""

    label: str
    runs: list[str]
    x: np.ndarray
    median: np.ndarray
    low: np.ndarray
    high: np.ndarray


def read_curves(paths: Sequence[str], metric: str, against: str) -> list[Curve]:
    runs = [_read_run(folder) for folder in dict.fromkeys(_folder(Path(path)) for path in paths)]
    groups: dict[tuple[tuple[str, str], ...], list[RunReports]] = {}
    lacking = []
    for run in runs:
        if any(metric in row and against in row for row in run.rows):
            groups.setdefault(tuple(sorted(run.settings.items())), []).append(run)
        else:
            lacking.append(str(run.folder))
    if not groups:
        known = sorted({key for run in runs for row in run.rows for key in row})
        advice = suggestion(metric, known) or f" They have: {', '.join(known) or 'no reports yet'}."
        raise UsageError(f"none of these runs has a value for {metric!r}.{advice}")
    if lacking:
        note(f"Left out, as they have no value for {metric}: {', '.join(lacking)}.")
    labels = _labels(list(groups.values()))
    return [
        _join(label, group, metric, against)
        for label, group in zip(labels, groups.values(), strict=True)
    ]


def _folder(path: Path) -> Path:
    path = path.expanduser().resolve()
    for folder in (path, *(path.parents[:2] if path.is_file() else ())):
        if (folder / "metrics.jsonl").is_file():
            return folder
    inside = any(path.glob("*/metrics.jsonl"))
    advice = f" For the runs in it, write {path}/*" if inside else ""
    raise UsageError(f"{path} is not a run folder: it has no metrics.jsonl.{advice}")


def _read_run(folder: Path) -> RunReports:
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
        return RunReports(folder, {"run": folder.name}, rows)
    entries = ini.read_file(folder / "config.ini")
    settings = {e.name: str(e.value) for e in entries if not e.name.startswith(_NOT_A_DIFFERENCE)}
    return RunReports(folder, settings, rows)


def _labels(groups: list[list[RunReports]]) -> list[str]:
    """The environment and the few settings that differ; where many do, the folder's name."""
    labels = []
    for group in groups:
        own = group[0].settings
        env = own.get("base.env_name", "none")
        peers = [g[0].settings for g in groups if g[0].settings.get("base.env_name") == env]
        keys = sorted({key for peer in peers for key, _ in peer.items() ^ own.items()})
        words = [f"{key.rpartition('.')[2]}={own.get(key, 'default')}" for key in keys]
        if env == "none" or len(words) > _MAX_LABEL_KEYS:
            label = group[0].folder.name
        else:
            label = " ".join([short_name(env), *words])
        labels.append(f"{label} (median of {len(group)})" if len(group) > 1 else label)
    return labels


def _join(label: str, group: list[RunReports], metric: str, against: str) -> Curve:
    lines = []
    for run in group:
        points = {row[against]: row[metric] for row in run.rows if metric in row and against in row}
        lines.append(np.array(sorted(points.items()), dtype=float).T)
    x = np.unique(np.concatenate([line[0] for line in lines]))
    if len(x) > _MAX_POINTS:
        x = x[np.linspace(0, len(x) - 1, _MAX_POINTS).astype(int)]
    # A run counts only over the stretch that it has reported, and each x is some run's own.
    values = np.array([np.interp(x, own_x, y, left=np.nan, right=np.nan) for own_x, y in lines])
    return Curve(
        label,
        [str(run.folder) for run in group],
        x,
        np.nanmedian(values, axis=0),
        np.nanmin(values, axis=0),
        np.nanmax(values, axis=0),
    )
