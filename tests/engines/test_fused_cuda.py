"""The fused GPU engine, emulated and on a GPU, against the reference in float64."""

import copy
import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

import emulator
import pytest
import torch
from engine_cases import (
    CPU,
    Case,
    Replay,
    by_weight,
    converted,
    minibatch_for,
    optimizer_of,
    reference_of,
    rng_at,
    weights_of,
    widened,
)
from rounding import assert_within_rounding, expectations

from puffer_train.backend import arrays
from puffer_train.backend.arrays import on_host, tensor
from puffer_train.backend.buffers import HiddenState, Rollout
from puffer_train.backend.cuda import Card
from puffer_train.cli.main import main
from puffer_train.collect.choice import make_collector
from puffer_train.collect.device import DeviceCollector
from puffer_train.config import load_config
from puffer_train.core.device import Device
from puffer_train.core.errors import RunError
from puffer_train.core.schema import STATISTICS, Layout
from puffer_train.core.spaces import Spaces
from puffer_train.engines.fused_cuda import FusedCudaEngine
from puffer_train.engines.fused_cuda_shape import MOST_FEATURES, WIDTHS, unsupported
from puffer_train.ops import reference
from puffer_train.ops.reference import logprob_and_entropy, row_uniforms
from puffer_train.policy.arithmetic import PLAIN, Arithmetic
from puffer_train.trainer import Trainer

TOLERANCE = 1e-2  # relative L2 error in bfloat16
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


@dataclass
class Where:
    device: Device

    def __call__(self, buffers):
        """A copy in the device's own arrays."""
        return buffers.map(lambda array: arrays.placed(on_host(array), self.device))

    def engine(self, policy, kind="muon"):
        weights = weights_of(policy, self.device)
        return FusedCudaEngine(weights, optimizer_of(weights, kind))

    def collector(self, case, engine, make=make_collector):
        game = case.open(self.device, use_cuda=True)
        state = engine.weights.initial_state(game.num_agents)
        return make(game, engine, rng_at(device=self.device), state, case.horizon)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "cuda":
        return Where(Device("cuda:0"))
    emulator.install(monkeypatch)
    return Where(CPU)


def over(cases, gpu_only=()):
    both = [("emulated", case) for case in cases]
    both += [pytest.param("cuda", case, marks=pytest.mark.gpu) for case in (*cases, *gpu_only)]
    return pytest.mark.parametrize(("where", "case"), both, indirect=["where"], ids=str)


def assert_near(actual, expected, what="", tolerance=TOLERANCE):
    actual, expected = tensor(actual).cpu(), tensor(expected).cpu()
    error, size = (actual.double() - expected).norm(), expected.norm().item()
    assert error <= tolerance * size, f"{what}: {error / size:.1e}"


def same_bits(first, second):
    return torch.equal(tensor(first), tensor(second))


def policy_of(case, spaces=None):
    """Its weights are exact in bfloat16, as an operator's inputs are in its own tests."""
    policy = case.policy(spaces or case.open().spaces)
    for weight in policy.network.parameters():
        weight.data = weight.data.bfloat16().float()
    return policy


class SameActivations(Arithmetic):
    """Float64 arithmetic on the inputs and layer inputs as bfloat16 stores them.

    Against plain float64, a small untrained case shows chance more than the kernel: its value is a
    sum that may all but cancel, and the slopes of relu and of MinGRU's candidate jump at 0, so an
    element that rounding takes across gets quite another gradient.
    """

    def __init__(self):
        def rmsnorm(x, weight, eps):
            return reference.rmsnorm(self.stored(x), weight, eps)

        super().__init__(SimpleNamespace(**vars(reference) | {"rmsnorm": rmsnorm}))

    def inputs(self, scaler, features):
        return self.stored(PLAIN.inputs(scaler, features))

    def linear(self, x, weight):
        is_decoder = len(weight) % 16  # the only matrix that takes x as it is
        return super().linear(self.stored(x) if is_decoder else x, weight)

    @staticmethod
    def stored(x):
        x.data.copy_(x.bfloat16())
        return x


@over(CASES, MORE_CASES)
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
        assert torch.equal(rollout.magnitudes, rollout.observed.features.abs().amax((0, 1)))
        arrays.fill(ours.rollout.magnitudes, 0)
        endings, gaps = endings + rollout.ended.sum(), gaps + (~rollout.valid).sum()
    assert_near(ours.environment.totals, theirs.game.totals, "totals", 1e-4)
    assert on_host(ours.rng.step).item() == 2 * case.horizon
    assert endings > 0
    assert (gaps > 0) == (not theirs.game.all_rows_valid)


