"""The fused GPU engine, emulated and on a GPU, against the reference in float64."""

import copy
import math
from dataclasses import replace

import emulator
import pytest
import torch
from engine_cases import (
    Case,
    Replay,
    by_weight,
    converted,
    minibatch_for,
    optimizer_of,
    reference_of,
    weights_of,
    widened,
)
from gpu_engines import (
    MIXED,
    TOLERANCE,
    SameActivations,
    Where,
    acted,
    assert_acted_as_float64_does,
    assert_gradient_is_autograds,
    assert_near,
    lesson_from,
    minibatch_with_a_lesson,
    mixed_start,
    over,
    policy_of,
    same_bits,
)

from puffer_train.backend import arrays
from puffer_train.backend.arrays import on_host, tensor
from puffer_train.backend.cuda import Card
from puffer_train.cli.main import main
from puffer_train.collect.choice import make_engine
from puffer_train.collect.device import DeviceCollector, FusedCollector
from puffer_train.config import load_config
from puffer_train.core.device import Device
from puffer_train.core.errors import RunError
from puffer_train.core.schema import Layout
from puffer_train.core.spaces import Spaces
from puffer_train.engines.fused_cuda import FusedCudaEngine
from puffer_train.engines.fused_cuda_shape import MOST_FEATURES, WIDTHS, is_resident
from puffer_train.engines.layered.engine import unsupported
from puffer_train.ops import reference
from puffer_train.ops.reference import logprob_and_entropy
from puffer_train.policy.arithmetic import PLAIN, Arithmetic
from puffer_train.trainer import Trainer

CASES = [
    Case("breakout", 64, 2, agents=37, horizon=16),
    Case("drone", 32, 2, "mlp", agents=21),  # continuous
    Case("connect4", 128, 1, agents=18, horizon=5, time_limit=None),  # masks
    Case("forage", 32, 1, agents=24, horizon=60, time_limit=100),  # heads, agents that die
]
# These repeat the same code at other sizes, so the emulator is spared them.
MORE_CASES = [
    Case("cartpole", 32, 4, agents=5, horizon=70, time_limit=20),  # ends both ways
    Case("cartpole", 64, 1, horizon=1, time_limit=2),
    Case("pendulum", 128, 4, agents=70),
    Case("g2048", 128, 2, "mlp", agents=100),
    Case("g2048", 64, 3, agents=100),
    Case("breakout", 32, 3, agents=2100, horizon=9),  # several bundles to a block
    Case("minatar_space_invaders", 64, 2, agents=20, horizon=16),  # 600 features
]
# These are too large for a block, or have another cell.
LAYERED = [
    Case("breakout", 96, 2, agents=37, horizon=20),  # channels and steps end inside a panel
    Case("drone", 144, 2, "mlp", agents=21),
    Case("connect4", 48, 2, "gated_delta", agents=18, horizon=9),
]
MORE_LAYERED = [
    Case("breakout", 256, 2, agents=23, horizon=64, time_limit=40),  # paired blocks
    Case("g2048", 768, 1, agents=7, horizon=32),  # the gates are kept
    Case("forage", 32, 8, agents=24, horizon=70, time_limit=100),
    Case("cartpole", 64, 5, horizon=1, time_limit=2),
    Case("breakout", 128, 5, agents=40, horizon=64, time_limit=40),
    Case("pendulum", 512, 2, "mlp", agents=30),
    Case("breakout", 64, 2, "gated_delta", agents=15, horizon=40, time_limit=25),
    Case("drone", 256, 1, "gated_delta", agents=9, horizon=12),
]


@over(CASES + LAYERED, MORE_CASES + MORE_LAYERED, ampere=LAYERED[:1])
def test_a_rollout_is_what_the_reference_makes_of_the_same_actions(where, case):
    policy = policy_of(case)
    ours = where.collector(case, where.engine(policy))
    theirs = Replay(case, policy, SameActivations())
    endings = gaps = 0
    for _ in range(2):
        for name in ("initial_state", "actions", "logprobs", "values", "next_values", "rewards"):
            tensor(getattr(ours.rollout, name)).fill_(math.nan)
        rollout = converted(ours.collect(), torch.Tensor.cpu)
        expected = theirs.rollout(rollout.actions)
        for name in ("resets", "ended", "valid"):
            assert torch.equal(getattr(rollout, name), getattr(expected, name)), name
        assert torch.equal(rollout.observed.masks, expected.observed.masks)
        assert_near(rollout.observed.features, expected.observed.features, "features", 1e-4)
        assert_near(rollout.rewards, expected.rewards, "rewards", 1e-4)
        for name in ("initial_state", "logprobs", "values", "next_values"):
            assert_near(getattr(rollout, name), getattr(expected, name), name)
        if isinstance(ours, FusedCollector):
            assert torch.equal(rollout.magnitudes, rollout.observed.features.abs().amax((0, 1)))
            arrays.fill(ours.rollout.magnitudes, 0)
        endings, gaps = endings + rollout.ended.sum(), gaps + (~rollout.valid).sum()
    assert_near(ours.environment.totals, theirs.game.totals, "totals", 1e-4)
    assert on_host(ours.rng.step).item() == 2 * case.horizon
    assert endings > 0
    assert (gaps > 0) == (not theirs.game.all_rows_valid)


