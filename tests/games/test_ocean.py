"""Games in the forms of Ocean 4.0 and 5.0, from the small checkout beside this file."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import emulator
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import puffer_train as pt
from puffer_train.backend import arrays
from puffer_train.backend.cxx import cxx_command
from puffer_train.check.ocean import check_ocean
from puffer_train.cli.main import main
from puffer_train.collect.exchange import ExchangeCollector
from puffer_train.core import paths
from puffer_train.core.device import CPU
from puffer_train.core.environment import EnvOptions
from puffer_train.games.ocean.environment import OceanEnvironment
from puffer_train.games.ocean.raylib import names_header

CHECKOUT = Path(__file__).with_name("checkout")
BEACON, HERD, DOORS = (str(CHECKOUT / "ocean" / name) for name in ("beacon", "herd", "doors"))
CRASH, QUIT, SOLID, BAD_REWARD, LIBC_RANDOM = range(1, 6)


def opened(game, agents=4, seed=0, limit=None, **keys):
    return closing(OceanEnvironment(game, EnvOptions(agents, seed, CPU, keys, 0, limit)))


def trainer(game, device="cpu", **keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    config = pt.load_config(game, {"base.device": device} | keys)
    return pt.Trainer(config, reporters=[], run_folder="base.run_dir" in keys)


def copied(tmp_path, game):
    return str(shutil.copytree(CHECKOUT, tmp_path / "checkout") / "ocean" / game)


def test_its_config_is_read_over_the_default_one_under_its_preset(monkeypatch, caplog):
    monkeypatch.chdir(CHECKOUT / "ocean")
    config = pt.load_config("beacon", {"train.beta1": 0.8, "env.patience": 9})
    assert config.base.env_name == BEACON and config == pt.load_config(
        "../ocean/beacon/", {"train.momentum": 0.8, "env.patience": 9}
    )
    train = config.train
    assert (train.gamma, train.learning_rate, train.vtrace, train.reward_clip) == (
        0.9,
        0.02,
        True,
        1,
    )
    assert config.env == {"patience": 9, "mischief": 0, "unread": 5}
    (bounds,) = config.sweep.ranges.values()
    assert (bounds.distribution, bounds.min, bounds.max) == ("log_normal", 0.01, 0.1)
    assert "train.a_forks_own_key" in caplog.text
    assert not pt.load_config(DOORS).train.vtrace


@pytest.mark.parametrize(
    ("game", "holds"),
    [
        (BEACON, lambda x: x.score > 0.99 and x.env_steps < 3.1),
        (HERD, lambda x: x.error < 0.6 and x.unfinished == x.episodes),  # at random, it is 2
        (DOORS, lambda x: x.score > 0.8 and x.locked_out == 0),  # of 5/6
    ],
    ids=["beacon", "herd", "doors"],
)
def test_each_form_is_learned(game, holds, device):
    with trainer(game, device, train__vector_learning_rate=0.02) as training:
        summary, agent = training.run(), training.agent()
    assert summary.engine == "fused" and summary.replay_error < 1e-2
    assert holds(pt.evaluate(agent, episodes=256, max_steps=50, device=device))


def test_a_step_gives_what_the_game_says_and_a_cut_keeps_its_last_observation():
    with opened(BEACON, 16, limit=4) as game:
        goes_right = game.observed.features[:, 9] == 0
        assert 0 < goes_right.sum() < 16
        for step in range(1, 5):
            game.step(np.ones((16, 1), np.float32))
            assert game.terminated.tolist() == game.rewards.tolist() == [*goes_right & (step == 3)]
            assert game.truncated.tolist() == [*~goes_right & (step == 4)]
        assert (game.final_observed.features[~goes_right, 6] == 200).all()
        assert (game.observed.features[~goes_right, 3] == 200).all()
        right, totals = goes_right.sum(), game.totals.sum(0).tolist()
        assert totals[:5] == [16, right, right, 64 - right, 16 - right]
        assert game.metric_sums(totals) == {"score": (right, right), "steps": (3 * right, right)}


def test_agents_end_apart_and_smaller_worlds_leave_rows_empty():
    with opened(DOORS, 3, num_agents=3) as game:
        for step in range(1, 7):
            game.step(np.array([[0, 0], [1, 0], [2, 0]], np.float32))
            assert game.terminated.tolist() == [step % n == 0 for n in (1, 2, 3)]
        assert game.totals[:, :2].tolist() == [[6, 1.5], [3, 6], [2, 3]]
    with opened(HERD, 9) as game:
        assert game.valid.tolist() == [1, 1, 1, 1, 1, 0, 1, 0, 0]
        assert game.observed.features[:, 1].tolist() == [0, 1, 2, 0, 1, 0, 0, 0, 0]
    with opened(HERD, 1) as game:  # for which it would make no world
        assert game.num_agents == 3


def test_two_environments_share_no_static_variable():
    with opened(DOORS, 4) as one, opened(DOORS, 6) as other:
        for game, worlds in ((one, 2), (other, 3)):
            game.step(np.zeros((game.num_agents, 2), np.float32))
            total, count = game.metric_sums(game.totals.sum(0).tolist())["worlds_made"]
            assert total / count == worlds


@pytest.mark.parametrize("mischief", [0, LIBC_RANDOM])
def test_a_seed_gives_the_same_bits_on_any_number_of_threads(mischief, device):
    def weights(seed, threads):
        keys = {"vec__total_agents": 1024, "train__total_timesteps": 40_000}
        keys |= {"base__seed": seed, "vec__num_threads": threads, "env__mischief": mischief}
        with trainer(BEACON, device, **keys) as training:
            training.run()
            return training.agent().weights.parameters.tobytes()

    assert weights(1, 1) == weights(1, 3) != weights(2, 3)
    with (
        opened(BEACON, 64, 1, mischief=mischief) as a,
        opened(BEACON, 64, 2, mischief=mischief) as b,
    ):
        assert (a.observed.features != b.observed.features).any()


@pytest.mark.parametrize("game", [BEACON, HERD, DOORS], ids=lambda game: Path(game).name)
@pytest.mark.parametrize("engine", ["fused", "ops"])
@pytest.mark.parametrize("on", ["emulated", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_gpus_rollout_is_what_the_game_makes_of_its_actions(game, engine, on, monkeypatch):
    """It is replayed in a second copy of the game, a step at a time."""
    from puffer_train.collect.choice import make_collector
    from puffer_train.core.device import Device
    from puffer_train.engines.base import RngKey
    from puffer_train.engines.fused_cuda import FusedCudaEngine
    from puffer_train.engines.torch_engine import TorchEngine
    from puffer_train.policy.weights import new_weights

    device = CPU if on == "emulated" else Device(on)
    with opened(game, 75, 3, 5) as twin:
        if on == "emulated":
            emulator.install(monkeypatch)
        played = OceanEnvironment(game, EnvOptions(75, 3, device, {}, 0, 5))
        weights = new_weights(played.spaces, pt.load_config(game), device)
        acting = (
            FusedCudaEngine(weights, None)
            if engine == "fused"
            else TorchEngine("ops", weights, None, "float32")
        )
        rng = RngKey(1, arrays.full((1,), "int64", device))
        collector = make_collector(played, acting, rng, weights.initial_state(twin.num_agents), 7)
        assert isinstance(collector, ExchangeCollector)
        for _ in range(3):
            rollout = collector.collect().map(arrays.on_host)
            for step in range(7):
                for name, seen in {**twin.observed.arrays(), "valid": twin.valid}.items():
                    np.testing.assert_array_equal(getattr(rollout, name)[:, step], seen, name)
                twin.step(rollout.actions[:, step].copy())
                np.testing.assert_array_equal(rollout.rewards[:, step], twin.rewards)
                ended = twin.terminated | twin.truncated | ~twin.valid
                np.testing.assert_array_equal(rollout.ended[:, step], ended)
                is_zero = rollout.next_values[:, step] == 0
                np.testing.assert_array_equal(is_zero, twin.terminated | ~twin.valid)
        assert arrays.on_host(rng.step) == 21 and played.totals.tolist() == twin.totals.tolist()

        calls = iter(range(5))  # a failure half-way leaves neither side waiting for the other
        collector.graph.forget()
        collector.graph.enabled = False
        with monkeypatch.context() as patch:
            launch = collector._launch
            patch.setattr(collector, "_launch", lambda *x: (next(calls), launch(*x)))
            with pytest.raises(StopIteration):
                collector.collect()
        collector.collect()
        played.close()


def test_a_frame_is_the_games_own_drawing():
    with opened(BEACON) as game:
        frame = game.frame()
        assert frame.shape == (40, 70, 3)
        assert [label.text for label in frame.labels] == ["step 0"]
        found = [frame[y, x].tolist() for x, y in ((29, 5), (30, 0), (39, 9), (5, 15), (15, 15))]
        assert found == [[0, 100, 0], [255] * 3, [255] * 3, [255, 0, 0], [0, 0, 255]]
    with opened(DOORS) as game:
        frame = game.frame()
        assert frame.labels[0].text == "three doors"
        found = [frame[y, x].tolist() for x, y in ((9, 2), (9, 17), (29, 29), (30, 29), (29, 30))]
        assert found == [[230, 41, 55], [0] * 3, [127] * 3, [0] * 3, [0] * 3]


def test_every_command_takes_it(tmp_path, capfd, caplog):
    def puffer(*words):
        capfd.readouterr()
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capfd.readouterr().out)  # in spite of what the game prints

    run, short = tmp_path / "run", ("--device=cpu", "--train.total_timesteps=60000")
    first = puffer("train", BEACON, *short, "--run-dir", run, "--eval.every_steps=30000")
    assert first["eval_score"] > 0.9
    assert puffer("train", "--resume", run, "--train.total_timesteps=70000")["score"] > 0.9
    assert "goes on with new episodes" in caplog.text
    assert puffer("eval", run, "--video", tmp_path / "a.gif")["score"] > 0.9
    assert (tmp_path / "a.gif").stat().st_size
    puffer("export", run, tmp_path / "agent.h")
    puffer("sweep", DOORS, *short, "--trials=2", "--seeds=1", "--run-dir", tmp_path / "sweep")
    assert pt.load_config(tmp_path / "sweep" / "best.ini").base.env_name == DOORS
    assert puffer("check", DOORS, "--steps=50")["findings"] == []
    table = puffer("bench", "ocean", CHECKOUT, "beacon", "--device=cpu")
    assert table["beacon"]["stage"] == "learns"
    # A checkpoint alone may be anyone's, and compiles nothing.
    with pytest.raises(pt.UsageError, match="names no environment"):
        pt.evaluate(shutil.copy(first["checkpoint"], tmp_path))


def test_other_trainers_get_it_through_gymnasium():
    check_env(pt.make(BEACON, render_mode="rgb_array"), skip_render_check=True)
    envs = pt.make_vec(Path(DOORS), 5, prizes=[1, 2, 3])
    first, info = envs.reset(seed=4)
    assert envs.num_envs == 6 and (info["action_mask"][0] == 1 - first).all()
    _, rewards, terminated, _, info = envs.step(np.array([[2, 0], [0, 0]] * 3))
    assert rewards.tolist() == [3, 1] * 3 and terminated.tolist() == [True, False] * 3
    assert info["score"][info["_score"]].tolist() == [2] * 3
    assert (envs.reset(seed=4)[0] == first).all()
    with pytest.raises(pt.UsageError, match="make_vec"):
        pt.make(DOORS)


@pytest.mark.parametrize(
    ("edit", "keys", "message"),
    [
        (("beacon.h", "env->steps = 0;", "env->steps = 0"), {}, r"beacon\.h:3\d:\d+: error"),
        (("beacon.h", "BeginDrawing()", "DrawFractal()"), {}, "(?s)DrawFractal.*stand-in"),
        (("beacon.h", "float *actions,", "double* actions;\nfloat"), {}, "must be a float"),
        (("binding.c", "ByteTensor", "FloatTensor"), {}, "type of its observations"),
        (("binding.c", "NUM_ATNS 1", "NUM_ATNS 2"), {}, "ACT_SIZES has 1 sizes"),
        (("binding.c", '"patience"', '"haste"'), {}, "needs the key haste"),
        (("binding.c", "vecenv.h", "../env_binding.h"), {}, "form of PufferLib 3.0"),
        (("binding.c", "env->num_agents = 1", ""), {}, "no world with an agent"),
        (("beacon.h", "length.txt", "width.txt"), {}, r"exit\(3\).*could not open .*width.txt"),
        (None, {"patiense": 3}, "Did you mean 'patience'"),
        (None, {"patience": "long"}, "must be a number"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(tmp_path, edit, keys, message):
    game = copied(tmp_path, "beacon") if edit else BEACON
    if edit:
        file = Path(game, edit[0])
        file.write_text(file.read_text().replace(*edit[1:]))
    with pytest.raises(pt.UsageError, match=message):
        opened(game, **keys)


def test_a_game_of_5_0_may_name_its_type_after_the_header(tmp_path):
    file = Path(copied(tmp_path, "doors"), "doors.h")
    late = (
        file.read_text()
        .replace("typedef float obs_t;", "")
        .replace("static int", "typedef float obs_t; int")
    )
    file.write_text(
        late.replace("env->agents[i].observations", "((obs_t*)env->agents[i].observations)")
    )
    with opened(str(file.parent)) as game, opened(DOORS) as usual:
        assert (game.observed.features == usual.observed.features).all()


def test_what_cannot_be_shown_still_trains():
    with trainer(BEACON, env__mischief=SOLID, train__total_timesteps=1) as training:
        training.run()
        with pytest.raises(pt.UsageError, match=r"draws in 3-D.*DrawCube"):
            pt.evaluate(training.agent(), render="terminal")
    with opened(HERD) as game, pytest.raises(pt.UsageError, match="draws nothing"):
        game.frame()


@pytest.mark.parametrize(
    ("mischief", "message"),
    [
        (CRASH, "beacon crashed"),
        (QUIT, "called exit(7)"),
        (BAD_REWARD, "not finite at its step 40"),
    ],
)
def test_a_game_that_fails_is_named_and_the_last_checkpoint_stays(
    tmp_path, mischief, message, device
):
    keys = (f"--env.mischief={mischief}", "--base.checkpoint_seconds=1e-9", f"--device={device}")
    train = ("-m", "puffer_train", "train", BEACON, *keys, f"--run-dir={tmp_path}")
    done = subprocess.run([sys.executable, *train], capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
    assert pt.load_agent(tmp_path).spaces.layout.features == 18


def test_the_check_finds_the_line_of_a_crash():
    lines = Path(BEACON, "beacon.h").read_text().splitlines()
    line = next(n for n, text in enumerate(lines, 1) if "== CRASH" in text)
    (finding,) = check_ocean(BEACON, {"mischief": CRASH}, 100, 0).findings
    assert finding.level == "error" and f"beacon.h:{line}" in finding.problem


def test_the_stand_in_computes_as_raylib_does_and_compiles_without_a_warning(tmp_path):
    (tmp_path / "pt_raylib_names.h").write_text(names_header())
    (tmp_path / "main.cpp").write_text("""
