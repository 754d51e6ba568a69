import gc
import math
import os
import signal
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
from small_runs import STEPS, Counter, differing, reports, small, tensors, train, train_until

import puffer_train as pt
from puffer_train.backend.graphs import Replayed
from puffer_train.cli.main import main
from puffer_train.learn.metrics import reports_at
from puffer_train.runs.folder import list_checkpoints


class Listener:
    def __init__(self):
        self.heard = []

    def __getattr__(self, name):
        return lambda *args: self.heard.append((name, *args))


def test_a_run_leaves_its_config_its_metrics_and_a_checkpoint(tmp_path, device):
    summary = train(tmp_path, base__device=str(device), train__total_timesteps=5 * STEPS + 1)
    rows = reports(tmp_path)
    assert [row["step"] for row in rows] == [STEPS * n for n in range(1, 7)]
    seconds = [row["seconds"] for row in rows]
    assert 0 < seconds[0] < seconds[-1] <= summary.seconds
    assert seconds == sorted(seconds)
    assert rows[0]["episode_return"] is None
    assert rows[2]["episode_length"] == summary.episode_length == 10
    assert (summary.steps, summary.sps) == (6 * STEPS, 6 * STEPS / summary.seconds)
    assert summary.checkpoint == str(tmp_path / "checkpoints" / f"step-{6 * STEPS}.safetensors")
    assert summary.device.startswith(torch.device(device).type)
    assert "run_dir" not in (tmp_path / "config.ini").read_text()


def test_the_saved_config_repeats_the_run_bit_for_bit(tmp_path, device):
    train(tmp_path / "first", base__device=str(device), base__seed=5)
    config = pt.load_config(tmp_path / "first/config.ini", {"base.run_dir": tmp_path / "second"})
    pt.Trainer(config).run()
    assert not differing(tensors(tmp_path / "first"), tensors(tmp_path / "second"))


def test_iterating_and_running_give_the_same_reports(tmp_path, device):
    def timeless(rows):
        return [{k: v for k, v in r.items() if not k.endswith(("seconds", "sps"))} for r in rows]

    train(tmp_path, 71, base__device=str(device))
    with pt.Trainer(small(None, 71, base__device=str(device)), run_folder=False) as trainer:
        yielded = [(metrics, trainer.step) for metrics in trainer]
    assert [step // STEPS for _, step in yielded] == [*range(1, 65), 66, 68, 70, 71]
    assert timeless(metrics for metrics, _ in yielded) == timeless(reports(tmp_path))


@pytest.mark.parametrize("iterations", [50, 200, 5000, 100_000])
def test_a_run_of_any_length_has_fifty_reports_and_not_thousands(iterations):
    assert 50 <= sum(map(reports_at, range(1, iterations + 1))) < 1000


def test_seconds_cover_the_steps_and_not_the_start_up_or_a_pause():
    def make():
        time.sleep(0.3)
        return Counter(on_step=lambda steps: time.sleep(0.005))

    began = time.perf_counter()
    config = small(None, env=None, vec__total_agents=1, train__total_timesteps=8)
    with pt.Trainer(config, make, run_folder=False) as trainer:
        next(iter(trainer))
        time.sleep(0.3)
        summary = trainer.run()
    assert summary.startup_seconds >= 0.3
    assert 8 * 0.005 <= summary.seconds <= time.perf_counter() - began - 0.6


def test_reporters_hear_the_start_each_report_and_the_summary(tmp_path):
    listener = Listener()
    with pt.Trainer(small(tmp_path, 2), reporters=[listener]) as trainer:
        summary = trainer.run()
    start, *rest = listener.heard
    assert (start[0], start[1].total_steps, start[1].agents) == ("start", 2 * STEPS, 8)
    rows = [("report", row) for row in reports(tmp_path)]
    assert rest == [*rows, ("finish", summary.to_dict()), ("close",)]


def test_trainers_without_a_folder_write_nothing_and_leave_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler, threads = signal.getsignal(signal.SIGINT), set(threading.enumerate())
    trainer = pt.Trainer(small(), run_folder=False)
    assert trainer.run().checkpoint is None
    policy = weakref.ref(trainer.policy)
    del trainer
    gc.collect()
    assert policy() is None
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(signal.SIGINT) == handler
    assert set(threading.enumerate()) <= threads


def test_runs_begun_in_the_same_second_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda form: "DATE-TIME")
    folders = [Path(train(None, 1).run_dir).relative_to(tmp_path) for _ in range(2)]
    assert folders == [Path("runs/breakout-DATE-TIME"), Path("runs/breakout-DATE-TIME-2")]


