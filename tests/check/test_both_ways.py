import re

from python_games import ARENA, write_game

from puffer_train.check import CheckReport, both_ways
from puffer_train.check.game import check_native
from puffer_train.games.naming import load_game


def findings(name, steps=30):
    report = CheckReport(name)
    both_ways.BothWays(load_game(name, {}), report, seed=0).play(steps, seconds=60)
    return [(finding.level, finding.problem) for finding in report.findings]


def test_a_game_that_means_the_same_both_ways_passes():
    report = check_native(ARENA, {}, steps=40, seed=0)
    assert report.findings == [] and report.facts["steps_played_both_ways"] == 40


def test_an_overflow_is_named_by_its_first_step_its_field_and_its_line(tmp_path):
    name, place = write_game(tmp_path, "self.grid[1][0] = self.grid[1][0] * 1000 + 1  # here")
    wanted = 1_001_001_001_001
    wrapped = (wanted + 2**31) % 2**32 - 2**31
    ((level, problem),) = findings(name)
    assert level == "error" and f"{place}: a whole number overflows" in problem
    assert f"at step 5, self.grid[1][0] is {wanted} in Python and {wrapped} compiled" in problem


def test_a_reward_that_differs_is_named(tmp_path):
    name, _ = write_game(tmp_path, "step.reward(games.interpreted())")
    assert findings(name) == [("error", "at step 1, the reward is 1.0 in Python and 0.0 compiled")]


def test_an_index_out_of_range_is_shown_with_its_line_and_value(tmp_path):
    name, place = write_game(tmp_path, "self.x += 1\nself.cells[self.x] = 1  # here")
    (finding,) = check_native(name, {}, steps=30, seed=0).findings
    assert re.match(f"IndexError.* at step 4, at {place}: .* where self.x = 4$", finding.problem)


def test_rounding_at_a_boundary_is_only_a_warning(tmp_path):
    # Ten tenths make 0.9999999999999999 in 64 bits, and 1.0000001 in 32.
    name, _ = write_game(tmp_path, "self.y += 0.1\nself.flag = self.y >= 1")
    ((level, problem),) = findings(name)
    assert level == "warning" and problem.startswith("at step 10, self.flag is False in Python")


def test_a_float_that_is_only_stored_still_equals_its_constant(tmp_path):
    assert findings(write_game(tmp_path, "self.flag = self.y == 0.1\nself.y = 0.1")[0]) == []


def test_a_loop_that_never_ends_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(both_ways, "PATIENCE_SECONDS", 0.1)
    name, place = write_game(tmp_path, "while self.x < 1: self.y += 1  # here")
    ((level, problem),) = findings(name)
    assert level == "error" and f"step 1 took more than 0.1 s, at {place}" in problem
