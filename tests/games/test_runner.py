import math

import numpy as np
import pytest
import torch
from native_games import CPU, header, open_game

from puffer_train.backend import cpu
from puffer_train.backend.arrays import on_host
from puffer_train.backend.buffers import Rollout
from puffer_train.core.device import Device
from puffer_train.core.errors import RunError, UsageError
from puffer_train.core.schema import TOTALS
from puffer_train.games.interface import FIRST_METRIC

PROBE = header("probe")


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def probe(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated_cuda")
    device = Device("cuda:0") if request.param == "cuda" else CPU

    def open_probe(count=1, **options):
        return open_game(PROBE, count, device=device, use_cuda=request.param != "cpu", **options)

    return open_probe


def play(environment, steps, row=(0, 0, 0)):
    for _ in range(steps):
        rows = torch.tensor(row, dtype=torch.float32, device=environment.device)
        environment.step(rows.expand(environment.num_agents, 3))


def totals(environment, agent=0):
    names = TOTALS + environment.metric_names
    return dict(zip(names, on_host(environment.totals)[agent].tolist(), strict=True))


def test_termination_starts_the_next_episode_and_counts_the_last(probe):
    environment = probe()
    luck = on_host(environment.observed.features)[0, 1].item()
    play(environment, 3)
    assert on_host(environment.terminated).item() and not on_host(environment.truncated).item()
    assert on_host(environment.rewards).item() == 13
    assert on_host(environment.observed.features)[0, 0] == 10
    assert on_host(environment.observed.features)[0, 1] != luck
    assert list(totals(environment).values()) == [1, 36, 36**2, 3, 0, 0, luck]
    assert len(TOTALS) == FIRST_METRIC


@pytest.mark.parametrize(
    ("options", "truncated", "cut_off"),
    [
        ({"time_limit": 2}, True, 0),
        ({"env_options": {"max_episode_steps": 2}}, True, 1),
        ({"time_limit": 2, "env_options": {"max_episode_steps": 2}}, True, 0),
        ({"time_limit": 2, "lifetime": 2}, False, 0),
    ],
)
def test_a_time_limit_truncates_and_keeps_the_final_observation(probe, options, truncated, cut_off):
    environment = probe(**options)
    assert environment.truncates
    play(environment, 2)
    assert (
        on_host(environment.truncated).item() == truncated != on_host(environment.terminated).item()
    )
    assert on_host(environment.final_observed.features)[0, 0] == (12 if truncated else 0)
    assert on_host(environment.observed.features)[0, 0] == 10
    assert totals(environment)["unfinished"] == cut_off


def test_agents_that_have_left_are_invalid_and_unpaid_until_the_world_ends(probe):
    environment = probe(5, agents=3, lifetime=1)
    assert environment.num_agents == 6 and not environment.all_rows_valid
    history = []
    for _ in range(3):
        play(environment, 1)
        shown = (
            on_host(environment.rewards),
            on_host(environment.terminated),
            on_host(environment.valid),
        )
        history.append(
            [x[3:].tolist() for x in (*shown, on_host(environment.observed.features)[:, 0])]
        )
        assert on_host(environment.observed.masks)[~on_host(environment.valid)].all()
    assert history == [
        [[11, 21, 31], [1, 0, 0], [0, 1, 1], [0, 21, 31]],
        [[0, 22, 32], [0, 1, 0], [0, 0, 1], [0, 0, 32]],
        [[0, 0, 33], [0, 0, 1], [1, 1, 1], [10, 20, 30]],
    ]
    assert on_host(environment.totals)[3:, [0, 1, 3, 5]].tolist() == [
        [1, 11, 1, 0],
        [1, 43, 2, 1],
        [1, 96, 3, 2],
    ]


def test_the_quota_counts_only_each_agents_first_episodes(probe):
    environment = probe(3, agents=3, env_options={"episodes": 6})
    play(environment, 30)
    assert on_host(environment.totals)[:, 0].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("row", "seen"),
    [
        ((1, 2, 0), [1, 2, 3.5]),
        ((7, -3, 9), [1, 0, 5]),
        ((math.nan, -math.nan, math.nan), [1, 0, 2]),
    ],
)
def test_actions_reach_the_game_within_their_bounds(probe, row, seen):
    environment = probe()
    play(environment, 1, row)
    assert on_host(environment.observed.features)[0, 2:5].tolist() == seen
    assert on_host(environment.observed.masks)[0].tolist() == [1, 1, 1, 0, 1]


@pytest.mark.parametrize("padding", [0, 500])
@pytest.mark.parametrize(
    ("fault", "words"),
    [(1, r"observation that is not finite \(feature 1\)"), (2, "reward"), (3, r"mask .*head 1")],
)
def test_a_fault_names_the_game_the_field_and_its_first_step(probe, fault, words, padding):
    environment = probe(33, fault=fault, fault_step=5, lifetime=6, padding=padding)
    play(environment, 4)
    environment.raise_fault()
    play(environment, 8)
    with pytest.raises(RunError, match=f"probe gave an? .*{words}.* step 5\\b"):
        environment.raise_fault()


def test_a_step_can_write_straight_into_a_rollout(probe):
    plain, direct = probe(35), probe(35)
    rollout = Rollout.allocate(direct.spaces.layout, 35, 3, 1, direct.device)
    direct.step(rollout.actions[:, 0], rollout.rewards[:, 0], rollout.observed[:, 1])
    play(plain, 1)
    written = rollout.map(on_host)
    torch.testing.assert_close(vars(written.observed[:, 1]), vars(plain.observed.map(on_host)))
    assert written.rewards.tolist() == [[11, 0, 0]] * 35
    assert not written.observed.features[:, [0, 2]].any()
    with pytest.raises(ValueError, match="rewards must be"):
        direct.step(rollout.actions[:, 0], rollout.rewards[1:, 0])


