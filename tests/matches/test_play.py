"""A person at a real terminal or window, and the keys that stand for actions."""

import json
import os
import select
import subprocess
import sys
import termios

import numpy as np
import pyte
import pytest
from small_runs import train

import puffer_train as pt
from puffer_train.cli.main import main
from puffer_train.core.paths import bundled_games
from puffer_train.core.spaces import Layout
from puffer_train.games.naming import load_game
from puffer_train.matches.keys import Keymap
from puffer_train.render.terminal import key_names
from puffer_train.render.window import Window

ALL = np.ones(5, bool)


def play(arguments, answer):
    """`answer` is given the terminal's text whenever a frame has come, and says what to type."""
    keyboard, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    stream = pyte.ByteStream(screen := pyte.Screen(80, 24))
    command = [sys.executable, "-m", "puffer_train", "play", *map(str, arguments), "--json"]
    variables = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=variables) as child:
        while child.poll() is None:
            if select.select([keyboard], [], [], 0.01)[0]:
                stream.feed(os.read(keyboard, 1 << 20))
            elif "quit" in (text := "\n".join(screen.display)):
                os.write(keyboard, answer(text))
                screen.reset()
        result = json.load(child.stdout)
    os.close(keyboard), os.close(terminal)
    return result


def test_a_person_plays_an_agent_from_either_seat_and_never_sees_its_card(tmp_path):
    train(tmp_path, env="kuhn_poker")
    cards_seen = set()

    def fold(text):
        if "go on" in text:
            return b"\n"
        assert "[p] pass or fold  [b] bet or call" in text
        cards_seen.add(sum(map(text.count, "JQK")))
        return b"p"

    games = play([tmp_path, "--episodes=6", "--seed=1"], fold)["games"]
    assert [game["seat"] for game in games] == ["agent_0", "agent_1"] * 3
    assert {(x["outcome"], x["episode_return"]) for x in games} == {("won", 1), ("lost", -1)}
    assert cards_seen == {1}


@pytest.mark.parametrize("game", ["cartpole", "gym:CartPole-v1"])
def test_a_person_plays_alone_until_they_quit(game):
    def push(text):
        return b"q" if "go on" in text else b"\x1b[D"

    (only,) = play([game, "--play.keys=left, right"], push)["games"]
    assert only["outcome"] is None and 7 <= only["episode_return"] <= 12


def test_a_game_in_real_time_goes_on_without_a_key():
    arguments = ["pong_selfplay", "--env.max_steps=5", "--seat=agent_1"]
    (only,) = play(arguments, lambda text: b"q" * ("go on" in text))["games"]
    assert only["seat"] == "agent_1"


def test_a_window_tells_of_presses_and_of_keys_that_stay_down(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr("puffer_train.render.window._TAP_SECONDS", 0)
    with Window(1000, "game") as window:
        import pygame

        window.caption, frame = "[up]", np.zeros((8, 8, 3), np.uint8)
        window.add(frame)
        for key in (pygame.K_UP, pygame.K_RETURN, pygame.K_KP1):
            pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=key))
        pygame.event.post(pygame.event.Event(pygame.KEYUP, key=pygame.K_RETURN))
        window.add(frame)
        assert (list(window.presses), window.held()) == (["up", "enter", "1"], ["up", "1"])
        assert pygame.display.get_caption()[0] == "game: [up]"


def test_a_terminals_keys_are_named():
    assert key_names("\x1b[AW \x1bOD\n3") == ["up", "w", "space", "left", "enter", "3"]


def test_keys_choose_legal_actions_and_none_stands_for_no_key():
    text, layout = "none, a, b: jump, none, space, none, left, right", Layout(1, (3, 2), 1)
    keymap = Keymap(text, layout, in_turns=False)
    assert keymap.in_real_time and keymap.action([], ALL).tolist() == [0, 0, 0]
    assert keymap.action(["a", "left", "b", "space", "z"], ALL).tolist() == [2, 1, -1]
    legal = np.array([0, 0, 1, 1, 1], bool)
    assert keymap.action(["a"], legal) is None
    assert keymap.legend(legal) == "[b] jump  [space]  [left]  [right]"
    waiting = Keymap(text, layout, in_turns=True)
    assert waiting.action(["b"], ALL) is None
    assert waiting.action(["enter", "b"], ALL).tolist() == [2, 0, 0]


@pytest.mark.parametrize("game", bundled_games())
def test_every_bundled_game_has_a_key_for_each_action(game):
    config = pt.load_config(game)
    layout = load_game(game, config.env).layout
    assert Keymap(config.play.keys, layout, False).legend(np.ones(layout.logits, bool))


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--play.keys=a, b", "names 2 keys, and this game needs 3"),
        ("--play.keys=a, q, b", "other than q"),
        ("--play.keys=a, a, b", "two choices"),
        ("--seat=red", "It has agent_0, agent_1"),
        ("--best", "go with a run"),
        ("--render=terminal", "a terminal"),
    ],
)
def test_what_cannot_be_played_is_refused_with_its_cause(flag, cause, capfd):
    assert main(["play", "pong_selfplay", flag]) == 2
    assert cause in capfd.readouterr().err
