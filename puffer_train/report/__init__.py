"""Shows and logs a run. Nothing here sees more of it than its metrics."""

import sys

from puffer_train.report.base import Reporter, RunInfo

__all__ = ["Reporter", "RunInfo", "default_reporters", "progress_display"]


def default_reporters() -> list[Reporter]:
    """What a `Trainer` shows when it is given no reporters: progress in a notebook, or nothing."""
    return [progress_display()] if _in_notebook() else []


def progress_display() -> Reporter:
    """The dashboard in a terminal or a notebook, and plain lines anywhere else."""
    from puffer_train.report import dashboard, progress, terminal

    if _in_notebook():
        return dashboard.NotebookDashboard()
    return dashboard.Dashboard() if terminal.can_be_drawn_on() else progress.PlainLines()


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
