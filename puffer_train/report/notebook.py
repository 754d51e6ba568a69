"""The dashboard in a notebook's cell."""

import io
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console

from puffer_train.report import frame
from puffer_train.report.base import RunInfo
from puffer_train.report.progress import Progress
from puffer_train.report.usage import Usage

_PERIOD = 1.0  # seconds between pictures
_SIZE = (88, 27)
_HTML = '<pre style="font-family:Menlo,Consolas,monospace;line-height:1.15">{code}</pre>'


class NotebookProgress:
    """One output, updated in place, in the cell that starts or continues the run."""

    def start(self, info: RunInfo) -> None:
        from IPython.display import display

        self._progress, self._usage = Progress(info), Usage(info.device)
        self._output = display(self._picture("starting"), raw=True, display_id=True)

    def report(self, metrics: Mapping[str, Any]) -> None:
        self._progress.add(metrics)
        if time.monotonic() - self._drawn_at >= _PERIOD:
            self._output.update(self._picture("an interrupt saves and stops"), raw=True)

    def finish(self, summary: Mapping[str, Any]) -> None:
        hint = "done" if self._progress.fraction == 1 else "stopped"
        self._output.update(self._picture(hint), raw=True)

    def close(self) -> None:
        pass

    def _picture(self, hint: str) -> dict[str, str]:
        self._drawn_at = time.monotonic()
        console = Console(file=io.StringIO(), record=True, width=_SIZE[0], force_jupyter=False)
        console.print(frame.draw(self._progress, self._usage.read(), *_SIZE, hint))
        return {
            "text/plain": console.export_text(clear=False),
            "text/html": console.export_html(inline_styles=True, code_format=_HTML),
        }