# Not the drone, whose arithmetic the compiler may contract differently in two kernels.
@over(
    [
        CASES[0],
        replace(CASES[3], horizon=9, time_limit=4),
        LAYERED[0],
        replace(LAYERED[1], game="connect4"),
        LAYERED[2],
    ],
    [*CASES[2:], MORE_CASES[4], MORE_LAYERED[0]],
    ampere=LAYERED[:1],
)
def test_collecting_gives_the_same_bits_as_acting_step_by_step(where, case):
    engine = where.engine(policy_of(case))
    whole, single = where.collector(case, engine), where.collector(case, engine, DeviceCollector)
    assert isinstance(whole, FusedCollector)
    whole.collect()
    single.collect()
    for name in ("actions", "logprobs", "values", "next_values"):
        assert same_bits(getattr(whole.rollout, name), getattr(single.rollout, name)), name
    for name, array in whole.saved().items():
        assert same_bits(array, single.saved()[name]), name


def test_the_users_own_game_is_collected_in_one_kernel(where, tmp_path):
    assert main(["new", str(tmp_path / "mine")]) == 0
    case = Case(str(tmp_path / "mine.h"), 32, 1, agents=19, horizon=9)
    policy = policy_of(case)
    rollout = converted(where.collector(case, where.engine(policy)).collect(), torch.Tensor.cpu)
    expected = Replay(case, policy, SameActivations()).rollout(rollout.actions)
    assert rollout.magnitudes is not None  # which only that kernel finds
    assert_near(rollout.observed.features, expected.observed.features, "features", 1e-4)
    assert_near(rollout.logprobs, expected.logprobs, "logprobs")


TRAPPED = """
from puffer_train import games

class Trapped(games.Game):
    trap = games.Parameter(-1, -1, 2, "the action that divides by zero")
    share: int

    def spec(self) -> games.Spec:
        return games.Spec(features=1, heads=[3])

    def reset(self, random: games.Random) -> None:
        self.share = 0

    def step(self, step: games.Step) -> None:
        self.share = 6 // (step.choice() - self.trap)

    def observe(self, agent: int, features: games.Features) -> None:
        features[0] = self.share
"""


def test_only_the_action_that_is_drawn_can_raise_though_all_are_tried(where, tmp_path):
    (tmp_path / "trapped.py").write_text(TRAPPED)
    case = Case(f"{tmp_path}/trapped.py:Trapped", 64, 1, agents=1, horizon=1)
    engine = where.engine(policy_of(case))
    for trap in range(3):  # the draw is the same each time, so it meets one of them
        collector = where.collector(case, engine)
        game = collector.environment
        assert engine.rollout_plan(game).trials == 3
        game.set_parameter("trap", trap)
        if on_host(collector.collect().actions).item() == trap:
            with pytest.raises(RunError, match=r"trapped\.py.*at step 1"):
                game.raise_fault()
        else:
            game.raise_fault()


@over(
    [*CASES, Case("minatar_space_invaders", 32, 1, "mlp", agents=17, horizon=8), *LAYERED],
    MORE_CASES + MORE_LAYERED,
    ampere=LAYERED,
)
def test_the_gradient_is_that_of_autograd(where, case):
    policy = policy_of(case)
    engine = where.engine(policy)
    collector = where.collector(case, engine)
    collector.collect()
    rollout = collector.collect()
    sequences = rollout.agents + 1 if where.device.type == "cuda" else 17

    replayed = where(minibatch_for(converted(rollout, torch.Tensor.cpu), sequences))
    engine.gradient(rollout, replayed)
    assert on_host(replayed.statistics)[-1] < 1e-5  # replay_error
    assert_gradient_is_autograds(where, engine, *lesson_from(policy, rollout, sequences))


@over([], [replace(case, agents=512, horizon=32) for case in CASES])
def test_a_whole_minibatch_has_the_gradient_of_plain_float64(where, case):
    policy = policy_of(case)
    engine = where.engine(policy)
    collector = where.collector(case, engine)
    collector.collect()
    assert_gradient_is_autograds(
        where, engine, *lesson_from(policy, collector.collect(), case.agents)
    )


