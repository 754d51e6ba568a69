"""Workers, and faults with and without them."""

import importlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import torch
from ordinary_envs import Closing, Parent
from python_envs import Counter, Faulty, Noise, OnlyOnce
from scripted import means, play, playing

import puffer_train as pt
from puffer_train.core.errors import RunError, UsageError
from puffer_train.environments import placement, pool
from puffer_train.environments.pool import share_out, split

TESTS = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_seed_gives_eight_streams_and_the_same_on_any_number_of_workers():
    alone, _ = play(Noise, agents=8, horizon=12, seed=5)
    assert len(set(alone.observed.features[:, 0, 0].tolist())) == 8
    for workers in (0, 1, 3):
        again, _ = play(Noise, agents=8, horizon=12, seed=5, num_workers=workers)
        assert torch.equal(again.observed.features, alone.observed.features)
        for name in ("actions", "rewards", "next_values", "ended"):
            assert torch.equal(getattr(again, name), getattr(alone, name))
    other, _ = play(Noise, agents=8, horizon=12, seed=6)
    assert not torch.isin(other.observed.features, alone.observed.features).any()


def test_a_rank_plays_its_part_of_the_whole():
    whole, part = play(Noise, agents=8)[0], play(Noise, agents=4, first_agent=4)[0]
    assert torch.equal(part.observed.features, whole.observed.features[4:])
    assert torch.equal(part.actions, whole.actions[4:])


def test_every_instance_has_one_host_and_the_hosts_have_even_loads():
    for instances in range(1, 20):
        for hosts in range(1, instances + 1):
            shares = share_out(split(range(instances), min(2, instances)), hosts)
            owned = [[number for part in share for number in part] for share in shares]
            assert sorted(number for own in owned for number in own) == list(range(instances))
            assert max(map(len, owned)) - min(map(len, owned)) <= 1
            assert 0 in owned[0]


@pytest.mark.parametrize(("quick", "workers"), [(1e9, 2), (0, 3)])
def test_a_slow_environment_gets_more_workers_than_a_quick_one(quick, workers, monkeypatch):
    monkeypatch.setattr(placement, "allowed_cores", lambda: 3)
    monkeypatch.setattr(placement, "QUICK_RESET_SECONDS", quick)
    with playing(Counter, agents=6, num_workers=None) as (environment, _):
        assert len(set(environment.call("pid"))) == workers


def test_calls_and_parameters_reach_every_environment_in_order():
    with playing(Counter, agents=5, num_workers=2) as (environment, collector):
        environment.set_parameter("length", 2)
        assert environment.call("add", 10, times=3) == [32] * 5
        assert len(set(environment.call("pid")) - {os.getpid()}) == 2
        with pytest.raises(UsageError, match="Did you mean 'length'"):
            environment.set_parameter("lenght", 1)
        collector.collect()
        assert means(environment)["episode_length"] == 2


def test_a_parameter_that_is_kept_under_another_name_cannot_change_mid_run():
    with (
        playing(lambda size=3: Counter(size)) as (environment, _),
        pytest.raises(UsageError, match="takes 'size' when it is made.*self.size"),
    ):
        environment.set_parameter("size", 2)


@pytest.mark.parametrize(
    ("fault", "workers", "message"),
    [
        ("nan", 0, r"observation\[0\] is nan"),
        ("nan", 1, r"observation\[0\] is nan"),
        ("infinite", 0, "the reward is inf"),
        ("list", 0, r"the reward is \[1, 2\]"),
        ("mask", 0, "the action mask allows no action"),
        ("shape", 0, r"observation has shape \(2,\).*declares shape \(1,\)"),
        ("exit", 0, r"sys.exit\(\).*SystemExit"),
        ("raise", 0, r"python_envs.py.*in step.*ZeroDivisionError: the solver diverged"),
        ("raise", 1, r"python_envs.py.*in step.*ZeroDivisionError: the solver diverged"),
    ],
)
def test_a_fault_names_the_environment_the_step_and_the_field(fault, workers, message):
    with pytest.raises(RunError, match=rf"(?s)Faulty \(copy 0\) at step 500.*{message}"):
        play(Faulty, horizon=600, parameters={"fault": fault, "at": 500}, num_workers=workers)


