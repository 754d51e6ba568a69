"""Shows a sweep: a live table in a terminal, a line for each run elsewhere, and a plot."""

import contextlib
import io
import sys
import time
from collections.abc import Iterator, Sequence

from rich.text import Text

from puffer_train.config import Config
from puffer_train.report.dashboard import FAINT, LABEL, TITLE, VALUE
from puffer_train.report.plot import new_chart
from puffer_train.report.terminal import LivePicture
from puffer_train.report.text import aligned, count, duration, printable, rounded, short_name
from puffer_train.sweep.ranking import Goal, Leader, Standings
from puffer_train.sweep.records import History, Options, Run, Show

_BEST_ROWS, _LATEST_ROWS = 8, 4
_TRIALS, _FRONT, _BEST = "#5f87af", "#00afd7", "#d75f00"


def labels(names: Sequence[str]) -> list[str]:
    """Keys without their sections, where that leaves them distinct."""
    short = [name.partition(".")[2] for name in names]
    return [key if short.count(key) == 1 else name for key, name in zip(short, names, strict=True)]


def plain_lines(goal: Goal, earlier: History) -> Show:
    shown = {run.name for run in earlier.runs if run.state != "running"}

    def show(history: History) -> None:
        for run in history.runs:
            if run.state != "running" and run.name not in shown:
                shown.add(run.name)
                print(printable(_line(run, goal)), file=sys.stderr, flush=True)

    return show


def _line(run: Run, goal: Goal) -> str:
    outcome = f"{run.state}: {run.reason or ''}".partition("\n")[0]
    if run.state == "scored":
        outcome = f"{goal.metric} {rounded(run.score)} in {run.seconds:.3g}s"
        outcome += f" ({run.engine}, {run.device})"
    values = " ".join(map("{}={}".format, labels(list(run.values)), run.values.values()))
    return f"{run.name} {outcome}" + (f" | {values}" if run.rerun is None else "")


@contextlib.contextmanager
def live_table(title: str, goal: Goal, options: Options) -> Iterator[Show]:
    latest, began = History([], []), time.monotonic()

    def show(history: History) -> None:
        nonlocal latest
        latest = history

    def picture(width: int, height: int) -> Text:
        lines = table(title, goal, options, latest, time.monotonic() - began)
        return Text("\n", no_wrap=True, overflow="ellipsis").join(lines[: max(1, height - 1)])

    with contextlib.closing(LivePicture(picture)):
        yield show


def table(title: str, goal: Goal, options: Options, history: History, seconds: float) -> list[Text]:
    done = len(history.trials) - history.count("running")
    status = [
        f"{done} of {max(options.trials, done)} trials",
        f"{history.count('pruned')} pruned",
        f"{history.count('failed')} failed",
        f"{sum(run.state != 'running' for run in history.reruns)} reruns",
        duration(seconds),
        *sorted({f"{run.engine} on {run.device}" for run in history.scored}),
    ]
    lines = [Text(printable(f"{title}: {goal}"), TITLE), Text(printable(" · ".join(status)), LABEL)]
    if not history.trials:
        return lines
    standings = Standings(history, goal, options)
    best = standings.ranked()[:_BEST_ROWS]
    front = {run.trial for run in goal.front(history.scored)}
    fresh = {x.trial.trial: x.score for x in standings.leaders()}
    keys = list(history.trials[0].values)
    rows = [["trial", goal.metric, "reruns", "seconds", "steps", *labels(keys)]] + [
        [
            f"{'* ' * (run.trial in front)}{run.trial}",
            rounded(run.score) if run.state == "scored" else run.state,
            rounded(fresh.get(run.trial)),
            rounded(run.seconds or None),
            count(run.steps or None),
            *(rounded(run.values.get(key)) for key in keys),
        ]
        for run in best + history.trials[-_LATEST_ROWS:]
    ]
    header, *body = aligned(rows)
    lines += [Text(), Text(header, LABEL)]
    lines += [Text(row, VALUE if i == 0 else "") for i, row in enumerate(body[: len(best)])]
    lines += [Text("latest", LABEL), *map(Text, body[len(best) :])]
    return [*lines, Text("* no faster trial is as good · Ctrl-C stops", FAINT)]


def plot(config: Config, goal: Goal, scored: list[Run], best: Leader) -> bytes:
    """Score against seconds with its front, as a PNG file's content."""
    picture, axes = new_chart("seconds of training", goal.metric)
    front = goal.front(scored)
    axes.scatter(*_points(scored), s=14, color=_TRIALS, alpha=0.6, linewidths=0, label="trials")
    axes.step(*_points(front), where="post", color=_FRONT, marker="o", ms=4, label="front")
    label = f"trial {best.trial.trial} on fresh seeds"
    axes.scatter(*_points(best.reruns), marker="*", s=90, color=_BEST, zorder=3, label=label)
    if goal.target is not None:
        axes.axhline(goal.target, color="grey", linestyle="--", linewidth=1, label="target")
    if max(run.seconds for run in scored) > 20 * front[0].seconds:
        numbers = axes.xaxis.get_major_formatter()  # which a new scale would replace
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(numbers)
    axes.set_title(printable(f"{short_name(config.base.env_name or '')}: {goal}"), parse_math=False)
    axes.legend(frameon=False)
    content = io.BytesIO()
    picture.savefig(content, format="png", dpi=130)
    return content.getvalue()


def _points(runs: list[Run]) -> tuple[list[float], list[float | None]]:
    return [run.seconds for run in runs], [run.score for run in runs]
