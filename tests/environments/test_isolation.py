"""Global generators, the working directory and process-wide settings."""

import logging
import os
import random
import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from ordinary_envs import Drawing, DrawingByName, Moving
from python_envs import NUMBER, Counter
from scripted import play, playing

import puffer_train as pt
from puffer_train.core import notes
from puffer_train.environments import placement
from puffer_train.environments.isolation import PROBED_STEPS

LATE = PROBED_STEPS + 4
TINY = {"vec.total_agents": 4, "vec.num_workers": 0, "train.horizon": 8, "base.device": "cpu"}
TINY |= {"train.minibatch_size": 32, "train.total_timesteps": 96, "policy.hidden_size": 16}


def drawing_from_torch():
    class Local(Drawing):  # so that a worker gets it by value, and has not imported torch
        def __init__(self):
            import torch

            self.normal = torch.randn
            super().__init__("torch")

        def draw(self):
            return self.normal(()).item()

    return Local


def seen(source, parameters, **options):
    rollout, _ = play(source, 4, LATE + 6, parameters, **options)
    return rollout.observed.features


@pytest.mark.parametrize(
    ("source", "parameters", "workers"),
    [
        (Drawing, {"source": "random"}, 3),
        (Drawing, {"source": "numpy", "own_seed": 0}, 2),
        (Drawing, {"source": "numpy", "start": 2}, 2),
        (DrawingByName, {"source": "both", "start": LATE}, 2),
        (drawing_from_torch(), {}, 1),
    ],
)
def test_draws_from_global_generators_repeat_on_any_number_of_workers(
    source, parameters, workers, caplog
):
    alone = seen(source, parameters, seed=5, max_episode_steps=3)
    assert len(alone[:, -5:, 0].unique()) == 20
    for count in (0, workers):
        again = seen(source, parameters, seed=5, max_episode_steps=3, num_workers=count)
        assert torch.equal(again, alone)
    assert not torch.isin(seen(source, parameters, seed=6)[:, -5:, 0], alone).any()
    assert not caplog.text


def test_a_copy_that_seeds_the_global_generators_gets_their_true_streams():
    class Seeding(Counter):
        def reset(self, **options):
            random.seed(3), np.random.seed(3), torch.manual_seed(3)
            return super().reset(**options)

        def draw(self):
            return [random.gauss(), np.random.rand(), torch.rand(()).item()]

    python, numpy, own = random.Random(3), np.random.RandomState(3), torch.Generator()
    own.manual_seed(3)
    with playing(Seeding, agents=3) as (environment, _):
        for _ in range(700):  # past the 624 words of a state
            expected = [python.gauss(), numpy.rand(), torch.rand((), generator=own).item()]
            assert environment.call("draw") == [expected] * 3


@pytest.mark.parametrize("workers", [0, 1])
def test_a_first_draw_that_could_not_be_foreseen_is_told(workers, tmp_path, caplog):
    (tmp_path / "late.py").write_text(
        "import python_envs\nfrom numpy.random import rand\n"
        "class Late(python_envs.Counter):\n"
        "    def step(self, action):\n"
        f"        self.steps > {LATE} and rand()\n"
        "        return super().step(action)\n"
    )
    with playing(f"{tmp_path}/late.py:Late", 2, LATE + 3, num_workers=workers) as (_, collector):
        collector.collect(), collector.collect()
    assert caplog.text.count("drew from the global generator of `np.random`") == 1


def test_what_the_program_draws_in_mid_rollout_is_not_blamed_on_the_environment(caplog):
    with playing("gym:CartPole-v1", agents=2, horizon=LATE) as (_, collector):
        collector.engine.value = lambda observed, hidden, out: out.fill(random.random())
        collector.collect(), collector.collect()
    assert not caplog.text