def test_the_metrics_ring_wraps_round(monkeypatch):
    def rates():
        listener = Listener()
        pt.Trainer(small(None, 12), reporters=[listener], run_folder=False).run()
        return [heard[1]["learning_rate"] for heard in listener.heard if heard[0] == "report"]

    expected = rates()
    monkeypatch.setattr("puffer_train.learn.ring.RING_SIZE", 5)
    assert rates() == expected == sorted(set(expected), reverse=True)


def test_only_the_newest_checkpoints_are_kept(tmp_path):
    train(tmp_path, 5, base__checkpoint_seconds=0, base__keep_checkpoints=2)
    assert list(list_checkpoints(tmp_path)) == [4 * STEPS, 5 * STEPS]


def test_a_folder_that_holds_a_run_is_refused_and_untouched(tmp_path):
    train(tmp_path, 1)
    before = reports(tmp_path)
    with pytest.raises(pt.UsageError, match="--resume"):
        train(tmp_path, 2)
    assert reports(tmp_path) == before


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device", "cuda:99"], "--device cpu"),
        (["--vec.total_agents", "2e9"], "GB. Lower vec.total_agents"),
        (["--train.horizon", "2e9"], "train.horizon"),
        (["--policy.hidden_size", "65536", "--policy.num_layers", "200"], "policy.hidden_size"),
        (["--run-dir", "file/run"], "Cannot write to"),
        (["--init", "nowhere"], "no run folder or checkpoint file nowhere"),
    ],
)
def test_a_run_that_cannot_work_exits_2_and_makes_no_folder(
    tmp_path, monkeypatch, capfd, flags, words
):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    assert main(["train", "breakout", "--vec.total_agents", "8", *flags]) == 2
    assert words in capfd.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_checkpoint(tmp_path, device):
    config = small(tmp_path, base__checkpoint_seconds=0, base__device=str(device))
    with pt.Trainer(config) as trainer:
        train_until(trainer, 2)
        with torch.no_grad():
            trainer.policy.network.decoder.weight[-1] = math.nan
        with pytest.raises(pt.RunError, match="diverged"):
            trainer.run()
        with pytest.raises(pt.RunError):
            trainer.save()
    assert max(list_checkpoints(tmp_path)) == 2 * STEPS
    assert pt.Trainer.resume(tmp_path).run().steps == 6 * STEPS


def test_an_environment_that_raises_loses_no_whole_iteration(tmp_path):
    def fail(steps):
        if steps == 4 * 3 + 2:
            raise ZeroDivisionError("in the simulator")

    with (
        pytest.raises(Exception, match="in the simulator"),
        pt.Trainer(small(tmp_path, env=None), lambda: Counter(on_step=fail)) as trainer,
    ):
        trainer.run()
    assert list(list_checkpoints(tmp_path)) == [3 * STEPS]
    assert [row["step"] for row in reports(tmp_path)] == [STEPS, 2 * STEPS, 3 * STEPS]