#include <cstdio>
#include "raymath.h"
void show(Vector3 v) { printf("%f %f %f\\n", v.x, v.y, v.z); }
void show(Color c) { show(Vector3{float(c.r), float(c.g), float(c.b)}); }
int main() {
  const Vector3 x{1, 0, 0}, y{0, 1, 0}, z{0, 0, 1};
  show(Vector3Transform(x, MatrixMultiply(MatrixRotateZ(PI / 2), MatrixTranslate(1, 2, 3))));
  show(Vector3RotateByQuaternion(z, QuaternionFromVector3ToVector3(z, y)));
  show(Vector3RotateByAxisAngle(x, {1, 1, 1}, 2 * PI / 3));
  show(Vector3MoveTowards(x, {4, 4, 0}, 2.5f));
  show(Vector3{Wrap(-1, 0, 5), Remap(3, 2, 4, 10, 20), Vector2Angle({1, 0}, {0, -2})});
  show(ColorFromHSV(150, 1, 1));
  const Camera2D camera{{5, 5}, {1, 2}, 90, 2};
  const Vector2 seen = GetWorldToScreen2D({2, 2}, camera);
  show(Vector3{seen.x, seen.y, GetScreenToWorld2D(seen, camera).x});
}""")
    ours = paths.SOURCES / "ocean"
    sources = [tmp_path / "main.cpp", ours / "runtime.cpp", ours / "drawing.cpp"]
    folders = [f"-I{folder}" for folder in (paths.SOURCES, ours / "include", tmp_path)]
    flags = ("-std=c++17", "-Wall", "-Wextra", "-Werror", "-fvisibility=hidden", *folders)
    subprocess.run([*cxx_command(), *flags, *sources, "-o", tmp_path / "main"], check=True)
    found = np.loadtxt(subprocess.check_output(tmp_path / "main", text=True).splitlines())
    wanted = [[1, 3, 3], [0, 1, 0], [0, 1, 0], [2.5, 2, 0], [4, 15, -np.pi / 2], [0, 255, 127]]
    np.testing.assert_allclose(found, [*wanted, [5, 7, 2]], atol=1e-5)
