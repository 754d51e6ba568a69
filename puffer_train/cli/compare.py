"""Say whether one group of runs scores higher than another, with intervals over seeds.

A run counts with the last value that it reported. A group that varies settings counts as one group
for each. The first is compared with each of the others.
"""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from puffer_train.cli import flags
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.evaluation.comparison import FEWEST_SEEDS, improvement, summarized
from puffer_train.report.curves import RunReports, read_run, run_folders, unknown_metric
from puffer_train.report.text import aligned, printable, rounded, short_path
from puffer_train.runs.group import failure_of, is_group, runs_in

_VERDICTS = {
    "higher": "{first} is higher than {other}.",
    "lower": "{first} is lower than {other}.",
    "unclear": "These seeds do not show a difference between {first} and {other}.",
    "too few seeds": f"There are too few seeds to tell {{first}} from {{other}}: train at least "
    f"{FEWEST_SEEDS} of each, with --seeds.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("groups", nargs="+", metavar="GROUP", help="folders of groups, or of single runs")
    add("--metric", metavar="KEY", default="episode_return", help="default: episode_return")
    add("--episodes", type=flags.count, metavar="N", help="score each last checkpoint anew instead")


def run(args: argparse.Namespace) -> dict[str, Any]:
    parts = {label: folders for path in args.groups for label, folders in _parts(path)}
    if len(parts) < len(args.groups):
        raise UsageError("a group is named twice.")
    groups, settings = list[dict[str, Any]](), []
    for label, folders in parts.items():
        runs = [read_run(folder) for folder in folders if _counts(folder)]
        if not runs and len(parts) > len(args.groups):
            note(f"{label} is left out, as none of its runs has trained without failing.")
            continue
        values = _values(label, runs, args)
        if failed := sum(failure_of(folder) is not None for folder in folders):
            note(f"{failed} of the runs of {label} failed. Leaving them out flatters it.")
        if lacking := len(folders) - failed - len(values):
            note(f"{lacking} of the runs of {label} have no {args.metric}, and are left out.")
        own = {"label": label, "runs": len(values), "failed": failed, "values": values}
        groups.append(own | summarized(values))
        settings.append(runs[0].settings)
    if not groups:
        raise UsageError("none of these runs has trained without failing.")
    first, *others = groups
    pairs = [{"over": x["label"]} | improvement(first["values"], x["values"]) for x in others]
    keys = sorted({key for own in settings for key, _ in own.items() ^ settings[0].items()})
    return {
        "metric": args.metric,
        "groups": groups,
        "probability_of_improvement": pairs[0]["probability_of_improvement"] if pairs else None,
        "comparisons": pairs,
        "differences": {key: [own.get(key) for own in settings] for key in keys if "." in key},
    }


def _parts(path: str) -> Iterator[tuple[str, list[Path]]]:
    parts: dict[Path, list[Path]] = {}
    for folder in runs_in(path) if is_group(path) else run_folders(path):
        parts.setdefault(folder.parent if is_group(path) else folder, []).append(folder)
    return ((short_path(home), folders) for home, folders in parts.items())


def _counts(folder: Path) -> bool:
    return (folder / "metrics.jsonl").is_file() and failure_of(folder) is None


def _values(label: str, runs: list[RunReports], args: argparse.Namespace) -> list[float]:
    if not runs:
        raise UsageError(f"{label} has no run that has trained without failing.")
    if early := sum(not run.is_finished for run in runs):
        note(f"{early} of the runs of {label} have not finished, and count as they now are.")
    if args.episodes:
        from puffer_train.evaluation.group import evaluate_runs

        reports = [[row] for row in evaluate_runs([x.folder for x in runs], episodes=args.episodes)]
    else:
        reports = [run.rows for run in runs]
    seen = ([row[args.metric] for row in rows if args.metric in row] for rows in reports)
    if not (values := [own[-1] for own in seen if own]):
        raise unknown_metric(args.metric, [row for rows in reports for row in rows])
    return values


def show(result: Mapping[str, Any]) -> None:
    def span(interval: list[float] | None) -> str:
        return " to ".join(map(rounded, interval)) if interval else "-"

    groups = result["groups"]
    rows = [[result["metric"], "runs", "mean", "95% interval", "IQM", "95% interval"]]
    for group in groups:
        mean, iqm = rounded(group["mean"]), rounded(group["iqm"])
        figures = mean, span(group["ci95"]), iqm, span(group["iqm_ci95"])
        rows.append([group["label"], str(group["runs"]), *figures])
    print(*aligned(rows), sep="\n")
    if result["differences"]:
        print("\nThey differ in:")
        for key, values in result["differences"].items():
            print(printable(f"  {key}: {' | '.join(x or 'not set' for x in values)}"))
    elif len(groups) > 1:
        print("\nTheir configs are the same.")
    for pair in result["comparisons"]:
        verdict = _VERDICTS[pair["verdict"]].format(first=groups[0]["label"], other=pair["over"])
        chance = f"{pair['probability_of_improvement']:.2f}"
        if pair["verdict"] != "too few seeds":
            chance += " (95% interval {:.2f} to {:.2f})".format(
                *pair["probability_of_improvement_ci95"]
            )
        print(f"\n{printable(verdict)}\nProbability of improvement: {chance}.")
    if len(groups) == 1 and groups[0]["runs"] < FEWEST_SEEDS:
        print(f"\nThere are too few seeds to trust an interval: train at least {FEWEST_SEEDS}.")
