"""Mistakes in a user's game that the first observation does not show: hangs, pointers, bad rows."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from native_games import header, open_game

import puffer_train as pt
from puffer_train.backend.arrays import on_host
from puffer_train.check import game as checker
from puffer_train.core.device import Device
from puffer_train.core.errors import RunError, UsageError
from puffer_train.games import library

LONG, EARLY, SHORT, LONG_MASK, DEEP, SPEC, RESET, STEP, OBSERVE, MASK = range(10)
ROW_MISTAKES = [
    (LONG, "writes 5 features, and spec.features is 3, at step 5 of .*late.h"),
    (EARLY, "writes before its first feature"),
    (SHORT, "leaves feature 2 of 3 unwritten, at step 5"),
    (LONG_MASK, "`mask` writes past the 2 choices"),
]
SMALL = {"base.device": "cpu", "vec.total_agents": 96, "train.total_timesteps": 6144}


def train(name, overrides=None, **parameters):
    settings = SMALL | {f"env.{key}": x for key, x in parameters.items()} | (overrides or {})
    config = pt.load_config(name, settings)
    with pt.Trainer(config, reporters=[], run_folder=False) as trainer:
        trainer.run()
    return trainer


@pytest.mark.parametrize(("mistake", "message"), ROW_MISTAKES)
def test_a_row_that_goes_wrong_at_one_step_stops_training(mistake, message):
    with pytest.raises(RunError, match=message.replace("step 5", r"step \d+")):
        train(header("late"), mistake=mistake, at=5)


def test_so_does_the_final_observation_of_a_truncated_episode():
    train(header("late"), mistake=LONG, at=9)  # which no episode reaches
    with pytest.raises(RunError, match="writes 5 features"):
        train(header("late"), mistake=LONG, at=8)


def test_rows_are_still_checked_late_in_a_run():
    environment, actions = open_game(header("late"), at=1, time_limit=2), torch.zeros(1, 1)
    for _ in range(2000):
        environment.step(actions)
    environment.raise_fault()
    environment.set_parameter("mistake", SHORT)
    for _ in range(40_000):  # about 20 of the bad rows are expected in the sample
        environment.step(actions)
    with pytest.raises(RunError, match="unwritten"):
        environment.raise_fault()


@pytest.mark.parametrize(("mistake", "message"), ROW_MISTAKES)
def test_and_it_stops_a_gymnasium_loop_at_that_step(mistake, message):
    game = pt.make(header("late"), mistake=mistake)
    game.reset()
    for _ in range(4):
        game.step(0)
    with pytest.raises(RunError, match=message):
        game.step(0)


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_worlds_of_a_cuda_kernel_are_checked_on_the_host(on, request):
    if on == "cpu":
        request.getfixturevalue("emulated_cuda")
    environment = open_game(header("probe"), 40, device=Device(on), use_cuda=True, fault=4)
    actions = torch.zeros(40, 3, device=on)
    environment.step(actions)
    environment.raise_fault()
    environment.step(actions)
    with pytest.raises(RunError, match="leaves feature 6 of 7 unwritten, at step 2"):
        environment.raise_fault()


def start(program):
    """In a process of its own, whose watchdog polls ten times as fast as usual."""
    hurry = "from puffer_train.games import watchdog; watchdog._POLL_SECONDS /= 10\n"
    command = [sys.executable, "-c", f"import puffer_train as pt\n{hurry}{program}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def end_once_it_spins(process, number, stream="stdout", sign="spinning"):
    try:
        assert any(sign in line for line in getattr(process, stream)), process.stderr.read()
        process.send_signal(number)
        said = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 128 + number, said
    assert "late.h has not come back" in said


def playing(mistake):
    return f"""game = pt.make({header("late")!r}, mistake={mistake})
game.reset()
for _ in range(6): game.step(0)"""


@pytest.mark.parametrize("function", [SPEC, RESET, STEP, OBSERVE, MASK])
def test_a_warning_names_a_game_that_hangs_and_ctrl_c_ends_it(function):
    end_once_it_spins(start(playing(function)), signal.SIGINT, "stderr", "late.h has not come back")


def test_a_forked_child_is_watched_too():
    program = f"""import os, sys