# Not the drone, whose arithmetic the compiler may contract differently in two kernels.
@over([CASES[0], replace(CASES[3], horizon=9, time_limit=4)], [*CASES[2:], MORE_CASES[4]])
def test_collecting_gives_the_same_bits_as_acting_step_by_step(where, case):
    engine = where.engine(policy_of(case))
    whole, single = where.collector(case, engine), where.collector(case, engine, DeviceCollector)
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
        assert engine._collecting(game)[0].trials == 3
        game.set_parameter("trap", trap)
        if on_host(collector.collect().actions).item() == trap:
            with pytest.raises(RunError, match=r"trapped\.py.*at step 1"):
                game.raise_fault()
        else:
            game.raise_fault()


def minibatch_with_a_lesson(rollout, sequences):
    """Advantages favour some actions and a narrower spread, and values are too low."""
    actions = rollout.actions - rollout.actions.mean((0, 1))
    minibatch = minibatch_for(rollout, sequences)
    advantages = actions.sum(-1) - 0.3 * actions.square().mean(-1) + 0.3 * minibatch.advantages
    returns = rollout.values + 2 + torch.rand_like(advantages)
    return replace(minibatch, advantages=advantages, returns=returns)


def parts_of(policy, gradient, minibatch):
    """Each result alone, so that a small one cannot hide beside a large one."""
    minibatch = minibatch.tensors()
    parts = {"ratios": minibatch.ratios, **dict(zip(STATISTICS, minibatch.statistics, strict=True))}
    for weight, own in by_weight(policy, gradient).items():
        if "decoder" in weight:
            pieces = {"head": own[:-1], "value": own[-1]}
        elif "encoder" in weight:
            pieces = {"features": own[:, :-1], "bias": own[:, -1]}
        elif own.dim() > 1 and policy.config.cell == "mingru":
            pieces = dict(zip(("hidden", "gate", "proj"), own.chunk(3), strict=True))
        else:
            pieces = {"whole": own}
        parts |= {f"{weight} ({name})": piece for name, piece in pieces.items()}
    return parts


def lesson_from(policy, rollout, sequences):
    """A rollout and a minibatch, and what their gradient is expected to be."""
    # Each clip bites on some rows, and no row lies so near a limit that rounding decides.
    rollout = converted(rollout, torch.Tensor.cpu)
    for stored in (rollout.logprobs, rollout.values):
        stored += 0.6 * torch.randint_like(stored, -1, 2)
    minibatch = minibatch_with_a_lesson(rollout, sequences)
    minibatch.ratios.zero_()  # rows that are left out then add nothing to the length
    exact, wide_rollout = reference_of(policy), widened(rollout)

    def by_autograd(arithmetic):
        exact.arithmetic, wide = arithmetic, widened(minibatch)
        return parts_of(policy, exact.gradient(wide_rollout, wide), wide)

    return rollout, minibatch, expectations(by_autograd)


def assert_gradient_is_autograds(where, engine, rollout, minibatch, expected):
    rollout, minibatch = where(rollout), where(minibatch)
    first = arrays.clone(engine.gradient(rollout, minibatch))
    for buffer in (*engine._scratch[len(minibatch.rows), rollout.horizon], engine._gradient):
        tensor(buffer).view(torch.uint8).fill_(255)  # NaN
    assert same_bits(engine.gradient(rollout, minibatch), first)
    assert_within_rounding(parts_of(engine.weights.module, first, minibatch), expected)


@over([*CASES, Case("minatar_space_invaders", 32, 1, "mlp", agents=17, horizon=8)], MORE_CASES)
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


MIXED = Layout(features=19, heads=(3, 1, 21), continuous=2, masked=True)
FIRST_STEP = 2**33


def mixed_start():
    """A policy, and three steps' observations."""
    policy = policy_of(Case("", 32, 2), Spaces.from_layout(MIXED))
    start = Rollout.allocate(MIXED, 67, 3, 64, CPU).tensors()
    start.observed.features.normal_()
    start.observed.masks.bernoulli_(0.5)[..., [2, 3, 10]] = True
    start.initial_state.uniform_()
    start.resets.bernoulli_(0.3)
    return policy, start


def acted(where, engine, start, greedy):
    rollout, rng = where(start), rng_at(FIRST_STEP, where.device, greedy=greedy)
    state = arrays.clone(rollout.initial_state)
    for step in range(3):
        hidden = HiddenState(state, rollout.resets[:, step])
        engine.act(rollout.observed[:, step], hidden, rng, rollout.decision(step))
    assert on_host(rng.step).item() == FIRST_STEP + 3
    return converted(rollout, torch.Tensor.cpu), tensor(state)


