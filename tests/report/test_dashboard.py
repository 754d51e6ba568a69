import contextlib
import io
import os
import re
import subprocess
import sys
import termios
import textwrap
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.console import Console

from puffer_train.report import RunInfo, dashboard
from puffer_train.report.progress import LEARNING, PlainLines, Progress
from puffer_train.report.text import count, duration, rounded
from puffer_train.report.usage import Gauge, Usage

GAUGES = [Gauge(name, 0.5, "50%") for name in ("CPU", "RAM", "GPU", "VRAM")]


def info(name="breakout"):
    return RunInfo(name, "fused", "cuda:0", 100_000, 0, 33_000, 512, Path("runs/a"), {}, ("score",))


def report(index, **more):
    """Of a run at 2,000 steps a second, which spends a quarter of its time collecting."""
    seconds = index / 2
    metrics = {"step": index * 1000, "seconds": seconds, "sps": 2000, "episode_return": index}
    phases = {"collect_seconds": seconds / 4, "update_seconds": seconds * 3 / 4}
    return metrics | phases | dict.fromkeys(LEARNING, 0.5) | {"score": 7} | more


def picture(reports, width=80, height=24, name="breakout"):
    progress = Progress(info(name))
    for metrics in reports:
        progress.add(metrics)
    console = Console(file=io.StringIO(), width=1000)
    console.print(dashboard.draw(progress, GAUGES, width, height, "a hint"))
    return console.file.getvalue()


def test_the_last_evaluation_stays_beside_the_training_return():
    evaluated = [report(1, eval_return=9, best_eval_return=9), report(2, eval_return=8)]
    text = picture([*evaluated, report(3, eval_return=None)])
    assert "episode_return 3   eval_return 8 best 9" in text


def test_the_picture_holds_the_pace_the_metrics_and_the_machine():
    text = picture(map(report, range(1, 41)))
    for part in (
        "breakout .* fused · cuda:0",
        " 40% ",
        "2k steps/s +40k of 100k steps +20s so far +30s left",
        "episode_return 40",
        "score +7 ",
        "policy_loss +0.5",
        "collect .* 25%",
        "update .* 75%",
        *(f"{gauge.name} .* 50%" for gauge in GAUGES),
    ):
        assert re.search(part, text), part


def test_the_curve_rises_with_the_return_and_ends_where_the_run_is():
    rows = [line[11:-2] for line in picture(map(report, range(1, 51))).splitlines()[5:10]]
    heights = [sum(" ▁▂▃▄▅▆▇█".index(row[column]) for row in rows) for column in range(67)]
    assert heights[:34] == sorted(heights[:34])
    assert (heights[0], heights[33], max(heights[34:])) == (1, 40, 0)


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 60), (60, 20), (30, 10), (12, 4)])
@pytest.mark.parametrize("reports", [0, 1, 100])
def test_the_picture_fits_the_terminal(width, height, reports):
    metrics = {f"図{'x' * 9 * index}": -1.2345e20 for index in range(12)}
    rows = [report(index + 1, **metrics) for index in range(reports)]
    lines = picture(rows, width, height, name="長い" * 60).splitlines()
    assert len(lines) < height
    assert {cell_len(line) for line in lines} == {min(width, 120)}


def test_a_run_whose_episodes_never_end_draws_its_reward_per_step():
    text = picture([report(1, episode_return=None, reward_per_step=0.25, entropy=float("nan"))])
    assert "│ reward_per_step 0.25" in text
    assert "nan" not in text


def test_markup_and_escape_codes_are_shown_as_text(capsys):
    name, metrics = "[bold]a\x1b[2J", report(1, **{"[/x]\x1b[1m": 1})
    lines = PlainLines()
    lines.start(info(name))
    lines.report(metrics)
    for text in (picture([metrics], name=name), capsys.readouterr().err):
        assert r"[bold]a\x1b[2J" in text
        assert r"[/x]\x1b[1m" in text
        assert "\x1b" not in text


def test_plain_lines_come_once_a_tenth(capsys):
    lines = PlainLines()
    lines.start(info())
    for index in range(1, 101):
        lines.report(report(index))
    printed = capsys.readouterr().err.splitlines()
    assert [line[:4] for line in printed[2:]] == [f"{tenth * 10:3}%" for tenth in range(1, 11)]


def test_numbers_round_into_the_next_unit():
    assert [count(x) for x in (999, 999_600, 1_234_567, None)] == ["999", "1M", "1.23M", "-"]
    assert [rounded(x) for x in (861.04, 9999.9, 2e-6, None)] == ["861", "10k", "2.0e-06", "-"]
    assert [duration(x) for x in (0.2, 59.7, 3725)] == ["0.20s", "1m00s", "1h02m"]


@pytest.mark.gpu
def test_the_gpus_use_is_read():
    gauges = {gauge.name: gauge for gauge in Usage("cuda:0").read()}
    assert 0 < gauges["VRAM"].fraction < 1


def in_terminal(body):
    """The rows that a script around a dashboard leaves on an 80 by 50 screen."""
    script = f"""
import os, subprocess, termios, time
from puffer_train.core.notes import note
from puffer_train.report import RunInfo, progress_display
board = progress_display()
board.start(RunInfo("breakout", "ops", "cpu", 100, 0, 1, 1, None, {{}}))
board.report(dict(step=50, seconds=1, episode_return=3))
time.sleep(0.4)
{textwrap.dedent(body)}
board.report(dict(step=100, seconds=2, episode_return=9))
board.finish({{}})
assert os.isatty(1) and os.isatty(2)
print("the end")
"""
    pyte = pytest.importorskip("pyte")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (50, 80))
    env = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    screen = pyte.Screen(80, 50)
    stream = pyte.ByteStream(screen)
    with subprocess.Popen([sys.executable, "-c", script], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                stream.feed(data)
    os.close(ours)
    assert not screen.cursor.hidden
    return [row.rstrip() for row in screen.display if row.strip()]


def test_prints_and_notes_appear_above_one_whole_dashboard():
    rows = in_terminal(r"""
        print("from Python [bold]")
        os.write(1, b"10%\r100% from C \x1b[2J\n")
        time.sleep(0.4)
        subprocess.run(["echo", "from a worker"])
        note("a note")
        time.sleep(0.4)
        board._live._file.write("^C")  # as the terminal echoes it
    """)
    assert rows[:4] == ["from Python [bold]", r"100% from C \x1b[2J", "from a worker", "a note"]
    assert [row[0] for row in rows[4:-1]] == ["╭", *"│" * (len(rows) - 7), "╰"]
    assert "100%" in rows[5]
    assert rows[-1] == "the end"


def test_the_dashboard_follows_a_resize():
    rows = in_terminal("termios.tcsetwinsize(board._live._file, (20, 60))")
    assert {len(row) for row in rows[:-1]} == {60}
    assert len(rows) <= 20


def test_the_last_words_of_a_crash_are_not_lost():
    rows = in_terminal(r"os.write(2, b'assertion failed\n'); os._exit(1)")
    assert rows[-1].endswith("assertion failed")