@pytest.mark.parametrize(
    "change",
    [lambda _: None, lambda trainer: trainer.set("train.target_kl", 0.01), lambda x: x.policy],
    ids=["nothing", "a held KL", "a torch module"],
)
def test_a_failed_iteration_is_undone_whatever_has_joined_the_state(change, tmp_path, device):
    def fail(steps):
        if steps == 4 * 6 + 2:
            raise ZeroDivisionError("in the simulator")

    for name, fails in (("stopped", False), ("failed", True)):
        config = small(tmp_path / name, 9, None, base__device=str(device))
        with pt.Trainer(config, lambda: Counter(on_step=fail)) as trainer:
            train_until(trainer, 2)
            change(trainer)
            train_until(trainer, 6)
            if fails:
                with pytest.raises(pt.RunError, match="in the simulator"):
                    trainer.run()
    assert list(list_checkpoints(tmp_path / "failed")) == [6 * STEPS]
    assert not differing(tensors(tmp_path / "stopped"), tensors(tmp_path / "failed"))


@pytest.mark.gpu
@pytest.mark.parametrize(("engine", "width"), [("fused", 32), ("fused", 256), ("ops", 32)])
def test_a_python_environments_graphs_learn_what_plain_launches_do(
    engine, width, tmp_path, monkeypatch
):
    def trained(name):
        keys = {"base__device": "cuda:0", "base__engine": engine, "policy__hidden_size": width}
        config = small(tmp_path / name, 9, None, vec__max_episode_steps=3, **keys)
        with pt.Trainer(config, Counter) as trainer:
            trainer.run()
        return tensors(tmp_path / name)

    in_graphs = trained("in_graphs")
    monkeypatch.setattr(Replayed, "run", lambda _, function: function())
    assert not differing(in_graphs, trained("plain"))


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_is_passed_on_and_leaves_the_trainer_usable(tmp_path, number, raised):
    sent = []

    def send(steps):
        if steps == 6 and not sent:
            sent.append(os.kill(os.getpid(), number))

    with pt.Trainer(small(tmp_path, env=None), lambda: Counter(on_step=send)) as trainer:
        with pytest.raises(raised):
            trainer.run()
        assert trainer.summary().stopped_by == number.name
        assert list(list_checkpoints(tmp_path)) == [2 * STEPS]
        assert trainer.run().stopped_by is None
    assert [row["step"] for row in reports(tmp_path)] == [STEPS * n for n in range(1, 7)]


def test_ctrl_c_saves_without_waiting_for_an_environment_that_hangs(tmp_path):
    events = []

    def hang(steps):
        if steps == 10 and not events:
            events.append("hung")
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60)
            events.append("woke")

    with pt.Trainer(small(tmp_path, env=None), lambda: Counter(on_step=hang)) as trainer:
        assert trainer.run(reraise=False).steps == 2 * STEPS
        assert events == ["hung"]
        assert list(list_checkpoints(tmp_path)) == [2 * STEPS]
        assert trainer.run().steps == 6 * STEPS


def test_a_second_ctrl_c_ends_the_run_at_once(tmp_path):
    def interrupt_twice(steps):
        if steps == 6:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.15)
            os.kill(os.getpid(), signal.SIGINT)

    make = lambda: Counter(on_step=interrupt_twice)  # noqa: E731
    with pytest.raises(KeyboardInterrupt), pt.Trainer(small(tmp_path, env=None), make) as trainer:
        trainer.run(reraise=False)
    assert not list_checkpoints(tmp_path)


def test_a_signal_as_the_run_ends_is_not_swallowed(tmp_path):
    listener = Listener()
    listener.finish = lambda summary: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        pt.Trainer(small(tmp_path, 1), reporters=[listener]).run()
    assert list(list_checkpoints(tmp_path)) == [STEPS]


def test_a_trainer_works_outside_the_main_thread():
    summaries = []
    trainer = pt.Trainer(small(), run_folder=False)
    thread = threading.Thread(target=lambda: summaries.append(trainer.run()))
    thread.start()
    thread.join()
    assert summaries[0].steps == 6 * STEPS
