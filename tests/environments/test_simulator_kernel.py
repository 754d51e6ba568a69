"""The one launch that takes a simulator's outcome, and a simulator's steps in a graph."""

import emulator
import gymnasium as gym
import numpy as np
import pytest
import torch
from scripted import means, playing
from torch_simulator import Clocks

import puffer_train as pt
from puffer_train.backend import driver
from puffer_train.check.python import check_python
from puffer_train.core.errors import RunError
from puffer_train.environments import capture, simulator_kernel


class Erratic:
    """Anything may happen to any world. All comes from one seeded generator on the host."""

    single_action_space = gym.spaces.Box(-1, 1, (2,))
    single_observation_space = gym.spaces.Tuple(
        [gym.spaces.Box(-np.inf, np.inf, (size,)) for size in (3, 37)]
    )

    def __init__(self, num_envs, device, final, faults, floats_from=None):
        self.num_envs, self.device, self.final, self.faults = num_envs, device, final, faults
        self.floats_from, self.steps = floats_from, 0

    def numbers(self, *shape, faults=None):
        values = self.random.normal(size=(self.num_envs, *shape))
        broken = self.random.random(values.shape) < (self.faults if faults is None else faults)
        values[broken] = self.random.choice([np.nan, np.inf], broken.sum())
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def observe(self, faults=None):
        return self.numbers(3, faults=faults), self.numbers(37, faults=0)

    def reset(self, *, seed=None, options=None):
        self.random = np.random.default_rng(seed)
        return self.observe(faults=0), {}

    def step(self, actions):
        self.steps += 1
        flags = torch.tensor(self.random.random((self.num_envs, 2)) < 0.15, device=self.device)
        flags = flags.float() if self.steps >= (self.floats_from or np.inf) else flags
        info = {"height": self.numbers(faults=0)}
        info |= {"final_obs": self.observe()} if self.final else {}
        return self.observe(), self.numbers(), *flags.T, info


@pytest.fixture
def kernels(device, monkeypatch):
    if device == "cpu":
        emulator.install(monkeypatch)
    return device


def played(device, by_kernel, monkeypatch, source=Erratic, **options):
    with monkeypatch.context() as patch:
        if not by_kernel:
            patch.setattr(simulator_kernel, "suits", lambda *_: False)
        with playing(source, 9, device=device, **options) as (simulator, collector):
            rollouts = [collector.collect().tensors().map(torch.clone) for _ in range(3)]
            assert (simulator._kernel is not None) == by_kernel
            return rollouts, means(simulator), simulator.notices


@pytest.mark.parametrize("final", [False, True])
@pytest.mark.parametrize("floats_from", [None, 10])
@pytest.mark.parametrize("limits", [{}, {"max_episode_steps": 3, "episodes": 30}])
def test_the_kernel_does_what_its_definition_does(final, floats_from, limits, kernels, monkeypatch):
    parameters = {"final": final, "faults": 0.02, "floats_from": floats_from}
    options = {"parameters": parameters, "on_fault": "reset", **limits}
    found, expected = (played(kernels, on, monkeypatch, **options) for on in (True, False))
    for ours, theirs in zip(found[0], expected[0], strict=True):
        for name, array in ours.arrays().items():
            assert torch.equal(array, theirs.arrays()[name]), name
    assert found[1] == pytest.approx(expected[1], rel=1e-12) and found[1]["env_faults"] > 0
    assert set(found[2]) == set(expected[2])


FORMS = [
    lambda x: x,
    lambda x: x.double(),
    lambda x: x.T.contiguous().T,
    lambda x: x.repeat(1, 2)[:, : x.shape[1]],
    lambda x: x[:1].expand_as(x),
    lambda x: x[:, :, None],
    lambda x: x.clone().requires_grad_(),
    lambda x: x.cpu(),
]


class Scattered(Erratic):
    """Every part of its observation, and its reward, comes in another form at each step."""

    def __init__(self, num_envs, device, sizes):
        super().__init__(num_envs, device, final=True, faults=0.002)
        self.sizes, boxes = sizes, [gym.spaces.Box(-np.inf, np.inf, (size,)) for size in sizes]
        self.single_observation_space = gym.spaces.Tuple(boxes)

    def reshaped(self, values):
        return FORMS[self.random.integers(len(FORMS))](values)

    def observe(self, faults=None):
        return tuple(self.reshaped(self.numbers(size, faults=faults)) for size in self.sizes)

    def step(self, actions):
        observation, reward, *rest = super().step(actions)
        return observation, self.reshaped(reward[:, None])[:, 0], *rest


@pytest.mark.parametrize("sizes", [[70], [0, 70], [1, 33, 2, 5], [3, 1, 4, 1, 5, 40]])
def test_the_kernel_reads_any_number_of_parts_however_they_lie(sizes, kernels, monkeypatch):
    options = {"parameters": {"sizes": sizes}, "on_fault": "reset", "max_episode_steps": 3}
    found, expected = (
        played(kernels, on, monkeypatch, Scattered, **options) for on in (True, False)
    )
    for ours, theirs in zip(found[0], expected[0], strict=True):
        torch.testing.assert_close(ours.arrays(), theirs.arrays(), rtol=0, atol=0)
    assert found[1] == pytest.approx(expected[1], rel=1e-12) and found[1]["env_faults"] > 0


