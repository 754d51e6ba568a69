"""What version 2 of the contract adds, in C++ and in Python, on both devices."""

import gc
import subprocess
from pathlib import Path

import emulator
import numpy as np
import pytest
from native_games import generator, header, open_game
from pettingzoo.test import api_test
from python_games import FOLDER

import puffer_train as pt
from puffer_train.backend import arrays
from puffer_train.backend.cxx import cxx_command
from puffer_train.bench.players import random_player
from puffer_train.check.game import check_native
from puffer_train.collect.choice import make_collector, make_engine
from puffer_train.core.device import CPU, Device
from puffer_train.engines.base import RngKey
from puffer_train.policy.weights import new_weights

RELAY = f"{FOLDER}/relay.py:Relay"
FORMS = [{}, {"turns": 1, "grid": 1}, {"runners": 70}]
ON_A_GPU = ["emulated", pytest.param("cuda:0", marks=pytest.mark.gpu)]
ROWS = ("rewards", "terminated", "truncated", "valid", "totals", "fault")


def trained(game, device="cpu", **keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    config = pt.load_config(game, {"base.device": device} | keys)
    with pt.Trainer(config, reporters=[], run_folder=False) as trainer:
        return trainer.run(), trainer.agent()


def open_on(on, monkeypatch, name, agents, **keys):
    if on == "emulated":
        emulator.install(monkeypatch)
    device = CPU if on in ("cpu", "emulated") else Device(on)
    return open_game(name, agents, device=device, use_cuda=on == "emulated", **keys)


@pytest.mark.parametrize("keys", FORMS, ids=str)
def test_the_runner_plays_as_python_does(keys):
    report = check_native(RELAY, keys, steps=40, seed=1)
    assert report.findings == [] and report.facts["steps_played_both_ways"] == 40


@pytest.mark.parametrize("keys", FORMS, ids=str)
@pytest.mark.parametrize("on", ON_A_GPU)
def test_a_gpu_plays_as_the_cpu_does(keys, on, monkeypatch):
    host, source = open_game(RELAY, 150, **keys), generator()
    gpu = open_on(on, monkeypatch, RELAY, 150, **keys)
    for _ in range(25):
        actions = random_player(host, source).numpy()
        host.step(actions)
        gpu.step(arrays.placed(actions, gpu.device))
        for name in ROWS:
            np.testing.assert_array_equal(arrays.on_host(getattr(gpu, name)), getattr(host, name))
        for seen in ("observed", "final_observed"):
            found = getattr(gpu, seen).map(arrays.on_host)
            np.testing.assert_equal(found.arrays(), getattr(host, seen).arrays())
    assert host.totals[:, 0].min() > 1


def test_a_life_is_an_episode_and_what_is_kept_outlives_them_all():
    game = open_game(RELAY, 3)
    secret = game.observed.features[0, 2 + 10]
    assert game.observed.features[0].tolist() == [3, 1, 0, 0, 0, 11, 0, 0, 0, 0, 0, 0, secret, 0]
    for step in range(1, 10):
        game.step(np.array([[step <= 3], [0], [0]], np.float32))
        assert game.terminated.tolist() == [step == 3, False, False] and game.valid.all()
    assert game.truncated.all() and game.observed.features[0, [5, 12]].tolist() == [12, secret]
    episodes, returns, _, lengths = game.totals[:, :4].T.tolist()
    assert (episodes, returns, lengths) == ([2, 1, 1], [0, 0, 0.75], [9, 9, 9])
    sums = game.metric_sums(game.totals.sum(0).tolist())
    assert (sums["team_0_return"], sums["team_1_return"]) == ((0, 3), (0.75, 1))


def test_each_agent_has_its_own_quota_of_lives():
    game, source = open_game(RELAY, 30, env_options={"episodes": 90}), generator()
    for _ in range(60):
        game.step(random_player(game, source))
    assert (game.totals[:, 0] == 3).all()


def expected_rows(twin, played, horizon):
    """For each agent, what it saw and did at each recorded move, its pay, and its ending."""
    players = twin.agents_per_world
    rows, is_open = [[] for _ in twin.valid], np.zeros(twin.num_agents, bool)
    for move, actions in enumerate(played):
        for agent in np.flatnonzero(twin.valid):
            is_open[agent] = move < horizon * players and len(rows[agent]) < horizon
            if is_open[agent]:
                seen = twin.observed.features[agent].tolist(), twin.observed.pixels[agent].tolist()
                rows[agent].append([seen, actions[agent].tolist(), 0.0, False, False])
        twin.step(actions)
        for agent in np.flatnonzero(is_open):
            ended = twin.terminated[agent] or twin.truncated[agent]
            rows[agent][-1][2:] = (
                rows[agent][-1][2] + twin.rewards[agent],
                ended,
                twin.terminated[agent],
            )
            is_open[agent] = not ended
    return [
        own[:-1] if waits else own for own, waits in zip(rows, is_open & ~twin.valid, strict=True)
    ]


@pytest.mark.parametrize("grid", [0, 1])
@pytest.mark.parametrize("on", ["cpu", *ON_A_GPU])
def test_in_turns_an_agents_rows_are_its_own_moves(grid, on, monkeypatch):
    twin, keys, horizon = open_game(RELAY, 21, turns=1, grid=grid), {"turns": 1, "grid": grid}, 5
    game = open_on(on, monkeypatch, RELAY, 21, **keys)
    weights = new_weights(game.spaces, pt.load_config(), game.device)
    engine = make_engine("reference", weights, precision="float32")
    rng = RngKey(1, arrays.full((1,), "int64", game.device))
    collector = make_collector(game, engine, rng, weights.initial_state(21), horizon)
    collector.graph.enabled, played, step = False, [], game.step
    game.step = lambda actions: (played.append(arrays.on_host(actions).copy()), step(actions))
    for _ in range(3):
        played.clear()
        rollout = collector.collect().map(arrays.on_host)
        for agent, rows in enumerate(expected_rows(twin, played, horizon)):
            assert rollout.valid[agent].tolist() == [row < len(rows) for row in range(horizon)]
            for row, wanted in enumerate(rows):
                own = {
                    name: x[agent, row].tolist() for name, x in list(rollout.arrays().items())[1:]
                }
                seen = own["features"], own["pixels"]
                assert [
                    seen,
                    own["actions"],
                    own["rewards"],
                    own["ended"],
                    not own["next_values"],
                ] == wanted
                if row + 1 < len(rows):
                    assert rollout.resets[agent, row + 1] == own["ended"]
                    assert own["ended"] or own["next_values"] == rollout.values[agent, row + 1]


@pytest.mark.parametrize("keys", FORMS, ids=str)
def test_training_replays_what_acting_did(keys, device):
    keys = {f"env__{key}": value for key, value in keys.items()} | {"vec__total_agents": 213}
    summary, _ = trained(RELAY, device, train__total_timesteps=20_000, train__horizon=16, **keys)
    assert summary.engine == ("ops" if "env__grid" in keys else "fused")
    assert summary.replay_error < (1e-5 if device == "cpu" else 1e-2)
    assert summary.team_1_return > summary.team_0_return > 0


def test_two_agents_learn_connect_four_from_each_other(device, caplog):
    keys = {
        "train__total_timesteps": 1_500_000,
        "policy__hidden_size": 64,
        "vec__total_agents": 1024,
    }
    _, agent = trained("connect4_selfplay", device, train__minibatch_size=4096, **keys)
    assert pt.evaluate(agent, "connect4", parameters={"depth": 0}, device=device).won > 0.8
    assert "no sign of learning" not in caplog.text


def test_connect_four_has_two_players_by_a_key_and_passes_pettingzoos_own_test():
    api_test(env := pt.make("connect4", players=2, opening_moves=0), num_cycles=100)
    env.reset(seed=0)
    for column in (3, 0, 3, 0, 3, 0, 3):
        env.step(column)
    assert env.rewards == {"agent_0": 1, "agent_1": -1} and all(env.terminations.values())
    assert pt.make("connect4", players=1).reset(seed=0)[0].shape == (84,)


def test_a_world_of_4096_agents_sees_the_same_flat_or_as_a_grid_and_is_drawn_with_images():
    flat, grid = (
        pt.make("turf", team_size=2048, side=192, grid=x, render_mode="rgb_array") for x in (0, 1)
    )
    seen = [env.reset(seed=3)[0] for env in (flat, grid)]
    respawned = 0
    for step in range(12):
        actions = {agent: (row * 7 + step // 3) % 4 for row, agent in enumerate(flat.agents)}
        (seen[0], _, ended, _, infos), (seen[1], *_) = flat.step(actions), grid.step(actions)
        respawned += sum("respawned" in info for info in infos.values())
        assert len(flat.agents) == 4096 and not any(ended.values())
    assert respawned and seen[1]["agent_4095"].shape == (9, 9, 3)
    assert all((seen[0][agent] == seen[1][agent].ravel()).all() for agent in flat.agents)
    small = pt.make("turf", team_size=1, side=9, render_mode="rgb_array")
    small.reset(seed=0)
    colors, counts = np.unique(small.render().reshape(-1, 3), axis=0, return_counts=True)
    sprite = 36 * 8 * 8  # its pixels, eight times as large
    assert dict(zip(map(tuple, colors.tolist()), counts.tolist(), strict=True)) == {
        (0x10, 0x18, 0x20): 576**2 - 2 * sprite,
        (77, 208, 225): sprite,
        (255, 138, 101): sprite,
    }


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ledger")
    source = "int count_worlds(int change) { static int worlds; return worlds += change; }"
    (folder / "count.c").write_text(source)
    subprocess.run([*cxx_command(), "-xc", "-fPIC", "-c", "count.c"], cwd=folder, check=True)
    subprocess.run(["ar", "rc", "libcount.a", "count.o"], cwd=folder, check=True)
    (folder / "ledger.h").write_text(Path(header("ledger")).read_text())
    return str(folder / "ledger.h")


@pytest.mark.parametrize("turns", [0, 1])
def test_a_game_for_the_host_is_learned_and_closes_each_world_that_it_opens(ledger, turns, device):
    gc.collect()
    keys = {"vec__total_agents": 64, "train__total_timesteps": 20_000, "train__horizon": 12}
    summary, agent = trained(ledger, device, env__turns=turns, **keys)
    assert summary.worlds == 32 and summary.begun > 40
    scores = pt.evaluate(agent, episodes=10, device=device, greedy=True)
    assert (scores.worlds, scores.begun, scores.episode_return) == (5, 1, 6 / (1 + turns))


def test_a_game_for_the_host_passes_the_check_and_resumes_with_new_episodes(
    ledger, tmp_path, caplog
):
    assert check_native(ledger, {}, steps=50, seed=0).findings == []
    config = pt.load_config(ledger, {"base.run_dir": tmp_path, "train.total_timesteps": 1})
    pt.Trainer(config, reporters=[]).run()
    pt.Trainer.resume(tmp_path, overrides={"train.total_timesteps": 10_000}, reporters=[]).run()
    assert "goes on with new episodes" in caplog.text


SMALL = """
#include "game/contract.h"
struct Game {
  static constexpr int version = 2, max_agents = 2;
  struct Parameters {};
  int mover, kept;
  static puffer::Spec spec(const Parameters&) {
    puffer::Spec spec;
    spec.features = 1, spec.agents = 2, spec.add_head(2);
    return spec;
  }
  void reset(const Parameters&, puffer::Random&) { ++kept; }
  void step(const Parameters&, puffer::Step& step) { step.end(); }
  void observe(const Parameters&, int, float* out) const { out[0] = kept; }
};
"""


@pytest.mark.parametrize(("version", "seen"), [(1, 1), (2, 4)])
def test_under_version_1_the_new_names_mean_nothing(tmp_path, version, seen):
    (file := tmp_path / "small.h").write_text(SMALL.replace("version = 2", f"version = {version}"))
    game = open_game(str(file), 2)
    for _ in range(3):
        game.step(np.zeros((2, 1), np.float32))
    assert game.observed.features[0, 0] == seen


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (
            {"return spec": "spec.turns = true; return spec", "step.end()": "mover = 2"},
            "not playing",
        ),
        ({"return spec": "spec.turns = true; return spec", "mover,": ""}, "need an int `mover`"),
        ({"version = 2": "version = 1", "step.end()": "step.respawn(1)"}, "needs `version = 2`"),
        ({"return spec": "spec.add_team(0); spec.add_team(2); return spec"}, "each team needs"),
        (
            {
                "return spec": "spec.bytes = 3; return spec",
                "int mover,": "void observe_bytes(const Parameters&, int, puffer::u8* out) const "
                "{ out[3] = 1; } int",
            },
            "writes past its 3 bytes",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, edits, message):
    text = SMALL
    for old, new in edits.items():
        text = text.replace(old, new)
    (file := tmp_path / "small.h").write_text(text)
    with pytest.raises((pt.UsageError, pt.RunError), match=message):
        game = open_game(str(file), 2)
        game.step(np.zeros((2, 1), np.float32))
        game.raise_fault()