def test_an_environment_with_its_own_generator_is_not_taken_to_use_the_global_ones():
    with playing("gym:CartPole-v1", agents=2, horizon=LATE) as (environment, collector):
        collector.collect()
        assert not environment.pool.recipe.isolation.used


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_the_programs_own_generators_go_on_as_if_nothing_had_run(bits):
    def draws():
        return random.gauss(), np.random.normal(), torch.randn(()).item()

    def second_draws(meanwhile):
        np.random.set_bit_generator(bits(1))
        random.seed(1), torch.manual_seed(1)
        draws()  # which leaves a spare deviate in each
        meanwhile()
        return draws(), draws()

    def both():
        seen(DrawingByName, {"source": "both"}), seen(drawing_from_torch(), {})

    usual = np.random.get_bit_generator()
    try:
        assert second_draws(both) == second_draws(lambda: None)
    finally:
        np.random.set_bit_generator(usual)


def test_what_a_module_draws_as_it_is_imported_is_the_same_in_every_worker(tmp_path):
    (tmp_path / "maze.py").write_text(
        "import numpy as np, python_envs\n"
        "class Maze(python_envs.Counter):\n    walls = np.random.rand()\n"
    )
    walls = set()
    for workers in (0, 2):
        with playing(f"{tmp_path}/maze.py:Maze", 2, num_workers=workers) as (environment, _):
            walls.update(environment.call("walls"))
    assert len(walls) == 1


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets" / "pay").write_text("7")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Moving, "has_moved", False)
    return tmp_path


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("how", "phrase"),
    [("once", ""), ("each", "made only once in a process"), ("own", "work in the last one's")],
)
def test_copies_work_where_they_moved_and_the_program_stays(how, phrase, workers, project, caplog):
    with playing(Moving, 3, LATE, {"how": how}, num_workers=workers) as (environment, collector):
        assert np.unique(collector.collect().rewards).tolist() == [7]
        assert Path.cwd() == project
        (folder,) = set(environment.call("folder"))
    assert project in folder.parents and Path.cwd() == project
    assert [phrase in note for note in caplog.messages] == [True] * bool(phrase)


@pytest.mark.parametrize("at_import", [True, False])
def test_a_move_that_is_made_once_holds_for_later_runs_too(at_import, project):
    (project / "moving.py").write_text(
        "import os\nfrom ordinary_envs import Moving\n"
        + at_import * "os.chdir('assets')\nMoving.has_moved = True\n"
    )
    for workers in (0, 0, 1):
        rollout, _ = play("moving.py:Moving", 2, parameters={"how": "once"}, num_workers=workers)
        assert (rollout.rewards.unique().tolist(), Path.cwd()) == ([7], project)


def settings():
    return (
        torch.get_default_dtype(),
        torch.get_default_device().type,
        torch.is_grad_enabled(),
        torch.get_num_threads(),
        np.geterr()["divide"],
        warnings.filters[0][0] == "error",
        logging.root.manager.disable,
    )


def unsettle(device="meta"):
    torch.set_default_dtype(torch.float64)
    torch.set_default_device(device)
    torch.set_grad_enabled(False)
    torch.set_num_threads(3)
    np.seterr(all="raise")
    warnings.simplefilter("error")
    logging.disable(logging.CRITICAL)


def trained(env):
    with pt.Trainer(pt.Config().replace(TINY), env, run_folder=False) as trainer:
        trainer.run()
        return torch.cat([weight.flatten() for weight in trainer.policy.parameters()])


def test_an_environments_settings_hold_for_it_and_for_nobody_else():
    class Unsettling(Counter):
        def __init__(self):
            super().__init__()
            unsettle()

        def step(self, action):
            assert settings() == (torch.float64, "meta", False, 3, "raise", True, logging.CRITICAL)
            return super().step(action)

    plain, before = trained(Counter), settings()
    assert torch.equal(trained(Unsettling), plain)
    assert settings() == before


class MovingLate(Counter):
    def step(self, action):
        if self.steps == LATE:
            os.chdir("assets")
        return super().step(action)


