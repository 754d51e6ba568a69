"""ALE in halves. On a CPU a run has them only by a patch; scripts/test-simulators has ALE."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import puffer_train as pt
from puffer_train.backend import arrays
from puffer_train.core.device import CPU, Device
from puffer_train.core.environment import EnvOptions
from puffer_train.environments import placement
from puffer_train.environments.halves import batch_scheduling, goes_in_halves
from puffer_train.environments.host import copy_seed
from puffer_train.environments.recipe import Recipe

AGENTS, HORIZON, SEED = 16, 40, 3
GAME = {"max_num_frames_per_episode": 100}


def test_only_ale_that_trains_on_a_gpu_goes_in_halves():
    usual = EnvOptions(64, 0, Device("cuda"), {})
    assert goes_in_halves("atari:Pong", usual) and not goes_in_halves("envpool:Pong-v5", usual)
    for change in (
        {"device": CPU},
        {"episodes": 64},
        {"agents": 63},
        {"agents": 4},
        {"parameters": {"num_envs": 64}},
    ):
        assert not goes_in_halves("atari:Pong", replace(usual, **change))


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="only Linux has it")
def test_only_the_new_threads_keep_batch_scheduling():
    before = os.sched_getscheduler(0)
    with ThreadPoolExecutor(1) as threads:
        with pytest.raises(ZeroDivisionError), batch_scheduling():
            inside = threads.submit(os.sched_getscheduler, 0).result()
            raise ZeroDivisionError
        assert threads.submit(os.sched_getscheduler, 0).result() == inside
    assert os.sched_getscheduler(0) == before
    assert inside == (os.SCHED_BATCH if before == os.SCHED_OTHER else before)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def collecting(request, monkeypatch):
    pytest.importorskip("ale_py")
    if request.param == "cpu":
        monkeypatch.setattr(placement, "goes_in_halves", lambda *_: True)
    keys = {"base.device": request.param, "base.seed": SEED, "policy.hidden_size": 8}
    keys |= {"vec.total_agents": AGENTS, "train.horizon": HORIZON}
    config = pt.load_config("atari:Pong", keys | {f"env.{key}": x for key, x in GAME.items()})
    with pt.Trainer(config, reporters=[], run_folder=False) as trainer:
        yield trainer._parts.collector


def test_halves_give_what_plain_steps_of_their_actions_do(collecting):
    rollout = collecting.collect().map(arrays.on_host)
    assert collecting.environment.call("num_envs") == [AGENTS // 2] * 2
    assert rollout.ended.any(1).all()
    for rows in collecting.pool.groups:
        env = Recipe("atari:Pong", GAME | {"num_envs": AGENTS // 2}).make()
        seen, _ = env.reset(seed=copy_seed(SEED, rows.start))
        for step in range(HORIZON):
            valid = rollout.valid[rows, step]
            frames = seen.reshape(len(valid), -1)
            np.testing.assert_array_equal(rollout.pixels[rows, step][valid], frames[valid])
            seen, *_ = env.step(rollout.actions[rows, step, 0].astype(np.int64))


def test_a_step_that_was_broken_off_does_not_answer_the_next_reset(collecting, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(collecting, "_finish_step", interrupt)
        collecting.collect()
    halves = [adapter.env for adapter in collecting.pool.links[0].host.adapters.values()]
    assert [half._is_stepping for half in halves] == [True, True]
    for half in halves:
        fresh = Recipe("atari:Pong", GAME | {"num_envs": AGENTS // 2}).make()
        np.testing.assert_equal(half.reset(seed=1)[0], fresh.reset(seed=1)[0])
        for action in range(6):
            actions = np.full(AGENTS // 2, action)
            np.testing.assert_equal(half.step(actions)[:4], fresh.step(actions)[:4])
    assert collecting.collect().map(arrays.on_host).resets[:, 0].all()