def test_a_worker_that_dies_is_reported_with_its_signal():
    with pytest.raises(RunError, match="Faulty: its worker was killed by SIGKILL"):
        play(Faulty, agents=2, parameters={"fault": "die"}, num_workers=2)


@pytest.mark.parametrize("fault", ["nan", "infinite", "mask", "raise"])
def test_a_fault_can_end_just_its_episode(fault, caplog):
    rollout, found = play(Faulty, horizon=5, parameters={"fault": fault, "at": 3}, on_fault="reset")
    assert rollout.values[0].tolist() == [0, 101, 202, 0, 101]
    assert rollout.next_values[0].tolist() == [101, 202, 202, 101, 202]
    assert rollout.rewards[0].tolist() == [1, 1, 0, 1, 1]
    assert (found["episodes"], found["env_faults"], found["episode_return"]) == (1, 1, 2)
    assert "Faulty (copy 0) at step 3" in caplog.text


def test_what_a_worker_prints_goes_to_the_trainers_current_stream(capsys):
    play(Faulty, parameters={"fault": "print"}, num_workers=1)
    assert capsys.readouterr().out == "hello from the simulator\n"


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_reset_is_named_and_shown_but_not_killed(workers, monkeypatch, caplog, capsys):
    parameters = {"fault": "slow reset", "seconds": 0.5}
    monkeypatch.setattr(pool, "PATIENCE_SECONDS", 0.2)
    with playing(Faulty, parameters=parameters, num_workers=workers) as (environment, collector):
        environment.pool.watchdog.close()  # it may have used up its patience on the start
        environment.pool.watchdog = pool.Watchdog("Faulty")
        collector.collect()
        assert means(environment)["episodes"] == 1
        environment.pool.watchdog.close()
    assert "Faulty has spent 0 s on step 5, or the reset after it" in caplog.text
    assert "in reset" in caplog.text + capsys.readouterr().err


def test_a_closed_watchdog_holds_nothing_that_it_could_free_as_python_exits(monkeypatch):
    monkeypatch.setattr(pool, "PATIENCE_SECONDS", 0.05)
    asked = threading.Event()

    def whereabouts():
        asked.set()
        time.sleep(0.2)
        return ""

    watchdog, held = pool.Watchdog("Faulty"), weakref.ref(whereabouts)
    watchdog.begin("close()", whereabouts)
    assert asked.wait(10)
    watchdog.close()
    del watchdog, whereabouts
    assert held() is None


def test_a_watchdog_can_be_closed_on_its_own_thread(monkeypatch):
    monkeypatch.setattr(pool, "PATIENCE_SECONDS", 0.05)
    watchdog, closed = pool.Watchdog("Faulty"), threading.Event()

    def collecting_garbage():
        watchdog.close()
        closed.set()
        return ""

    watchdog.begin("a reset", collecting_garbage)
    assert closed.wait(10)
    watchdog.close()


def interrupt(work):
    def raise_it(*_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, raise_it)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        with pytest.raises(KeyboardInterrupt):
            work()
    finally:
        signal.signal(signal.SIGALRM, before)


def test_after_an_interrupt_the_next_rollout_starts_new_episodes():
    parameters = {"fault": "slow reset", "seconds": 0.3}
    with playing(Faulty, 2, horizon=6, parameters=parameters, num_workers=1) as (_, collector):
        interrupt(collector.collect)
        assert collector.collect().values.tolist() == [[0, 101, 202, 303, 404, 505]] * 2


def test_closing_does_not_wait_for_an_environment_that_hangs():
    parameters = {"fault": "slow reset", "seconds": 3600}
    with playing(Faulty, parameters=parameters, num_workers=1) as (environment, collector):
        (pid,) = environment.call("pid")
        interrupt(collector.collect)
    assert not psutil.pid_exists(pid)


def marks(folder):
    return sorted(file.name.split()[0] for file in folder.iterdir())


def test_slow_closes_all_complete_however_long_they_take_together(tmp_path, caplog):
    play(Closing, 16, parameters={"folder": tmp_path, "seconds": 0.45}, num_workers=2)
    assert (marks(tmp_path), caplog.text) == (["closed"] * 16, "")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_close_that_fails_is_told_and_the_others_still_close(workers, tmp_path, caplog):
    play(Closing, 3, parameters={"folder": tmp_path, "fails": True}, num_workers=workers)
    assert marks(tmp_path) == ["closed"] * 3
    assert caplog.text.count("OSError: the licence server is gone") == 1


