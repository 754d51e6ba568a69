"""Shows and logs a run. Nothing here sees more of it than its metrics."""

import os
import sys

from puffer_train.report.base import Reporter, RunInfo
from puffer_train.report.progress import PlainLines

__all__ = ["Reporter", "RunInfo", "can_draw_live", "default_reporters", "progress_display"]


def default_reporters() -> list[Reporter]:
    """What a `Trainer` shows when it is given no reporters: progress in a notebook, or nothing."""
    return [progress_display()] if _in_notebook() else []


def progress_display() -> Reporter:
    """The dashboard in a terminal or a notebook, and plain lines anywhere else."""
    if not (_in_notebook() or can_draw_live()):
        return PlainLines()
    from puffer_train.report import dashboard  # rich takes a while to load

    return dashboard.NotebookDashboard() if _in_notebook() else dashboard.Dashboard()


def can_draw_live() -> bool:
    """Whether standard error is a terminal that can show a live picture."""
    return (
        os.name == "posix"
        and os.isatty(2)
        and sys.stderr.isatty()
        and os.environ.get("TERM", "dumb") not in ("dumb", "unknown")
        and sys.stderr.encoding.lower().replace("-", "") == "utf8"
    )


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
