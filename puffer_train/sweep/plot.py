"""A sweep's picture: score against seconds with its front."""

import io

from matplotlib.figure import Figure

from puffer_train.config import Config
from puffer_train.report.text import printable, rounded, short_name
from puffer_train.sweep.goal import Goal
from puffer_train.sweep.leaders import Leader
from puffer_train.sweep.records import Run

_TRIALS, _FRONT, _BEST = "#5f87af", "#00afd7", "#d75f00"


def draw(config: Config, goal: Goal, scored: list[Run], best: Leader) -> bytes:
    """A PNG file's content."""
    picture = Figure((8, 4.8))
    picture.subplots_adjust(left=0.1, right=0.97, top=0.92, bottom=0.11)
    axes = picture.subplots()
    front = goal.front(scored)
    axes.scatter(*_points(scored), s=14, color=_TRIALS, alpha=0.6, linewidths=0, label="trials")
    axes.step(*_points(front), where="post", color=_FRONT, marker="o", ms=4, label="front")
    label = f"trial {best.trial.trial} on fresh seeds"
    axes.scatter(*_points(best.reruns), marker="*", s=90, color=_BEST, zorder=3, label=label)
    if goal.target is not None:
        axes.axhline(goal.target, color="grey", linestyle="--", linewidth=1, label="target")
    if max(run.seconds for run in scored) > 20 * front[0].seconds:
        axes.set_xscale("log")
    axes.xaxis.set_major_formatter(lambda value, _: rounded(float(value)))
    axes.set_xlabel("seconds of training")
    axes.set_ylabel(printable(goal.metric), parse_math=False)
    axes.set_title(printable(f"{short_name(config.base.env_name or '')}: {goal}"), parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    content = io.BytesIO()
    picture.savefig(content, format="png", dpi=130)
    return content.getvalue()


def _points(runs: list[Run]) -> tuple[list[float], list[float | None]]:
    return [run.seconds for run in runs], [run.score for run in runs]