def test_a_step_that_hangs_is_interrupted_so_that_every_copy_closes(tmp_path):
    parameters = {"folder": tmp_path, "hangs_at": 2}
    with playing(Closing, 3, parameters=parameters, num_workers=1) as (_, collector):
        interrupt(collector.collect)
    assert marks(tmp_path) == ["closed"] * 3


def test_ctrl_c_ends_a_close_that_hangs(tmp_path):
    parameters = {"folder": tmp_path, "seconds": 3600}
    with playing(Closing, parameters=parameters, num_workers=1) as (environment, _):
        (pid,) = environment.call("pid")
        interrupt(environment.close)
        assert not psutil.pid_exists(pid)


def test_a_workers_threads_children_and_exit_handlers_finish_their_work(tmp_path, caplog):
    with playing(Closing, parameters={"folder": tmp_path}, num_workers=1) as (environment, _):
        environment.call("leave_work_for_the_exit")
    assert (marks(tmp_path), caplog.text) == (["atexit", "child", "closed", "thread"], "")


def test_a_thread_that_never_ends_is_named_and_its_worker_killed(tmp_path, caplog):
    with playing(Closing, parameters={"folder": tmp_path}, num_workers=1) as (environment, _):
        environment.call("leave_a_thread_running")
    assert "killed, as its thread 'physics'" in caplog.text


def test_a_workers_children_can_be_terminated():
    with playing(Parent, num_workers=1) as (environment, _):
        assert environment.call("end_children") == [([-signal.SIGTERM] * 5, [1, 2])]


def test_children_of_the_trainers_own_process_can_be_terminated_in_mid_run():
    class Forking(Counter):
        def step(self, action):
            if not self.steps:
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
                child.start(), child.terminate(), child.join()
                self.status = child.exitcode
            return super().step(action)

    keys = {"vec.total_agents": 2, "train.total_timesteps": 1, "base.device": "cpu"}
    with pt.Trainer(pt.Config().replace(keys), Forking, run_folder=False) as trainer:
        trainer.run()
        assert trainer.call_env("status") == [-signal.SIGTERM] * 2


def test_a_worker_says_that_it_has_no_standard_input(caplog):
    with playing(Parent, 2, num_workers=1) as (environment, _):
        assert environment.call("read_input") == ["", ""]
    assert caplog.text.count("reads standard input") == 1


def vector(members):
    return gym.vector.SyncVectorEnv([Counter] * members)


def test_a_num_envs_that_counts_worlds_still_gives_the_agents_asked_for(caplog):
    with playing(lambda num_envs: vector(8 * num_envs), agents=24) as (environment, _):
        assert (environment.num_agents, caplog.text) == (24, "")


@pytest.mark.parametrize(
    ("source", "parameters", "message"),
    [
        (lambda num_envs: vector(5), {}, "5 agents.*given num_envs = 12"),
        (lambda num_envs: vector(24), {}, "24 agents.*given num_envs = 6"),
        (lambda num_envs: vector(num_envs), {"num_envs": 3}, "3 agents.*env.num_envs decides"),
        (lambda: vector(10), {}, "20 agents.*10 at a time"),
        (vector(2), {}, "2 agents.*made already"),
    ],
)
def test_another_number_of_agents_than_was_asked_for_is_told(source, parameters, message, caplog):
    play(source, agents=12, parameters=parameters)
    assert re.search(message, caplog.text) and "total_agents asks for 12" in caplog.text


def test_a_worker_outlives_the_signals_that_stop_a_run():
    with playing(Counter, num_workers=1) as (environment, collector):
        for number in (signal.SIGINT, signal.SIGTERM):
            os.kill(environment.call("pid")[0], number)
        assert collector.collect().rewards.sum() == 7


