import contextlib
import io
import os
import select
import sys
import termios

import imageio.v2 as imageio
import numpy as np
import pyte
import pytest
import torch
from python_envs import Counter
from scripted import playing

import puffer_train as pt
from puffer_train.core.device import CPU
from puffer_train.core.environment import EnvOptions
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.environments import open_environment
from puffer_train.games import drawing
from puffer_train.games.interface import Shape
from puffer_train.render import Label, LabelledFrame, as_rgb
from puffer_train.render.terminal import TerminalScreen, picture
from puffer_train.render.video import Video
from puffer_train.render.window import Window

RED, BLUE = [255, 0, 0], [0, 0, 255]
BACKGROUND = Shape(Shape.BACKGROUND, 0x0000FF, 0, 0, 60, 40)


def halves(height=33, width=51):
    frame = np.full((height, width, 3), BLUE, np.uint8)
    frame[: height // 2] = RED
    return frame


@pytest.mark.parametrize(
    ("shape", "area", "centre"),
    [
        (Shape(Shape.RECTANGLE, 0xFF0000, 10, 5, 30, 15), 200, (20, 10)),
        (Shape(Shape.RECTANGLE, 0xFF0000, 30, 15, 10, 5), 200, (20, 10)),
        (Shape(Shape.CIRCLE, 0xFF0000, 40, 20, size=10), 100 * np.pi, (40, 20)),
        (Shape(Shape.LINE, 0xFF0000, 10, 30, 50, 30, 4), 160, (30, 30)),
    ],
)
def test_a_shape_covers_its_area_at_its_place(shape, area, centre):
    red = drawing.paint([BACKGROUND, shape], "game")[..., 0] / 255
    rows, columns = np.indices((40, 60)) + 0.5
    assert red.sum() == pytest.approx(area, rel=0.03)
    assert [np.average(x, weights=red) for x in (columns, rows)] == pytest.approx(centre, abs=0.6)


def test_impossible_shapes_are_left_out_and_a_missing_background_is_named():
    broken = [Shape(Shape.CIRCLE, 0xFF0000, x, 1, size=5) for x in (np.nan, np.inf, 1e30)]
    assert (drawing.paint([BACKGROUND, *broken], "game") == BLUE).all()
    with pytest.raises(UsageError, match="canvas.background"):
        drawing.paint(broken, "game")


def test_a_games_text_and_numbers_reach_the_painter(monkeypatch):
    monkeypatch.setattr(drawing, "paint", lambda shapes, *_: [s.text for s in shapes if s.text])
    game = pt.make("cartpole", render_mode="rgb_array", gravity=0, force_mag=0)
    game.reset(seed=0)
    for _ in range(10):
        game.step(0)
    assert game.render() == [b"Step 10"]


@pytest.mark.parametrize(
    "frame", [np.full((2, 2), 0.2), np.full((2, 2, 4), 51), np.full((2, 2, 1), 51.0)]
)
def test_grey_float_and_transparent_frames_become_rgb(frame):
    assert np.array_equal(as_rgb(frame), np.full((2, 2, 3), 51, np.uint8))
    with pytest.raises(UsageError, match="NoneType"):
        as_rgb(None)


def frame_of(render):
    env = Counter()
    env.render = render
    with playing(env, render=True) as (environment, _):
        environment.frame()
        return environment.frame()


@pytest.mark.parametrize(
    "frame",
    [
        halves() / 255,
        halves().tolist(),
        (halves(), halves()[::-1]),
        torch.tensor(halves()[None] / 255, requires_grad=True),
    ],
)
def test_an_environments_frame_arrives_whole(frame, caplog):
    assert np.array_equal(frame_of(lambda: frame), halves()) and not caplog.text


@pytest.mark.parametrize(
    ("pixels", "levels", "message"),
    [
        ([[-1.0], [1.1]], [0, 255], "outside 0 to 1"),
        ([[np.nan], [0.2]], [0, 51], "outside 0 to 1"),
        ([[9], [4000]], [9, 255], "outside 0 to 255"),
        ([[9, 9, 9, 0], [9, 9, 9, 255]], [9, 9], "transparency"),
    ],
)
def test_what_a_frame_loses_is_told_once(pixels, levels, message, caplog):
    assert frame_of(lambda: np.array([pixels]))[0, :, 0].tolist() == levels
    assert caplog.text.count(message) == 1


def test_a_frame_that_cannot_be_had_is_refused_with_its_cause():
    class ForHumans(Counter):
        def __init__(self, render_mode=None):
            assert render_mode in (None, "human")
            super().__init__()

        def render(self):
            pass

    with playing(ForHumans, render=True) as (env, _), pytest.raises(UsageError, match="no picture"):
        env.frame()
    with pytest.raises(UsageError, match=r"colours last.*\(3, 33, 51\)"):
        frame_of(lambda: halves().transpose(2, 0, 1))
    with pytest.raises(UsageError, match="(?s)cannot render.*ZeroDivisionError.*xvfb-run"):
        frame_of(lambda: 1 / 0)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there is always a display")
def test_mujoco_with_no_display_is_refused_before_it_aborts(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    pytest.importorskip("mujoco")
    with (
        playing("gym:InvertedPendulum-v5", render=True) as (environment, _),
        pytest.raises(UsageError, match="GLFW finds no display.*MUJOCO_GL=egl"),
    ):
        environment.frame()


@pytest.mark.parametrize("name", ["new folder/a:b.mp4", "-a.gif"])
def test_a_video_holds_every_frame(tmp_path, name, caplog):
    with Video(tmp_path / name, fps=10) as video:
        for frame in (halves(), halves()[::-1], halves(66, 80)):
            video.add(frame)
    assert list((tmp_path / name).parent.iterdir()) == [tmp_path / name]
    with imageio.get_reader(tmp_path / name) as reader:
        tops = [frame[4, 20, :3] for frame in reader.iter_data()]
    np.testing.assert_allclose(tops, [RED, BLUE, RED], atol=8)
    assert "scales them all to the first one's 51 × 33" in caplog.text


def test_a_video_that_cannot_be_written_is_refused_before_any_frame(tmp_path):
    (tmp_path / "file").touch()
    for name, message in (("a.avi", ".mp4 or .gif"), ("file/a.mp4", "cannot be written")):
        with pytest.raises(UsageError, match=message):
            Video(tmp_path / name, fps=10)


@pytest.mark.parametrize("true_color", [True, False])
def test_a_terminal_shows_the_picture_within_its_size(true_color):
    screen = pyte.Screen(30, 5)
    pyte.Stream(screen).feed(picture(halves(20, 40), 30, 5, true_color).replace("\n", "\r\n"))
    assert [line.strip() for line in screen.display] == ["▀" * 20] * 5
    cells = [(screen.buffer[line][3].fg, screen.buffer[line][3].bg) for line in (0, 2, 4)]
    assert cells == [("ff0000", "ff0000"), ("ff0000", "0000ff"), ("0000ff", "0000ff")]


def test_a_terminal_writes_a_frames_labels_as_characters():
    frame = np.zeros((20, 40, 3), np.uint8).view(LabelledFrame)
    frame.paint_without_labels = lambda: halves(20, 40)
    white = (255, 255, 255)
    frame.labels = [Label("Score 7", 2, 2, False, white), Label("End\x1b", 39, 18, True, white)]
    screen = pyte.Screen(20, 5)
    pyte.Stream(screen).feed(picture(frame, 20, 5).replace("\n", "\r\n"))
    assert screen.display[::4] == ["▀Score 7" + "▀" * 12, "▀" * 16 + "End?"]
    assert (screen.buffer[0][1].fg, screen.buffer[0][1].bg) == ("ffffff", "ff0000")


def test_a_games_text_can_be_read_in_the_terminal():
    screen = pyte.Screen(80, 24)
    with contextlib.closing(open_environment("breakout", EnvOptions(1, 0, CPU, {}))) as game:
        pyte.Stream(screen).feed(picture(game.frame(), 80, 24).replace("\n", "\r\n"))
    assert "▀Score 0▀" in "".join(screen.display[:3])


def test_each_frame_wipes_what_was_printed_beside_and_below_it():
    for frame in (halves(20, 20), halves(4, 40)):
        screen = pyte.Screen(20, 5)
        text = "x" * 99 + "\x1b[H" + picture(frame, 20, 5)
        pyte.Stream(screen).feed(text.replace("\n", "\r\n"))
        assert set("".join(screen.display)) == {"▀", " "}


def test_a_note_waits_until_the_terminal_screen_is_closed(monkeypatch, caplog):
    monkeypatch.setenv("TERM", "xterm")
    keyboard, terminal = os.openpty()
    with os.fdopen(terminal, "w", encoding="utf-8") as stream, TerminalScreen(1000, stream) as one:
        one.add(halves(2, 80))
        note("meanwhile")
        assert not caplog.messages
    os.close(keyboard)
    assert caplog.messages == ["meanwhile"]


def test_q_closes_the_terminal_screen_and_no_key_is_echoed(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    keyboard, terminal = os.openpty()
    modes = termios.tcgetattr(terminal)
    with os.fdopen(terminal, "w", encoding="utf-8") as stream:
        with TerminalScreen(1000, stream) as screen:
            screen.add(halves(2, 80))
            for key, stays_open in ((b"z", True), (b"Q", False)):
                os.write(keyboard, key)
                select.select([terminal], [], [], 10)
                screen.add(halves(2, 80))
                assert screen.open == stays_open
        assert termios.tcgetattr(terminal) == modes
        assert b"z" not in os.read(keyboard, 1 << 16)
    os.close(keyboard)


def test_the_terminal_is_left_as_it_was_and_a_pipe_is_refused(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    reading, writing = os.openpty()
    with os.fdopen(writing, "w", encoding="utf-8") as stream:
        with pytest.raises(KeyboardInterrupt), TerminalScreen(1000, stream) as screen:
            screen.add(halves(2, 80))
            raise KeyboardInterrupt
        shown = b""
        while not shown.endswith(b"\x1b[?25h\x1b[?1049l"):
            shown += os.read(reading, 1 << 16)
    os.close(reading)
    assert shown.startswith(b"\x1b[?1049h") and shown.decode().count("▀") == 80
    with pytest.raises(UsageError, match="--video"):
        TerminalScreen(30, io.StringIO())


def test_a_window_shows_frames_until_the_user_closes_it(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with Window(1000, "game") as window:
        import pygame

        window.add(halves())
        shown = pygame.surfarray.array3d(pygame.display.get_surface())
        np.testing.assert_allclose([shown[20, 5], shown[20, -5]], [RED, BLUE], atol=4)
        pygame.event.post(pygame.event.Event(pygame.QUIT))
        window.add(halves())
        assert not window.open
        window.add(halves())
