"""The fused CPU engine against the reference, which works in float64 here."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from engine_cases import (
    CPU,
    Case,
    Replay,
    by_weight,
    minibatch_for,
    optimizer_of,
    reference_of,
    rng_at,
    weights_of,
    widened,
)

from puffer_train.backend import cpu
from puffer_train.backend.arrays import tensor
from puffer_train.backend.buffers import HiddenState, Observed, Rollout
from puffer_train.collect.choice import make_collector, make_engine
from puffer_train.collect.device import DeviceCollector
from puffer_train.config import load_config
from puffer_train.core.errors import UsageError
from puffer_train.core.schema import Layout
from puffer_train.core.spaces import Spaces
from puffer_train.engines import fused_cpu
from puffer_train.policy.arithmetic import Arithmetic
from puffer_train.policy.weights import Weights
from puffer_train.trainer import Trainer

TOLERANCE = 1e-5  # relative L2 error
CASES = [
    Case("breakout", 64, 2, agents=101),
    Case("cartpole", 16, 4, horizon=70, agents=5, time_limit=20),  # ends both ways
    Case("cartpole", 48, 1, horizon=1, time_limit=2),
    Case("drone", 80, 2, "mlp"),  # continuous
    Case("pendulum", 32, 3, agents=1),
    Case("connect4", 128, 1, time_limit=None),  # masks
    Case("forage", 32, 2, horizon=60, time_limit=100),  # heads, agents that die
    Case("tmaze", 272, 1, horizon=270, agents=2, time_limit=None),  # products in several blocks
]


@pytest.fixture(params=cpu.supported_isas())
def isa(request):
    with cpu.using_isa(request.param):
        yield


@pytest.fixture(autouse=True)
def seeded_and_threaded():
    before = torch.get_num_threads()
    torch.manual_seed(0)
    cpu.set_threads(2)
    yield
    cpu.set_threads(before)


def assert_near(actual, expected, what=""):
    actual, expected = tensor(actual), tensor(expected)
    error = (actual.double() - expected).norm()
    assert error <= TOLERANCE * expected.norm(), f"{what}: {error / expected.norm():.1e}"


def fused(policy, kind="muon"):
    weights = weights_of(policy)
    return make_engine("fused", weights, optimizer=optimizer_of(weights, kind))


def collector_of(case, engine, make=make_collector):
    game = case.open()
    state = engine.weights.initial_state(game.num_agents)
    return make(game, engine, rng_at(), state, case.horizon)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_rollout_is_what_the_reference_makes_of_the_same_actions(isa, case):
    policy = case.policy(case.open().spaces)
    ours, theirs = (
        collector_of(case, make_engine("fused", weights_of(policy))),
        Replay(case, policy),
    )
    game, twin = ours.environment, theirs.game
    endings = gaps = 0
    for _ in range(2):
        for numbers in (ours.rollout.values, ours.rollout.next_values, ours.rollout.rewards):
            numbers.fill(math.nan)
        rollout = ours.collect().tensors()
        expected = theirs.rollout(rollout.actions)
        for name in ("resets", "rewards", "ended", "valid"):
            assert torch.equal(getattr(rollout, name), getattr(expected, name)), name
        assert torch.equal(rollout.observed.features, expected.observed.features)
        assert torch.equal(rollout.observed.masks, expected.observed.masks)
        for name in ("initial_state", "logprobs", "values", "next_values"):
            assert_near(getattr(rollout, name), getattr(expected, name), name)
        endings, gaps = endings + rollout.ended.sum(), gaps + (~rollout.valid).sum()
    for name, array in game.saved().items():
        assert np.array_equal(array, twin.saved()[name]), name
    assert np.array_equal(game.totals, twin.totals)
    assert ours.rng.step.item() == 2 * case.horizon
    assert endings > 0
    assert (gaps > 0) == (not game.all_rows_valid)


@pytest.mark.parametrize("case", CASES[3:7], ids=str)
def test_collecting_draws_the_same_actions_as_acting_step_by_step(case):
    def play(make):
        return collector_of(replace(case, horizon=9), engine, make).collect().tensors()

    engine = make_engine("fused", weights_of(case.policy(case.open().spaces)))
    whole, stepwise = play(make_collector), play(DeviceCollector)
    for name in ("actions", "logprobs", "values", "next_values"):
        assert torch.equal(getattr(whole, name), getattr(stepwise, name)), name


@pytest.mark.parametrize("greedy", [False, True])
def test_mixed_masked_actions_are_drawn_as_the_reference_draws_them(isa, greedy):
    layout, agents = Layout(features=19, heads=(3, 1, 21), continuous=2, masked=True), 203
    policy = Case("", 32, 2).policy(Spaces.from_layout(layout))
    results = []
    observed = Observed.allocate(layout, (agents, 3), CPU).tensors()[:, 1]
    observed.features.normal_()
    observed.masks.bernoulli_(0.5)[:, [2, 3, 10]] = True
    state, resets = torch.rand(agents, 64), torch.rand(agents) < 0.3
    for name in ("fused", "reference"):
        hidden, rng = HiddenState(state.clone(), resets), rng_at(2**33, greedy=greedy)
        out = Rollout.allocate(layout, agents, 3, 0, CPU).decision(1)
        make_engine(name, weights_of(policy)).act(observed, hidden, rng, out)
        assert rng.step.item() == 2**33 + 1
        results.append((out.actions, out.logprobs, out.values, hidden.state))
    for ours, theirs in zip(*results, strict=True):
        assert_near(ours, theirs)


def collected(case):
    policy = case.policy(case.open().spaces)
    collector = collector_of(case, fused(policy))
    collector.collect()
    return policy, collector.engine, collector.collect().tensors()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_gradient_is_that_of_autograd(isa, case):
    policy, engine, rollout = collected(case)
    reference = reference_of(policy)
    for stored in (rollout.logprobs, rollout.values):  # so that both clips bite
        stored += 0.3 * torch.randn_like(stored)
    for sequences in (2 * rollout.agents + 1, 1):
        minibatch = minibatch_for(rollout, sequences)
        expected = widened(minibatch)
        gradient = reference.gradient(widened(rollout), expected)
        ours = by_weight(policy, engine.gradient(rollout, minibatch))
        for name, exact in by_weight(policy, gradient).items():
            assert_near(ours[name], exact, name)
        assert_near(minibatch.ratios, expected.ratios, "ratios")
        assert_near(minibatch.statistics, expected.statistics, "statistics")


@pytest.fixture(params=["AVX-512 BF16", "AMX"])
def in_bfloat16(request, monkeypatch):
    """Makes an engine that multiplies in that way."""
    if request.param not in fused_cpu.arithmetics():
        pytest.skip(f"needs a processor with {request.param}")
    monkeypatch.setattr(fused_cpu, "arithmetics", lambda: (request.param,))

    def make(policy):
        weights = weights_of(policy)
        return make_engine("fused", weights, precision="bfloat16", optimizer=optimizer_of(weights))

    return make


class RoundedFactors(Arithmetic):
    """Float64, but for each factor of each product, forward and backward."""

    def linear(self, x, weight):
        def rounded(factor):
            return factor + (factor.bfloat16() - factor).detach()

        product = super().linear(rounded(x), rounded(weight))
        if product.requires_grad:
            product.register_hook(lambda gradient: gradient.bfloat16().double())
        return product


@pytest.mark.parametrize("case", CASES, ids=str)
def test_in_bfloat16_only_the_factors_of_products_are_rounded(in_bfloat16, case):
    policy = case.policy(case.open().spaces)
    engine, reference = in_bfloat16(policy), reference_of(policy)
    rollout = collector_of(case, engine).collect().tensors()
    minibatch = minibatch_for(rollout, 2 * rollout.agents + 1)
    ours = engine.gradient(rollout, minibatch)
    assert minibatch.statistics[-1] < 1e-6  # replay_error
    plain = reference.gradient(widened(rollout), widened(minibatch))
    reference.arithmetic = RoundedFactors()
    rounded = reference.gradient(widened(rollout), widened(minibatch))
    # A number that float32 leaves on the other side of a tie is rounded the other way.
    for name, own in by_weight(policy, ours).items():
        expected, unrounded = (by_weight(policy, x)[name] for x in (rounded, plain))
        assert (own - expected).norm() < 0.3 * (unrounded - expected).norm(), name


@pytest.mark.parametrize(("features", "hidden"), [(118, 64), (4, 48), (300, 144)])
def test_in_bfloat16_muon_is_within_rounding_of_its_definition(in_bfloat16, features, hidden):
    policy = Case("", hidden, 2).policy(Spaces.from_layout(Layout(features, heads=(3,))))
    sides = in_bfloat16(policy), reference_of(policy)
    start = sides[1].weights.parameters.clone()
    gradient = torch.randn(len(start))
    sides[0].step(gradient)
    sides[1].step(gradient.double())
    moved, exact = (by_weight(policy, tensor(side.weights.parameters) - start) for side in sides)
    for name, own in moved.items():
        assert (own - exact[name]).norm() < 1e-2 * exact[name].norm(), name


@pytest.mark.parametrize("asked", ["float32", "bfloat16"])
def test_a_run_says_which_precision_it_really_has(isa, asked):
    keys = {"base.device": "cpu", "train.total_timesteps": 1, "train.precision": asked}
    with Trainer(load_config("cartpole", keys), reporters=[], run_folder=False) as trainer:
        summary = trainer.run()
    flags = Path("/proc/cpuinfo").read_text() if cpu.isa() == "avx512" else ""
    assert summary.precision == (asked if "avx512_bf16" in flags else "float32")


@pytest.mark.parametrize("kind", ["muon", "adam"])
@pytest.mark.parametrize(("features", "hidden"), [(118, 64), (4, 48), (300, 144)])
def test_steps_move_the_weights_as_the_optimizer_defines(isa, kind, features, hidden):
    layout = Layout(features, heads=(3,), continuous=2)
    policy = Case("", hidden, 2).policy(Spaces.from_layout(layout))
    reference, engine = reference_of(policy, kind), fused(policy, kind)
    ours, theirs = engine.optimizer, reference.optimizer
    start = reference.weights.parameters.clone()
    for size in (0, 1, 1e-3, 1):  # no gradient, clipped, not clipped
        gradient = size * torch.randn(len(start))
        engine.step(gradient)
        reference.step(gradient.double())
    moved, exact = (
        by_weight(policy, tensor(side.weights.parameters) - start) for side in (engine, reference)
    )
    for name in exact:
        assert_near(moved[name], exact[name], name)
    assert_near(ours.state.first_moment, theirs.state.first_moment)
    assert_near(ours.state.second_moment, theirs.state.second_moment)
    assert ours.state.updates.item() == 4

    observed = Observed.allocate(layout, (9,), CPU).tensors()
    observed.features.normal_()
    hidden = HiddenState(torch.rand(9, policy.state_size), torch.zeros(9, dtype=torch.bool))
    stepped, fresh = torch.zeros(2, 9)
    engine.value(observed, hidden, stepped)
    frozen = Weights.of(engine.weights.module.requires_grad_(False), engine.weights.spaces)
    make_engine("fused", frozen).value(observed, hidden, fresh)
    assert torch.equal(stepped, fresh)


def trained(game, threads, **train):
    keys = {"horizon": 16, "minibatch_size": 1024, "replay_ratio": 1} | train
    overrides = {f"train.{key}": value for key, value in keys.items()}
    overrides |= {"base.engine": "fused", "base.device": "cpu", "policy.hidden_size": 32}
    overrides |= {"vec.total_agents": 200, "vec.num_threads": threads, "vec.max_episode_steps": 20}
    config = load_config(None, overrides | {"train.total_timesteps": 3 * 200 * 16})
    with Trainer(config, game, run_folder=False) as trainer:
        assert max(metrics["replay_error"] for metrics in trainer) < 1e-6
    return torch.cat([weight.detach().flatten() for weight in trainer.policy.parameters()])


@pytest.mark.parametrize(
    ("game", "train"),
    [("breakout", {}), ("forage", {"vtrace": True, "prio_alpha": 0.8}), ("drone", {})],
)
def test_the_weights_have_the_same_bits_on_any_number_of_threads(game, train):
    alone = trained(game, 1, **train)
    assert alone.isfinite().all()
    for threads in (2, 5):
        assert torch.equal(trained(game, threads, **train), alone)


def test_long_work_is_split_into_calls_without_changing_a_bit(monkeypatch):
    whole = trained("cartpole", 2)
    monkeypatch.setattr(fused_cpu, "WORK_PER_CALL", 1e6)
    assert fused_cpu._shares(10, 5e6) == [(0, 4), (4, 8), (8, 10)]
    assert torch.equal(trained("cartpole", 2), whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": torch.tensor([0, 5])}, "rollout's agents"),
        ({"rows": torch.tensor([-1, 0])}, "rollout's agents"),
        ({"returns": torch.zeros(5, 69)}, r"shape \(5, 70\)"),
        ({"returns": torch.zeros(70, 5).T}, "dense"),
        ({"weights": torch.ones(2).double()}, "float32"),
    ],
)
def test_a_minibatch_that_does_not_fit_is_refused(change, message):
    _, engine, rollout = collected(CASES[1])
    with pytest.raises(ValueError, match=message):
        engine.gradient(rollout, replace(minibatch_for(rollout, 2), **change))


def test_a_width_that_it_cannot_run_is_refused_or_passed_on_with_the_reason(caplog):
    weights = weights_of(Case("", 24, 1).policy(Spaces.from_layout(Layout(4, heads=(2,)))))
    with pytest.raises(UsageError, match="hidden_size 24 is not a multiple of 16"):
        make_engine("fused", weights)
    assert make_engine("auto", weights).name != "fused"
    assert "hidden_size 24" in caplog.text
