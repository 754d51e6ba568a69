"""Simulators that take and return torch tensors, and Python environments under a GPU's policy."""

import gymnasium as gym
import pytest
import torch
from python_envs import NUMBER, Counter, Noise, TwoOfEight
from scripted import play, playing
from torch.utils._python_dispatch import TorchDispatchMode
from torch_simulator import Clocks

from puffer_train.core.errors import RunError


@pytest.mark.parametrize("final", [False, True])
def test_a_simulator_bootstraps_from_its_final_observation_or_else_its_last(final, device, caplog):
    rollout, found = play(Clocks, agents=2, horizon=4, parameters={"final": final}, device=device)
    assert rollout.values.tolist() == [[0, 101, 0, 101], [0, 101, 202, 0]]
    assert rollout.next_values.tolist() == [
        [101, 0, 101, 0],
        [101, 202, 303 if final else 202, 101],
    ]
    assert (rollout.rewards == 3.5).all()  # a sample of 0 is the middle of Box(2, 5)
    assert found["episode_length"] == pytest.approx(7 / 3)
    assert (found["score"], found["height"]) == pytest.approx((70 / 3, 1.5))
    assert ("no final observation" in caplog.text) != final
    assert "does not see observation['critic']" in caplog.text


def test_our_time_limit_and_quota_hold_in_a_simulator():
    rollout, found = play(Clocks, agents=2, horizon=4, max_episode_steps=1, episodes=2)
    assert rollout.next_values[:, 0].tolist() == [101, 101]
    assert (found["episodes"], found["unfinished"]) == (2, 1)


def test_a_simulators_nan_is_named_or_ends_its_episode():
    options = {"agents": 2, "horizon": 4, "parameters": {"nan_at": 2}}
    with pytest.raises(
        RunError, match=r"Clocks \(agent 1\) at step 2: the observation is not finite"
    ):
        play(Clocks, **options)
    rollout, found = play(Clocks, on_fault="reset", **options)
    assert rollout.valid[1].tolist() == [1, 1, 0, 1]
    assert rollout.next_values[1].tolist() == [101, 101, 0, 101]
    assert rollout.observed.features.isfinite().all()
    assert found["env_faults"] == pytest.approx(1 / 3)


class AsTensors(gym.vector.VectorWrapper):
    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return torch.as_tensor(observation), info

    def step(self, actions):
        *arrays, info = self.env.step(actions.numpy())
        return *map(torch.as_tensor, arrays), info


@pytest.mark.parametrize("make", [Noise, TwoOfEight])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_gives_the_same_rollout_in_tensors_as_in_arrays(mode, make):
    def arrays(num_envs):
        return gym.vector.SyncVectorEnv([make] * num_envs, autoreset_mode=mode)

    expected, expected_means = play(arrays, agents=3, horizon=15)
    found, found_means = play(lambda num_envs: AsTensors(arrays(num_envs)), agents=3, horizon=15)
    assert_same(found, expected)
    assert found_means == expected_means


def assert_same(found, expected):
    for name in ("resets", "actions", "values", "rewards", "next_values", "ended", "valid"):
        torch.testing.assert_close(getattr(found, name).cpu(), getattr(expected, name), msg=name)
    torch.testing.assert_close(found.observed.features.cpu(), expected.observed.features)
    assert torch.equal(found.observed.masks.cpu(), expected.observed.masks)


def test_a_simulator_found_in_a_worker_is_brought_home(caplog):
    assert play(lambda: Clocks(2, "cpu"), num_workers=1)[0].agents == 2
    assert "made again in this process" in caplog.text


class NeverWaits(TorchDispatchMode):
    """Fails at the operators that would make the host wait for a GPU."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not operator.name().startswith(("aten::_local_scalar_dense", "aten::nonzero"))
        return operator(*args, **kwargs or {})


class Doubtful(Clocks):
    """Each of its values has a type whose values need checking."""

    def __init__(self, num_envs, device, mode):
        super().__init__(num_envs, device, final=mode == "SameStep")
        self.metadata = {"autoreset_mode": mode}
        self.single_action_space = gym.spaces.MultiDiscrete([2])
        picture = gym.spaces.Box(0, 255, (16, 16), "uint8")
        self.single_observation_space = gym.spaces.Tuple([NUMBER, gym.spaces.Discrete(9), picture])

    def observe(self):
        return self.age.double(), self.age.clone(), self.age.long()[:, None, None].repeat(1, 16, 16)

    def action_masks(self):
        return torch.ones(self.num_envs, 2, device=self.device)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated.float(), truncated, info | {"level": 3}


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_checking_a_simulators_values_asks_nothing_of_its_device(mode, device):
    options = {"parameters": {"mode": mode}, "max_episode_steps": 9, "on_fault": "reset"}
    with playing(Doubtful, agents=4, device=device, **options) as (simulator, _):
        simulator.begin_rollout()
        actions, rewards = torch.ones(4, 1, device=device), torch.zeros(4, device=device)
        with NeverWaits():
            simulator.step(actions, rewards, None)
            simulator.step(actions, rewards, None)
    assert simulator.terminated.tolist() == [True, False, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "source", [Counter, Noise, TwoOfEight, "pettingzoo.classic.tictactoe_v3:env"]
)
def test_a_policy_on_the_gpu_collects_what_it_does_on_the_cpu(source):
    with playing(source, 6, device="cuda:0") as (_, on_gpu), playing(source, 6) as (_, on_cpu):
        for _ in range(2):
            assert_same(on_gpu.collect().tensors(), on_cpu.collect().tensors())


@pytest.mark.gpu
def test_a_step_of_a_simulator_on_the_gpu_never_waits_for_it():
    with playing(Clocks, agents=4, parameters={"final": True}, device="cuda:0") as (_, collector):
        collector.collect()
        torch.cuda.set_sync_debug_mode("error")
        try:
            collector._play(restarted=False)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert collector.rollout.tensors().rewards.sum() == 4 * 7 * 3.5
