"""Games on a machine whose only C++ compiler is the wheel of the extra `compiler`."""

import sys

import numpy as np
import pytest

import puffer_train as pt
from puffer_train.backend.cxx import cxx_command
from puffer_train.check.game import check_native
from puffer_train.core import paths
from puffer_train.core.errors import UsageError
from puffer_train.games.library import compiler_output


@pytest.fixture
def snake(tmp_path, monkeypatch):
    """A copy of the bundled header, on a machine with no programs."""
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    header = tmp_path / "own.h"
    header.write_text((paths.GAMES / "snake.h").read_text())
    return header


def spoil(header, statement):
    """Returns the place of the statement."""
    before, mark, after = header.read_text().partition("x += dx;")
    header.write_text(before + mark + statement + after)
    return f"{header.name}:{before.count(chr(10)) + 1}"


def test_with_no_compiler_the_message_names_the_extra(snake, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(UsageError, match=r'pip install "\.\[compiler\]".*apt install g'):
        pt.make(snake)


def test_a_compiler_that_is_named_but_absent_is_not_replaced(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler -O2")
    with pytest.raises(UsageError, match="CXX names 'no-such-compiler'"):
        cxx_command()


def test_the_wheel_compiles_a_game_without_warnings_and_shows_the_line_of_an_error(snake):
    pytest.importorskip("ziglang")
    built, source = snake.with_suffix(".o"), paths.SOURCES / "game/library.cpp"
    unlinked = ("-Werror", "-c", str(source), "-o", str(built))
    compiler_output(snake, *unlinked)
    assert b"compiled_game" in built.read_bytes()
    with pytest.raises(UsageError, match=spoil(snake, "z += 1;")):
        compiler_output(snake, *unlinked)


@pytest.mark.slow  # the first link builds Zig's C++ library
def test_a_game_built_by_the_wheel_plays_as_the_bundled_one_and_is_checked(snake):
    pytest.importorskip("ziglang")
    both = [pt.make_vec(name, num_envs=16) for name in (snake, "snake")]
    np.testing.assert_array_equal(*(env.reset(seed=0)[0] for env in both))
    for actions in np.random.default_rng(0).integers(3, size=(200, 16)):
        np.testing.assert_equal(*(env.step(actions)[:4] for env in both))
    place = spoil(snake, "entered[clock + 250] = 1;")
    (finding,) = check_native(str(snake), {}, steps=100, seed=0).findings
    assert "index 256 out of bounds" in finding.problem and finding.problem.endswith(place)