def test_a_faulty_final_observation_is_a_fault(probe):
    environment = probe(fault=1, time_limit=2)
    play(environment, 2)
    with pytest.raises(RunError, match="observation"):
        environment.raise_fault()


def test_a_world_depends_only_on_the_seed_and_its_global_index(probe):
    def luck(*count, **options):
        return on_host(probe(*count, **options).observed.features)[:, 1].tolist()

    together = luck(140)
    assert len(set(together + luck(70, seed=1))) == 210
    assert luck(30, env_options={"first_agent": 40}) == together[40:70]


def test_tables_are_read_from_files(probe, tmp_path):
    (tmp_path / "table.csv").write_text("# a comment\n1, 2, 3\n4, 5, 6\n")
    (tmp_path / "map.txt").write_text("#\n.@\n")
    environment = probe(table=str(tmp_path / "table.csv"), map=tmp_path / "map.txt", lifetime=9)
    seen = []
    for _ in range(4):
        seen.append(on_host(environment.observed.features)[0, 5:7].tolist())
        play(environment, 1)
    assert seen == [[4, ord("#")], [5, ord(" ")], [6, ord(".")], [4, ord("@")]]


def test_a_parameter_changes_mid_run(probe):
    environment = probe()
    environment.set_parameter("pay", 2)
    environment.set_parameter("negated", True)
    play(environment, 1)
    assert on_host(environment.rewards).item() == -22


@pytest.mark.parametrize(
    ("key", "value"), [("agents", 2), ("padding", 1), ("time_limit", 5), ("lifetime", 13)]
)
def test_a_change_that_running_worlds_cannot_take_is_refused_whole(key, value):
    environment = open_game(PROBE)
    before = environment.setup.copy()
    with pytest.raises(UsageError, match="cannot change|unlucky"):
        environment.set_parameter(key, value)
    environment.set_parameter("pay", 1.0)
    assert np.array_equal(environment.setup, before)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"lifetime": 0}, "env.lifetime of probe must be a whole number from 1 to 100000, not 0"),
        ({"lifetime": 2.5}, "whole number"),
        ({"lifetime": 10**400}, "whole number"),
        ({"lifetime": "3"}, "whole number"),
        ({"lifetime": None}, "whole number"),
        ({"pay": math.nan}, "a number from 0.1 to 100"),
        ({"pay": 0.09}, "a number from 0.1 to 100"),
        ({"pay": 10**400}, "a number from 0.1 to 100"),
        ({"negated": 2}, "true or false"),
        ({"lifetme": 3}, "Did you mean 'lifetime'"),
        ({"lifetime": 13}, "13 is unlucky"),
        ({"table": 3}, "path of a file"),
        ({"table": "absent.npy"}, "absent.npy cannot be read"),
    ],
)
def test_a_wrong_parameter_is_refused_with_what_is_allowed(parameters, message):
    with pytest.raises(UsageError, match=message):
        open_game(PROBE, **parameters)


@pytest.mark.parametrize("text", ["", "1 2\n3", "1.5", "1e12", "nan", "one"])
def test_a_table_that_does_not_fit_its_type_is_refused(tmp_path, text):
    (tmp_path / "table.txt").write_text(text)
    with pytest.raises(UsageError, match="env.table"):
        open_game(PROBE, table=str(tmp_path / "table.txt"))


def test_the_layout_hash_follows_sizes_and_tables_but_not_tunable_parameters(tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", [ord(name)])
    hashes = [open_game(PROBE, table=str(tmp_path / f"{name}.npy")).state_layout for name in "ab"]
    assert len({*hashes, open_game(PROBE).state_layout}) == 3
    assert open_game(PROBE, pay=0.1).state_layout == open_game(PROBE).state_layout
    assert open_game("maze", size=9).state_layout != open_game("maze").state_layout


def test_the_thread_count_changes_nothing():
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 3):
            cpu.set_threads(count)
            environment = open_game(PROBE, 1000)
            play(environment, 7)
            results.append((on_host(environment.observed.features), on_host(environment.totals)))
    finally:
        cpu.set_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert (results[0][1][:, 0] == 2).all()


def test_maths_and_random_numbers_match_numpy(device):
    seen = open_game(header("maths_probe"), 20_000, device=device).observed.features
    x, normal, below, place, chance, wide, sin, cos, *rest = on_host(seen).astype(np.float64).T
    np.testing.assert_allclose([sin, cos], [np.sin(wide), np.cos(wide)], rtol=0, atol=2e-7)
    wanted = np.exp(x), np.log(2 + x), np.tanh(x), np.arctan2(x, -0.5), (2 + x) ** 1.5, wide // 1
    np.testing.assert_allclose(rest, wanted, rtol=1e-6, atol=1e-6)
    moments = [x.mean(), x.var(), normal.mean(), normal.std(), chance.mean()]
    assert moments == pytest.approx([0, 1 / 3, 0, 1, 0.3], abs=0.02)
    for draws, values in ((below, range(5)), (place, (1, 32, 63))):
        shares = [np.mean(draws == value) for value in values]
        assert shares == pytest.approx([1 / len(values)] * len(values), abs=0.015)