def assert_acted_as_float64_does(policy, rollout, state, greedy):
    """A choice may differ only where rounding can move an edge past its uniform number."""
    policy, wide, key = copy.deepcopy(policy).double(), widened(rollout), rng_at()
    masks, choices = wide.observed.masks, wide.actions[..., :3]
    spaces = {"heads": MIXED.heads, "log_std": policy.log_std}

    @torch.no_grad()
    def decided(arithmetic):
        head, values, last = policy(wide.observed, wide.initial_state, wide.resets, arithmetic)
        actions, unused = torch.empty_like(wide.actions), torch.empty(2, len(head))
        for step in range(3):
            reference.sample_actions(
                *(head[:, step], values[:, step], actions[:, step], *unused),
                *(key.seed, torch.tensor([FIRST_STEP + step])),
                **spaces,
                masks=masks[:, step],
                first_row=key.first_agent,
                greedy=greedy,
            )
        actions[..., :3] = choices
        logprobs, _ = logprob_and_entropy(head, actions, **spaces, masks=masks)
        results = {"values": values, "state": last, "logprobs": logprobs}
        legal = head[..., : sum(MIXED.heads)].masked_fill(~masks, -math.inf)
        for number, logits in enumerate(legal.split(MIXED.heads, -1)):
            chosen = choices[..., number, None].long()
            edges = torch.nn.functional.pad(logits.softmax(-1).cumsum(-1), (1, 0))
            results[f"edges {number}"] = edges.gather(-1, torch.cat([chosen, chosen + 1], -1))
            results[f"leads {number}"] = (logits - logits.gather(-1, chosen)).nan_to_num(neginf=0)
        return results | {"gaussians": actions[..., 3:]}

    assert masks.gather(-1, choices.long() + torch.tensor([0, 3, 4])).all(), "an illegal action"
    expected = expectations(decided)
    steps = [torch.tensor([FIRST_STEP + step]) for step in range(3)]
    uniforms = torch.stack([row_uniforms(key.seed, key.first_agent, 67, x, 3) for x in steps], 1)
    for number in range(3):
        if greedy:  # by how much another action is ahead of the chosen one
            leads = expected[f"leads {number}"]
            beyond, bounds = leads.exact, leads.bounds
        else:  # by how much the uniform number is outside the chosen action's interval
            edges = expected[f"edges {number}"]
            beyond = (edges.exact - uniforms[..., number, None]) * torch.tensor([1, -1])
            bounds = edges.bounds
        wrong = beyond > bounds
        print(f"head {number}: {(beyond > 0).sum()} choices differ, bounds to {bounds.max():.1e}")
        assert not wrong.any(), f"head {number}: off by {beyond[wrong]}, bounds {bounds[wrong]}"
    found = {"values": rollout.values, "state": state, "logprobs": rollout.logprobs}
    found["gaussians"] = rollout.actions[..., 3:]
    assert_within_rounding(found, expected, each_element=True)


@pytest.mark.parametrize("greedy", [False, True])
def test_mixed_masked_actions_are_drawn_and_learned_as_the_reference_does(where, greedy):
    policy, start = mixed_start()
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
    [("muon", 64, 118), ("adam", 32, 4)],
    [("muon", 128, 300), ("muon", 128, MOST_FEATURES), ("muon", 32, 4), ("adam", 128, 118)],
)
def test_steps_move_the_weights_as_the_optimizer_defines(where, case):
    kind, hidden, features = case
    layout = Layout(features, heads=(3,), continuous=2)
    policy = policy_of(Case("", hidden, 1), Spaces.from_layout(layout))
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
    assert same_bits(engine._packed, FusedCudaEngine(engine.weights, None)._packed)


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
    ("case", "layout", "precision", "reason"),
    [
        (Case("", 64, 2), Layout(118, (3,)), "bfloat16", None),
        (Case("", 96, 2), Layout(118, (3,)), "bfloat16", "hidden_size of 32, 64 or 128"),
        (Case("", 64, 5), Layout(118, (3,)), "bfloat16", "at most 4 layers"),
        (Case("", 64, 2), Layout(118, (3,)), "float32", "precision = bfloat16"),
        (Case("", 64, 2), Layout(640, (3,)), "bfloat16", "at most 639 features"),
        (Case("", 64, 2), Layout(118, (500,)), "bfloat16", "at most 63 logits"),
        (Case("", 128, 2), Layout(118, (3,)), "bfloat16", "168 KB of shared memory"),
    ],
)
def test_what_a_consumer_card_cannot_run_is_given_a_reason(case, layout, precision, reason):
    weights = weights_of(case.policy(Spaces.from_layout(layout)))
    found = unsupported(weights, precision, Card(89, 128, 101_376))
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize("hidden", WIDTHS)
def test_the_most_features_fit_an_h100_at_every_width(hidden):
    policy = Case("", hidden, 4).policy(Spaces.from_layout(Layout(MOST_FEATURES, (3,))))
    assert unsupported(weights_of(policy), "bfloat16", Card(90, 132, 232_448)) is None