class WithoutGradientsLate(Counter):
    def step(self, action):
        assert torch.is_grad_enabled() == (self.steps <= LATE)
        torch.set_grad_enabled(self.steps < LATE)
        return super().step(action)


@pytest.mark.parametrize("source", [MovingLate, WithoutGradientsLate])
def test_a_step_deep_in_a_run_cannot_move_the_program_or_turn_its_gradients_off(source, project):
    play(source, horizon=LATE + 3)
    assert (Path.cwd(), torch.is_grad_enabled()) == (project, True)


def test_a_tensor_simulator_keeps_its_settings_and_repeats():
    class Doubles:
        single_observation_space, single_action_space = NUMBER, gym.spaces.Discrete(2)

        def __init__(self, num_envs):
            self.num_envs = num_envs
            torch.set_default_dtype(torch.float64)
            self.weights = torch.randn(1, 1)

        def reset(self, seed=None):
            return torch.randn(self.num_envs, 1) @ self.weights, {}

        def step(self, actions):
            never = torch.zeros(self.num_envs, dtype=torch.bool)
            return self.reset()[0], actions * 1.0, never, never, {}

    assert torch.equal(trained(Doubles), trained(Doubles))
    assert torch.get_default_dtype() == torch.float32


def test_a_worker_has_the_settings_of_the_users_program():
    class Asking(Counter):
        def errors(self):
            return np.geterr()["divide"]

    with np.errstate(divide="raise"), playing(Asking, num_workers=1) as (environment, _):
        assert environment.call("errors") == ["raise"]


def test_an_environments_logging_does_not_swallow_notes(tmp_path, monkeypatch, capsys):
    def make():
        logging.basicConfig(filename=tmp_path / "log", level=logging.ERROR)
        notes.logger.disabled = True  # as logging.config.dictConfig does to every logger
        logging.disable(logging.CRITICAL)
        return Counter()

    for logger in (logging.root, notes.logger):
        for name, value in (("handlers", []), ("level", logger.level), ("propagate", True)):
            monkeypatch.setattr(logger, name, value)
    with playing(make):
        notes.note("a note")
    logging.root.handlers[0].close()
    assert capsys.readouterr().err == "a note\n"


def test_an_import_that_limits_its_threads_still_gets_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(placement, "QUICK_RESET_SECONDS", 1e9)
    (tmp_path / "frugal.py").write_text(
        "import os\nos.environ['OMP_NUM_THREADS'] = '1'\nfrom python_envs import Counter"
    )
    with playing(f"{tmp_path}/frugal.py:Counter", 4, num_workers=None) as (environment, _):
        assert len(set(environment.call("pid")) - {os.getpid()}) == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_closing_suspects_nobody_of_drawing_from_torch(workers, tmp_path, caplog):
    (tmp_path / "torchy.py").write_text("import torch\nfrom python_envs import Counter")
    with playing(f"{tmp_path}/torchy.py:Counter", 2, num_workers=workers) as (_, collector):
        collector.collect()
    assert "drew from" not in caplog.text


COLLECTING = """
import gc, gymnasium, torch
import puffer_train as pt

closed = []

class Closing(gymnasium.Wrapper):
    def close(self):
        closed.append(self)

config = pt.load_config(None, {"vec.num_workers": 0, "vec.total_agents": 1})
make = lambda: Closing(gymnasium.make("CartPole-v1"))
expected = torch.get_rng_state()
for allocations in range(6):  # one of these puts the collection inside `get_state`
    gc.collect()
    gc.disable()
    dropped = pt.Trainer(config, make, reporters=[], run_folder=False)
    dropped.itself = dropped
    closed.clear()
    del dropped
    gc.set_threshold(gc.get_count()[0] + allocations)
    gc.enable()
    states = [torch.get_rng_state() for _ in range(10)]
    assert closed and all(torch.equal(state, expected) for state in states)
"""


def test_a_dropped_trainer_is_closed_even_while_torch_holds_its_generators_lock():
    subprocess.run([sys.executable, "-c", COLLECTING], check=True, timeout=60)
