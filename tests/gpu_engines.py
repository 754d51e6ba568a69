"""What the tests of the resident and the layered GPU kernels share."""

import copy
import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from engine_cases import (
    CPU,
    Case,
    by_weight,
    converted,
    minibatch_for,
    optimizer_of,
    reference_of,
    rng_at,
    weights_of,
    widened,
)
from rounding import assert_within_rounding, expectations, is_delta_projection

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arrays import on_host, tensor
from puffer_train.backend.buffers import HiddenState, Rollout
from puffer_train.collect.choice import fused_gpu_engine, make_collector
from puffer_train.core.device import Device
from puffer_train.core.schema import STATISTICS, Layout
from puffer_train.core.spaces import Spaces
from puffer_train.engines.fused_cuda import FusedCudaEngine
from puffer_train.engines.fused_cuda_shape import is_resident
from puffer_train.ops import reference
from puffer_train.ops.reference import logprob_and_entropy, row_uniforms
from puffer_train.policy.arithmetic import PLAIN, Arithmetic

TOLERANCE = 1e-2  # relative L2 error in bfloat16


@dataclass
class Where:
    device: Device

    def __call__(self, buffers):
        """A copy in the device's own arrays."""
        return buffers.map(lambda array: arrays.placed(on_host(array), self.device))

    def engine(self, policy, kind="muon"):
        weights = weights_of(policy, self.device)
        # Wherever it can run, as other GPUs than the one at hand choose it.
        resident = is_resident(weights, cuda.card(weights.device))
        return (FusedCudaEngine if resident else fused_gpu_engine)(
            weights, optimizer_of(weights, kind)
        )

    def collector(self, case, engine, make=make_collector):
        game = case.open(self.device, use_cuda=True)
        state = engine.weights.initial_state(game.num_agents)
        return make(game, engine, rng_at(device=self.device), state, case.horizon)


def over(cases, gpu_only=(), ampere=(), gpu_ampere=()):
    """The `ampere` cases also run as on a card without Hopper's instructions and room."""
    both = [("emulated", case) for case in cases] + [("emulated-ampere", case) for case in ampere]
    both += [pytest.param("cuda", case, marks=pytest.mark.gpu) for case in (*cases, *gpu_only)]
    both += [
        pytest.param("cuda-ampere", case, marks=pytest.mark.gpu) for case in (*ampere, *gpu_ampere)
    ]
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
            self.normed = reference.rmsnorm(self.stored(x), weight, eps)
            self.inverse = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
            return self.normed

        self.normed = None
        super().__init__(SimpleNamespace(**vars(reference) | {"rmsnorm": rmsnorm}))

    def inputs(self, scaler, features):
        return self.stored(PLAIN.inputs(scaler, features))

    def linear(self, x, weight):
        if x is not self.normed:
            return super().linear(self.stored(x), weight)
        product = super().linear(x, weight)
        if is_delta_projection(weight):  # which is stored before it is normed
            product.data.copy_((product / self.inverse).bfloat16() * self.inverse)
        return product

    @staticmethod
    def stored(x):
        x.data.copy_(x.bfloat16())
        return x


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
        elif own.dim() > 1 and is_delta_projection(own):
            inner = len(own) // 98 * 32
            pieces = dict(zip(("q", "k", "v", "a and b"), own.split(inner), strict=True))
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


def scratch_of(engine, *shape):
    """What a gradient must write before it reads it. Padding is written once, so it is left out."""
    if isinstance(engine, FusedCudaEngine):
        return engine._scratch[shape]
    learning = engine._learning[shape]
    space = learning.space
    own = [space.inputs, *space.squares, *space._shares.values()]
    own += space.x if space.width % 64 == 0 else []
    return [space.heads, learning._numbers, *(part.data for part in own)]


def assert_gradient_is_autograds(where, engine, rollout, minibatch, expected):
    rollout, minibatch = where(rollout), where(minibatch)
    first = arrays.clone(engine.gradient(rollout, minibatch))
    for buffer in (*scratch_of(engine, len(minibatch.rows), rollout.horizon), engine._gradient):
        tensor(buffer).view(torch.uint8).fill_(255)  # NaN
    assert same_bits(engine.gradient(rollout, minibatch), first)
    assert_within_rounding(parts_of(engine.weights.module, first, minibatch), expected)


MIXED = Layout(features=19, heads=(3, 1, 21), continuous=2, masked=True)
FIRST_STEP = 2**33


def mixed_start(layout=MIXED, hidden=32):
    """A policy, and three steps' observations."""
    policy = policy_of(Case("", hidden, 2), Spaces.from_layout(layout))
    start = Rollout.allocate(layout, 67, 3, 2 * hidden, CPU).tensors()
    start.observed.features.normal_()
    start.observed.masks.bernoulli_(0.5)[..., torch.tensor(layout.heads).cumsum(0) - 1] = True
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
    heads, count = policy.layout.heads, len(policy.layout.heads)
    masks, choices = wide.observed.masks, wide.actions[..., :count]
    spaces = {"heads": heads, "log_std": policy.log_std}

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
        actions[..., :count] = choices
        logprobs, _ = logprob_and_entropy(head, actions, **spaces, masks=masks)
        results = {"values": values, "state": last, "logprobs": logprobs}
        legal = head[..., : sum(heads)].masked_fill(~masks, -math.inf)
        for number, logits in enumerate(legal.split(heads, -1)):
            chosen = choices[..., number, None].long()
            edges = torch.nn.functional.pad(logits.softmax(-1).cumsum(-1), (1, 0))
            results[f"edges {number}"] = edges.gather(-1, torch.cat([chosen, chosen + 1], -1))
            results[f"leads {number}"] = (logits - logits.gather(-1, chosen)).nan_to_num(neginf=0)
        return results | {"gaussians": actions[..., count:]}

    firsts = torch.tensor([0, *heads[:-1]]).cumsum(0)
    assert masks.gather(-1, choices.long() + firsts).all(), "an illegal action"
    expected = expectations(decided)
    steps = [torch.tensor([FIRST_STEP + step]) for step in range(3)]
    uniforms = torch.stack(
        [row_uniforms(key.seed, key.first_agent, 67, x, count) for x in steps], 1
    )
    for number in range(count):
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
    found["gaussians"] = rollout.actions[..., count:]
    assert_within_rounding(found, expected, each_element=True)