pt.make({header("late")!r})
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
import signal
game = pt.make({header("late")!r}, mistake={STEP}, at=1)
game.reset()
signal.signal(signal.SIGINT, lambda *_: None)
signal.alarm(60)
signal.raise_signal(signal.SIGINT)
game.step(0)"""
    process = start(program)
    try:
        assert "late.h has not come back" in process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 130


def test_sigterm_ends_a_run_that_hangs_on_several_threads(tmp_path):
    words = ["train", header("late"), f"--env.mistake={STEP}", "--vec.num_threads=3"]
    words += ["--device=cpu", f"--run-dir={tmp_path}/run"]
    program = f"from puffer_train.cli.main import main; main({words!r})"
    end_once_it_spins(start(program), signal.SIGTERM)


def test_a_stack_overflow_names_the_game():
    # NVRTC lifts this process's limit, and without one the stack would grow until memory is gone.
    limit = "import resource; resource.setrlimit(resource.RLIMIT_STACK, (2**23, 2**23))\n"
    process = start(limit + playing(DEEP))
    assert "late.h crashed" in process.communicate()[1] and process.returncode == 1


def test_the_check_names_the_line_of_an_endless_loop(monkeypatch):
    monkeypatch.setattr(checker.sanitizers, "_PLAY_SECONDS", 1)
    monkeypatch.setattr(checker.sanitizers, "_PATIENCE_SECONDS", 1)
    (finding,) = checker.check_native(header("late"), {"mistake": STEP}, 10, 0).findings
    lines = Path(header("late")).read_text().splitlines()
    line = next(i for i, text in enumerate(lines, 1) if "the endless loop" in text)
    assert "may never end" in finding.problem and f"late.h:{line}" in finding.problem


def game_with(folder, members, reset="", observed="0"):
    path = folder / "own.h"
    path.write_text(f"""#include "game/contract.h"
struct Game {{
  static constexpr int version = 1;
  struct Parameters {{}};
  float cells[4];
  static puffer::Spec spec(const Parameters&) {{
    puffer::Spec spec;
    spec.features = 1, spec.add_head(2);
    return spec;
  }}
  void reset(const Parameters&, puffer::Random&) {{ {reset}; }}
  void step(const Parameters&, puffer::Step&) {{}}
  void observe(const Parameters&, int, float* out) const {{ *out = {observed}; }}
  {members};
}};""")
    return str(path)


@pytest.mark.parametrize(
    ("members", "name"),
    [
        ("float* unset", "unset"),
        ("using Link = const char*; struct { union { int n; Link to[2]; }; } all[3]", "all.to"),
        ("private: puffer::Array<int> table", "table.data"),
        ('static constexpr const char* name = "x"; union { int n; float f; } u; long big', ""),
    ],
)
def test_a_pointer_is_found_wherever_it_lies_in_the_state(tmp_path, members, name):
    assert library._first_pointer(Path(game_with(tmp_path, members))).decode() == name


def test_a_pointer_is_told_by_the_check_and_by_a_resume_which_starts_new_episodes(tmp_path, caplog):
    game = game_with(tmp_path, "float* head", "head = cells", "*head")
    (finding,) = checker.check_native(game, {}, 10, 0).findings
    assert finding.level == "error" and "a pointer, `head`" in finding.problem

    config = pt.load_config(game, SMALL | {"base.run_dir": str(tmp_path / "run")})
    with pt.Trainer(config, reporters=[]) as trainer:
        trainer.run()
    assert caplog.text.count("pointer, `head`") == 1
    pt.Trainer.resume(tmp_path / "run", reporters=[]).close()
    assert "goes on with new episodes" in caplog.text


@pytest.mark.parametrize(
    ("body", "wrong"),
    [
        ('r.add(ended ? "won" : "lost", 1)', True),
        ('if (ended) r.add("won", 1)', True),
        ('r.add("won", ended), r.add("lost", !ended)', False),
    ],
)
def test_the_check_finds_metrics_whose_names_change(tmp_path, body, wrong):
    members = (
        f"bool ended; void report(const Parameters&, int, puffer::Report& r) const {{ {body}; }}"
    )
    game = Path(game_with(tmp_path, members))
    ending = "puffer::Step& step) { ended = true, step.end(); }"
    game.write_text(game.read_text().replace("puffer::Step&) {}", ending))
    findings = checker.check_native(str(game), {}, 10, 0).findings
    assert any("`report` adds other names" in each.problem for each in findings) == wrong


def test_the_check_finds_an_address_that_is_kept_as_a_number(tmp_path):
    game = game_with(tmp_path, "long head", "head = long(cells)", "*(float*)head")
    (finding,) = checker.check_native(game, {}, 10, 0).findings
    assert "use-after-free" in finding.problem and "own.h:13" in finding.problem


def test_a_reference_in_the_state_is_refused_in_plain_words(tmp_path):
    with pytest.raises(UsageError, match="cannot hold a reference"):
        checker.check_native(game_with(tmp_path, "float& head = cells[0]"), {}, 10, 0)


@pytest.mark.parametrize("on", ["cpu", "emulator", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_world_larger_than_a_stack_plays_and_starts_anew(on, request):
    if on == "emulator":
        request.getfixturevalue("emulated_cuda")
    device = Device("cpu" if on == "emulator" else on)
    environment, seen = open_game(header("large"), 2, device=device, use_cuda=on != "cpu"), []
    for _ in range(6):
        environment.step(torch.zeros(2, 1, device=device))
        seen.append(on_host(environment.observed.features).tolist())
    assert seen == [[[3, visits]] * 2 for visits in (1, 2, 3, 4, 0, 1)]


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_and_it_trains(on):
    sizes = {"vec.total_agents": 4, "train.total_timesteps": 512, "base.device": on}
    assert train(header("large"), sizes).step == 512