@over(
    [],
    [
        Case("breakout", *size, agents=4096, horizon=64, time_limit=50)
        for size in [(256, 2), (160, 8), (1024, 2), (512, 2, "mlp"), (64, 2, "gated_delta")]
    ],
    gpu_ampere=[Case("breakout", 256, 2, agents=1024, horizon=64, time_limit=50)],
)
def test_blocks_that_take_many_products_in_turn_give_the_references_gradient(where, case):
    """In float32 and on the GPU, as float64 on the host would take minutes."""
    policy = policy_of(case)
    engine, weights = where.engine(policy), weights_of(policy, where.device)
    plain = make_engine("reference", weights, precision="float32", optimizer=optimizer_of(weights))
    collector = where.collector(case, engine)
    collector.collect()
    rollout = collector.collect()
    ours = where(minibatch_with_a_lesson(converted(rollout, torch.Tensor.cpu), 1000))
    theirs = where(ours)
    first = arrays.clone(engine.gradient(rollout, ours))
    assert all(same_bits(engine.gradient(rollout, ours), first) for _ in range(5))
    assert on_host(ours.statistics)[-1] < 1e-4  # replay_error
    expected = by_weight(policy, plain.gradient(rollout, theirs))
    assert on_host(theirs.statistics)[-1] < TOLERANCE
    for name, own in by_weight(policy, first).items():
        assert_near(own, expected[name], name)


@pytest.mark.gpu
@pytest.mark.parametrize("game", [case.game for case in CASES])
def test_a_trained_policy_is_as_near_to_float64_as_under_the_bfloat16_reference(game):
    config = load_config(game, {"base.engine": "fused", "train.total_timesteps": 5_000_000})
    with Trainer(config, reporters=[], run_folder=False) as trainer:
        trainer.run()
    for weight in trainer.policy.network.parameters():
        weight.data = weight.data.bfloat16().float()
    where, case = Where(Device(trainer.device)), Case(game, 0, 0, agents=64, horizon=40)
    engine = FusedCudaEngine(weights_of(copy.deepcopy(trainer.policy).cpu(), where.device), None)
    rollout = where.collector(case, engine).collect().tensors()

    @torch.no_grad()
    def judged(policy, rollout, arithmetic):
        seen = rollout.observed
        head, values, _ = policy(seen, rollout.initial_state, rollout.resets, arithmetic)
        arguments = (rollout.actions, policy.layout.heads, policy.log_std, seen.masks)
        return logprob_and_entropy(head, *arguments)[0].cpu(), (values * rollout.valid).cpu()

    exact = judged(copy.deepcopy(trainer.policy).cpu().double(), widened(rollout), PLAIN)
    theirs = judged(trainer.policy, rollout, Arithmetic(reference, torch.bfloat16))
    ours = (rollout.logprobs.cpu(), rollout.values.cpu())
    for name, truth, *found in zip(("logprobs", "values"), exact, ours, theirs, strict=True):
        our_error, their_error = (float((x - truth).norm() / truth.norm()) for x in found)
        print(f"{game} {name}: fused {our_error:.1e}, reference {their_error:.1e}")
        assert our_error <= their_error, name


@pytest.mark.parametrize("greedy", [False, True])
@over(
    [(MIXED, 32), (MIXED, 48), (replace(MIXED, heads=(3, 150, 40)), 64)],
    [(replace(MIXED, features=8192, heads=(4096,)), 32), (replace(MIXED, heads=(9,) * 40), 64)],
)
def test_mixed_masked_actions_are_drawn_and_learned_as_the_reference_does(where, case, greedy):
    policy, start = mixed_start(*case)
    engine = where.engine(policy)
    rollout, state = acted(where, engine, start, greedy)
    assert_acted_as_float64_does(policy, rollout, state, greedy)
    if not greedy:
        assert_gradient_is_autograds(where, engine, *lesson_from(policy, rollout, rollout.agents))


@pytest.mark.parametrize("where", ["emulated"], indirect=True)
@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ("(bits + 0x7FFFu + (bits >> 16 & 1)) >> 16", "bits >> 16", r"decoder.weight \(value\)"),
        ("(1.0f - gates.output)", "(1.02f - gates.output)", r"layers.0.weight \(proj\)"),
        ("(ratio - 1.0f - log_ratio)", "(ratio - 1.005f - log_ratio)", "approx_kl"),
    ],
    ids=["truncation", "a gate's slope", "one statistic"],
)
def test_a_small_fault_planted_in_the_gradient_is_found(where, monkeypatch, right, wrong, named):
    policy, start = mixed_start()
    engine = where.engine(policy)
    lesson = lesson_from(policy, acted(where, engine, start, greedy=False)[0], start.agents)
    emulator.plant(monkeypatch, right, wrong)
    with pytest.raises(AssertionError, match=f"(?s)beyond rounding.*{named}"):
        assert_gradient_is_autograds(where, engine, *lesson)


