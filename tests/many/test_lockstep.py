"""Runs that share launches end with the bits that each has alone, on the emulator and on a GPU."""

import numpy as np
import pytest

from puffer_train import Trainer, evaluate, load_config
from puffer_train.backend import arrays, cuda, lockstep
from puffer_train.core.errors import RunError, UsageError
from puffer_train.core.stopping import StopRequest
from puffer_train.many.wave import train_wave
from puffer_train.sweep import search, worker
from puffer_train.sweep.records import Options

SMALL = {"vec.total_agents": 16, "train.horizon": 8, "train.minibatch_size": 64}
SMALL |= {"train.total_timesteps": 384, "train.replay_ratio": 1}
SMALL |= {"policy.hidden_size": 32, "policy.num_layers": 1}
EVERYTHING = {"train.vtrace": True, "train.prio_alpha": 0.7, "train.center_rewards": True}
EVERYTHING |= {"policy.normalize_observations": "standard", "vec.max_episode_steps": 5}


class Entrant:
    def __init__(self, config):
        self.config, self.reports, self.error, self.state = config, [], None, None

    def open(self, company=None):
        return Trainer(self.config, reporters=[self], run_folder=False, _company=company)

    def end(self, trainer, error):
        self.error = error
        if trainer and not error:
            saved = trainer._parts.saved().items()
            self.state = {name: arrays.on_host(x).tobytes() for name, x in saved}

    def report(self, metrics):
        self.reports.append(
            {k: x for k, x in metrics.items() if not k.endswith(("seconds", "sps"))}
        )

    def start(self, *_):
        pass

    finish = close = start


def entrants(game, device, changes, common=SMALL):
    config = load_config(game, {"base.device": device} | common)
    return [Entrant(config.replace({"base.seed": n} | own)) for n, own in enumerate(changes)]


def assert_as_alone(entrant):
    alone = Entrant(entrant.config)
    with alone.open() as trainer:
        trainer.run()
        alone.end(trainer, None)
    assert entrant.error is None
    assert [name for name, x in alone.state.items() if entrant.state[name] != x] == []
    assert entrant.reports == alone.reports != []


@pytest.mark.parametrize(
    ("game", "own"),
    [
        ("cartpole", {}),
        ("pendulum", EVERYTHING),
        ("connect4_selfplay", {}),
        ("pendulum", EVERYTHING | {"policy.hidden_size": 48}),
    ],
)
def test_runs_with_their_own_seeds_settings_and_lengths_are_as_alone(kernel_device, game, own):
    changes = [
        {},
        {"train.learning_rate": 0.02, "train.gamma": 0.9},
        {"train.total_timesteps": 128},
    ]
    changes += [{"train.replay_ratio": 2}]  # whose updates are not the others'
    runs = entrants(game, kernel_device, changes, SMALL | own)
    assert train_wave(runs, StopRequest()) == len(runs)
    for run in runs:
        assert_as_alone(run)
    assert len({run.state["policy.network.decoder.weight"] for run in runs}) == len(runs)


@pytest.mark.gpu
@pytest.mark.parametrize("game", ["breakout", "cartpole", "snake", "turf", "minatar_asterix"])
def test_more_runs_than_a_launch_holds_are_as_alone_on_the_games_own_config(game):
    steps = {"train.total_timesteps": 600_000}
    runs = entrants(game, "cuda", [{}] * (lockstep.MOST_RUNS + 2), steps)
    assert train_wave(runs, StopRequest()) == len(runs)
    for run in (runs[0], runs[lockstep.MOST_RUNS - 1], runs[-1]):
        assert_as_alone(run)


def test_runs_that_evaluate_are_as_alone_and_one_that_reaches_its_target_leaves_early(
    kernel_device,
):
    every = {"eval.every_steps": 128, "eval.episodes": 4}
    runs = entrants("cartpole", kernel_device, [{}, {"eval.target": 1}, {}], SMALL | every)
    train_wave(runs, StopRequest())
    assert [len(run.reports) for run in runs] == [3, 1, 3]
    for run in runs:
        assert_as_alone(run)


def test_a_wave_makes_the_launches_of_one_run(kernel_device, monkeypatch):
    grids, launch = [], cuda.Module._launch

    def spy(module, name, device, sizes, *rest):
        if name == "fused_gradient":
            grids.append(sizes[2])
        launch(module, name, device, sizes, *rest)

    monkeypatch.setattr(cuda.Module, "_launch", spy)
    train_wave(entrants("cartpole", kernel_device, [{}] * 5), StopRequest())
    assert set(grids) == {5}


def test_a_run_that_diverges_leaves_the_others_as_they_would_be(kernel_device):
    runs = entrants("cartpole", kernel_device, [{}, {"train.learning_rate": 1e30}, {}])
    with np.errstate(all="ignore"):
        train_wave(runs, StopRequest())
    assert isinstance(runs[1].error, RunError) and "diverged" in str(runs[1].error)
    assert_as_alone(runs[0])
    assert_as_alone(runs[2])


def test_a_wave_ends_where_memory_does(kernel_device):
    runs = entrants("cartpole", kernel_device, [{}] * 4)

    def no_room(company):
        raise UsageError("The run needs more memory") from MemoryError()

    runs[2].open = no_room
    assert train_wave(runs, StopRequest()) == 2
    assert [(run.state is None, run.error) for run in runs] == [(n > 1, None) for n in range(4)]


def test_runs_that_cannot_share_launches_go_one_at_a_time():
    runs = entrants("cartpole", "cpu", [{}] * 2)
    assert train_wave(runs, StopRequest()) == 1
    assert_as_alone(runs[0])


def test_a_sweeps_trials_of_one_shape_train_and_score_together_as_they_would_alone(
    kernel_device, tmp_path, monkeypatch
):
    waves = []
    monkeypatch.setattr(worker, "_FEWEST_WAVES", 2)
    monkeypatch.setattr(search, "_write_plot", lambda *_: None)
    monkeypatch.setattr(
        worker, "train_wave", lambda *x, **k: waves.append(train_wave(*x, **k)) or waves[-1]
    )
    ranges = {"sweep.train.learning_rate.min": 0.001, "sweep.train.learning_rate.max": 0.1}
    keys = {"base.device": kernel_device, "base.run_dir": str(tmp_path), "sweep.target": None}
    config = load_config("cartpole", SMALL | ranges | keys)
    result = search.search(config, Options(6, 1, 2, prune=False), episodes=16, plain=True)
    assert waves[:2] == [1, 3]
    first, *others = result["trials"]
    assert [run["seconds"] for run in others] == pytest.approx([first["seconds"]] * 5)
    for run in (others[1], result["reruns"][-1]):
        own = config.replace(run["values"] | {"base.seed": run["seed"]})
        with Trainer(own, run_folder=False) as trainer:
            trainer.run()
            alone = evaluate(trainer.agent(), episodes=16, seed=run["seed"], device=kernel_device)
        assert alone.score == run["score"]
