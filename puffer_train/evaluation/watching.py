"""Showing an evaluation's first episode, as a video, in the terminal or in a window."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from puffer_train.backend.arrays import on_host
from puffer_train.collect.base import Collector
from puffer_train.core.environment import Environment
from puffer_train.core.errors import UsageError

if TYPE_CHECKING:
    from puffer_train.render import Screen

VideoPath = str | os.PathLike[str] | None


def check_outputs(video: VideoPath, render: str | None) -> None:
    if render not in (None, "terminal", "window"):
        raise UsageError(f"render must be 'terminal' or 'window', not {render!r}.")


def watch(
    environment: Environment, collector: Collector, video: VideoPath, render: str | None, steps: int
) -> None:
    """Play one step at a time, until the first agent's episode ends or the window is closed."""
    with contextlib.ExitStack() as stack:
        screens = [stack.enter_context(screen) for screen in _screens(environment, video, render)]
        for _ in range(steps):
            frame = environment.frame()
            for screen in screens:
                screen.add(frame)
            collector.collect()
            if on_host(environment.totals[0])[0] > 0 or not all(screen.open for screen in screens):
                break


def _screens(environment: Environment, video: VideoPath, render: str | None) -> Iterator[Any]:
    rate = environment.frames_per_second
    if video:
        from puffer_train.render.video import Video

        yield Video(Path(video), rate)
    if render:
        yield open_screen(render, rate, environment.name)


def open_screen(kind: str, rate: float, title: str) -> "Screen":
    if kind == "terminal":
        from puffer_train.render.terminal import TerminalScreen

        return TerminalScreen(rate)
    from puffer_train.render.window import Window

    return Window(rate, title)