@pytest.mark.parametrize("where", ["emulated"], indirect=True)
@pytest.mark.parametrize(
    ("right", "wrong", "greedy", "named"),
    [
        ("uniform * distribution.total", "uniform * 0.99f * distribution.total", False, "off by"),
        ("logit(i) > chosen ?", "logit(i) > chosen + 0.1f ?", True, "off by"),
        ("fast_exp(spread) * noise", "fast_exp(spread) * 1.02f * noise", False, "gaussians"),
    ],
    ids=["a few draws", "a near tie", "the spread"],
)
def test_a_small_fault_planted_in_acting_is_found(where, monkeypatch, right, wrong, greedy, named):
    policy, start = mixed_start()
    engine = where.engine(policy)
    emulator.plant(monkeypatch, right, wrong)
    rollout, state = acted(where, engine, start, greedy)
    with pytest.raises(AssertionError, match=named):
        assert_acted_as_float64_does(policy, rollout, state, greedy)


@over(
    [("muon", 64, 118), ("adam", 32, 4), ("muon", 80, 200), ("adam", 48, 4, "gated_delta")],
    [
        *[("muon", 128, 300), ("muon", 128, MOST_FEATURES), ("muon", 32, 4), ("adam", 128, 118)],
        *[("muon", 1024, 118), ("muon", 256, 8192, "mlp"), ("muon", 64, 118, "gated_delta")],
    ],
    ampere=[("muon", 80, 200)],
)
def test_steps_move_the_weights_as_the_optimizer_defines(where, case):
    kind, hidden, features, *cell = case
    layout = Layout(features, heads=(3,), continuous=2)
    policy = policy_of(Case("", hidden, 1, *cell), Spaces.from_layout(layout))
    exact_engine, engine = reference_of(policy, kind), where.engine(policy, kind)
    ours, theirs = engine.optimizer, exact_engine.optimizer
    start = exact_engine.weights.parameters.clone()
    for size in (0, 1, 1e-3):  # no gradient, clipped, not clipped
        gradient = size * torch.randn(len(start))
        engine.step(arrays.placed(gradient.numpy(), where.device))
        exact_engine.step(gradient.double())
    moved, exact = (
        by_weight(policy, tensor(side.weights.parameters).cpu() - start)
        for side in (engine, exact_engine)
    )
    for name, own in moved.items():
        assert_near(own, exact[name], name, TOLERANCE if kind == "muon" and own.dim() > 1 else 1e-5)
    assert_near(ours.state.first_moment, theirs.state.first_moment, tolerance=1e-5)
    assert_near(ours.state.second_moment, theirs.state.second_moment, tolerance=1e-5)
    assert on_host(ours.state.updates).item() == 3
    packed = [
        getattr(side, "_packed", side.tiles)
        for side in (engine, type(engine)(engine.weights, None))
    ]
    assert same_bits(*(x.whole.data if hasattr(x, "whole") else x for x in packed))


def test_an_observation_that_is_not_finite_is_reported(where):
    case = CASES[1]
    collector = where.collector(case, where.engine(policy_of(case)))
    collector.collect()
    collector.environment.raise_fault()
    tensor(collector.environment.worlds)[5, 40:] = 255  # NaN throughout one game
    collector.collect()
    with pytest.raises(RunError, match=r"drone.*observation"):
        collector.environment.raise_fault()


@pytest.mark.parametrize(
    ("hidden", "precision", "reason"),
    [(96, "bfloat16", None), (100, "bfloat16", "multiple of 16"), (64, "float32", "= bfloat16")],
)
def test_what_no_gpu_kernel_can_run_is_given_a_reason(hidden, precision, reason):
    weights = weights_of(Case("", hidden, 2).policy(Spaces.from_layout(Layout(118, (3,)))))
    found = unsupported(weights, precision)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("case", "layout", "resident"),
    [
        (Case("", 64, 2), Layout(118, (3,)), True),
        (Case("", 96, 2), Layout(118, (3,)), False),
        (Case("", 64, 5), Layout(118, (3,)), False),
        (Case("", 64, 2, "gated_delta"), Layout(118, (3,)), False),
        (Case("", 64, 2), Layout(640, (3,)), False),
        (Case("", 64, 2), Layout(118, (500,)), False),
        (Case("", 128, 2), Layout(118, (3,)), False),  # for want of shared memory
    ],
)
def test_what_a_block_of_a_consumer_card_cannot_hold_goes_layer_by_layer(case, layout, resident):
    weights = weights_of(case.policy(Spaces.from_layout(layout)))
    assert is_resident(weights, Card(89, 128, 101_376)) == resident


@pytest.mark.parametrize("hidden", WIDTHS)
def test_the_most_features_fit_an_h100_at_every_width(hidden):
    policy = Case("", hidden, 4).policy(Spaces.from_layout(Layout(MOST_FEATURES, (3,))))
    assert is_resident(weights_of(policy), Card(90, 132, 232_448))