def test_the_kernel_names_the_same_first_fault(kernels, monkeypatch):
    seen = set()
    for seed in range(40):
        messages = []
        for by_kernel in (True, False):
            with pytest.raises(RunError) as caught:
                parameters = {"final": True, "faults": 0.01}
                played(kernels, by_kernel, monkeypatch, parameters=parameters, seed=seed)
            messages.append(str(caught.value))
        assert messages[0] == messages[1]
        seen.add(messages[0].split(": ")[1])
    assert len(seen) == 3


def test_the_one_world_of_thousands_with_a_nan_is_named(device):
    class Blown(Clocks):
        def step(self, action):
            outcome = super().step(action)
            if self.steps == 9:
                outcome[0]["policy"][2718] = torch.nan
            return outcome

    with playing(Blown, 4096, device=device) as (_, collector):
        collector.collect()
        with pytest.raises(RunError, match=r"\(agent 2718\) at step 9: the observation is not"):
            collector.collect()


def test_a_rebound_tensor_hands_its_value_to_the_old_one():
    state = {"a": torch.zeros(2), "nested": [torch.ones(1).expand(3)], "same": torch.ones(1)}
    old = capture.state_of(state)
    with capture.carried_over(lambda: [state]):
        state |= {"a": state["a"] + 5, "nested": [torch.full((3,), 7.0)]}
    assert [x.tolist() for x in old.values()] == [[5, 5], [7, 7, 7], [1]]


class Walk:
    """It rebinds its state, and draws from two generators."""

    capturable = True
    single_action_space = gym.spaces.Box(-1, 1, (1,))
    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, num_envs, device, flaw=None, mode="SameStep", pull=0.9):
        self.num_envs, self.device, self.flaw, self.pull = num_envs, device, flaw, pull
        self.metadata, self.steps = {"autoreset_mode": mode}, 0

    def reset(self, *, seed=None, options=None):
        self.own = torch.Generator(self.device).manual_seed(seed or 0)
        self.state = {"x": torch.zeros(self.num_envs, 1, device=self.device)}
        return self.state["x"], {}

    def step(self, action):
        x = self.pull * self.state["x"] + action + torch.randn_like(action)
        ended = torch.rand(self.num_envs, device=self.device, generator=self.own) < 0.1
        if self.flaw == "counts":
            self.steps += 1
            x = x + self.steps
        if self.flaw == "waits" and ended.any():
            x = x + 0
        self.state = {"x": x * ~ended[:, None]}
        return self.state["x"], -x[:, 0].abs(), ended & False, ended, {"far": x[:, 0] > 1}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_captured_steps_are_the_plain_ones_also_after_a_change(mode):
    def play(capture):
        options = {"device": "cuda:0", "capture": capture, "parameters": {"mode": mode}}
        with playing(Walk, 33, **options) as (simulator, collector):
            rollouts = []
            for number in range(8):
                if number == 4:
                    simulator.set_parameter("pull", 0.5)
                rollouts.append(collector.collect().tensors().map(torch.clone).arrays())
            assert bool(simulator._replay) == (capture is None)
            return rollouts, means(simulator)

    (found, found_means), (expected, expected_means) = play(None), play(False)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert found_means == expected_means


def test_check_says_that_a_capture_goes_unchecked_without_a_gpu(monkeypatch):
    def no_driver():
        raise OSError("libcuda.so.1 is missing")

    monkeypatch.setattr(driver, "version", no_driver)
    report = check_python(Walk, {}, 200, 0)
    assert report.facts["capture"] == "not checked, as there is no GPU"
    assert not [x for x in report.findings if x.level == "error"]


@pytest.mark.gpu
def test_check_proves_a_capture_or_finds_what_spoils_it():
    def errors(flaw):
        report = check_python(Walk, {"flaw": flaw}, 200, 0)
        return report, [x.problem for x in report.findings if x.level == "error"]

    report, found = errors(None)
    assert not found and "equal plain ones" in report.facts["capture"]
    assert "differ from plain ones, from step 65 on" in errors("counts")[1][0]
    assert "the step waits for the GPU" in errors("waits")[1][0]


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["fused", "ops"])
def test_a_captured_run_has_the_bits_of_a_plain_one_and_its_kinds_defaults(engine, caplog):
    def weights(capture):
        keys = {"base.device": "cuda", "base.engine": engine, "vec.capture": capture}
        config = pt.load_config(None, keys | {"train.total_timesteps": 420_000})
        with pt.Trainer(config, Walk, reporters=[], run_folder=False) as trainer:
            for report in trainer:
                if report["step"] > 20_000:
                    break
            assert trainer.config.vec.total_agents == 128
            return torch.cat([x.detach().flatten() for x in trainer.policy.parameters()])

    assert torch.equal(weights(True), weights(False))
    assert "Using the simulator defaults" in caplog.text