@pytest.mark.parametrize("workers", [0, 2])
def test_an_environment_that_can_be_made_only_once_gets_a_process_each(
    workers, monkeypatch, caplog
):
    monkeypatch.setattr(OnlyOnce, "made", False)
    rollout, found = play(OnlyOnce, agents=8, num_workers=workers)
    assert (rollout.agents, found["episode_return"]) == (max(workers, 1), 3)
    assert "only once in a process (RuntimeError: the simulator is running" in caplog.text


def test_what_cannot_be_sent_to_a_worker_stays_here_unless_workers_were_asked_for(
    monkeypatch, caplog
):
    lock = threading.Lock()
    monkeypatch.setattr(placement, "allowed_cores", lambda: 2)

    def make():
        with lock:
            return Counter()

    assert play(make, agents=8, num_workers=None)[1]["episodes"] == 16
    assert "cannot be sent to a worker" in caplog.text
    with pytest.raises(UsageError, match="cannot pickle.*num_workers = 0"):
        play(make, agents=8, num_workers=2)


SCRIPT = """
import os, signal, time
import gymnasium as gym
from python_envs import Counter
from scripted import play, playing

print("the script runs")

class Own(Counter):
    def hang(self):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(3600)

gym.register("Own-v0", entry_point="__main__:Own", kwargs={"length": 2})
print(play("gym:Own-v0", num_workers=1)[1]["episode_length"])
with playing(lambda: gym.make("Own-v0", length=5), num_workers=1) as (environment, _):
    print(*environment.call("length"), *environment.call("pid"), flush=True)
    environment.call("hang")
"""


def test_a_script_needs_no_guard_and_its_workers_die_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    path = os.pathsep.join([str(TESTS), str(TESTS.parent)])
    command = [sys.executable, tmp_path / "script.py"]
    run = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    *lines, last = run.stdout.splitlines()
    assert (lines, last.split()[0]) == (["the script runs", "2.0"], "5"), run.stderr

    def alive():
        try:
            return psutil.Process(int(last.split()[1])).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while alive() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not alive()


GUARDED_SCRIPT = """
import multiprocessing, threading, time
from python_envs import Counter

def square(x):
    return x * x

class Own(Counter):
    def squares(self, method):
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.map(square, [2, 3])

    def leave_a_thread_running(self):
        threading.Thread(target=time.sleep, args=[3600], name="physics").start()

if __name__ == "__main__":
    from puffer_train.environments import pool
    from scripted import playing

    pool.LEFTOVER_SECONDS = 0
    with playing(Own, num_workers=1) as (environment, _):
        print(*environment.call("squares", "fork"), *environment.call("squares", "spawn"))
    with playing(Own) as (environment, _):
        environment.call("leave_a_thread_running")
"""


def test_a_scripts_functions_reach_a_workers_pool_and_a_stalled_exit_is_explained(tmp_path):
    (tmp_path / "script.py").write_text(GUARDED_SCRIPT)
    path = os.pathsep.join([str(TESTS), str(TESTS.parent)])
    with subprocess.Popen(
        [sys.executable, "-u", tmp_path / "script.py"],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as script:
        try:
            assert script.stdout.readline() == "[4, 9] [4, 9]\n"
            assert "cannot exit while the thread 'physics' runs" in script.stdout.readline()
        finally:
            script.kill()


def test_a_worker_that_cannot_be_started_is_told_of(tmp_path):
    train = "train gym:CartPole-v1 --device cpu --vec.num_workers 8 --train.total_timesteps 1"
    command = f"ulimit -n 24; exec {sys.executable} -m puffer_train {train} --run-dir {tmp_path}"
    result = subprocess.run(["sh", "-c", command], capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "Too many open files. Lower vec.num_workers" in result.stderr


def test_a_worker_keeps_the_programs_entry_when_a_package_registers_it_again(
    tmp_path, monkeypatch, capfd
):
    (tmp_path / "registering.py").write_text(
        "import gymnasium\ngymnasium.register('Twice-v0', 'python_envs:Counter')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        importlib.import_module("registering")
        del gym.registry["Twice-v0"]
        gym.register("Twice-v0", "python_envs:Counter", kwargs={"length": 2})
        assert play("gym:registering:Twice-v0", 2, num_workers=1)[1]["episode_length"] == 2
    finally:
        del gym.registry["Twice-v0"], sys.modules["registering"]
    assert "Overriding" not in capfd.readouterr().err
