import math

import pytest
import torch
from operator_checks import BF16, F16, F32, Backend, assert_matches_float64, assert_near, exact
from torch.distributions import Categorical, Normal

from puffer_train import ops
from puffer_train.ops.reference import logprob_and_entropy


def rows_of(backend, shape, logprobs, dtype, layout):
    """Far enough from the stored policy that both clips act on some rows."""
    inputs = {
        name: backend.normal(*shape, layout=layout) for name in ("advantages", "values", "returns")
    }
    return inputs | {
        "newvalue": backend.normal(*shape, dtype=dtype, layout=layout),
        "old_logprobs": backend.place(logprobs.float() + 0.3 * torch.randn(shape), layout),
        "prio": backend.normal(shape[0], mean=1, scale=0.2, layout=layout),
    }


def one_head(backend, shape, count, dtype=F32, layout="dense"):
    logits = backend.normal(*shape, count, dtype=dtype, scale=2, layout=layout)
    actions = torch.randint(count, shape)
    logprobs = Categorical(logits=exact(logits)).log_prob(actions)
    return rows_of(backend, shape, logprobs, dtype, layout) | {
        "logits": logits,
        "actions": backend.place(actions, layout),
        "adv_mean": backend.place(torch.tensor(0.2)),
        "adv_std": backend.place(torch.tensor(1.3)),
        "clip_coef": 0.2,
        "vf_clip_coef": 0.7,
        "vf_coef": 0.5,
        "ent_coef": 0.1,
    }


def test_the_references_distributions_are_pytorchs():
    head, log_std = torch.randn(9, 7, dtype=torch.float64), torch.randn(2, dtype=torch.float64)
    masks = torch.tensor([True, True, False, True, True]).expand(9, 5)
    parts = [
        Categorical(logits=head[:, :2]),
        Categorical(logits=head[:, 3:5]),
        *(Normal(head[:, 5 + i], log_std[i].exp()) for i in range(2)),
    ]
    draws = [part.sample() for part in parts]
    actions = torch.stack(draws, dim=1) + torch.tensor([0, 1, 0, 0])
    logprob, entropy = logprob_and_entropy(head, actions, (2, 3), log_std, masks)
    assert_near(logprob, sum(p.log_prob(x) for p, x in zip(parts, draws, strict=True)), 1e-12)
    assert_near(entropy, sum(part.entropy() for part in parts), 1e-12)


def test_one_row_gives_the_loss_worked_by_hand():
    def row(x):
        return torch.tensor([[x]])

    # The ratio of 2 is clipped to 1.2; the value's move from 0 to 2 is clipped to 0.5.
    rows = (row([0.0, 0.0]), row(2.0), row(1), row(math.log(0.25)), row(7.0), torch.tensor([0.5]))
    rest = (row(0.0), row(3.0), torch.tensor(1.0), torch.tensor(2.0), 0.2, 0.5, 2.0, 0.1)
    expected = -1.5 * 1.2 + 2.5**2 - 0.1 * math.log(2)
    for library in (ops, ops.reference):
        assert library.fused_ppo_loss(*rows, *rest).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("shape", "count", "dtype", "layout"),
    [
        ((16, 32), 4, BF16, "dense"),
        ((1, 1), 5, F32, "dense"),
        ((37, 29), 5, F32, "sliced"),
        ((3, 43), 5, F32, "transposed"),
        ((3, 7), 3001, F32, "sliced"),
        ((3, 7), 1000, F32, "transposed"),
    ],
)
def test_the_loss_matches_float64_for_any_number_of_rows(backend, shape, count, dtype, layout):
    inputs = one_head(backend, shape, count, dtype, layout)
    assert_matches_float64("fused_ppo_loss", inputs, ["logits", "newvalue"], dtype)


@pytest.mark.parametrize("count", [5, 1000])
def test_the_entropys_gradient_is_right_alone_and_with_impossible_actions(backend, count):
    inputs = one_head(backend, (5, 7), count)
    inputs["prio"].zero_()
    inputs["actions"].clamp_(min=1)
    inputs["logits"][..., 0] = -math.inf
    assert_matches_float64("fused_ppo_loss", inputs, ["logits"])


@pytest.mark.parametrize(
    ("heads", "continuous", "dtype"), [((3, 1, 5), 2, F32), ((), 3, F32), ((3, 700), 1, F16)]
)
def test_heads_masks_and_rows_that_do_not_count_match_float64(backend, heads, continuous, dtype):
    shape, logits = (7, 11), sum(heads)
    head = backend.normal(*shape, logits + continuous, dtype=dtype, layout="sliced")
    log_std, masks = backend.normal(continuous, scale=0.3), torch.rand(*shape, logits) < 0.7
    indices = [torch.randint(size, (*shape, 1)) for size in heads]
    for number, index in enumerate(indices):
        masks.scatter_(-1, index + sum(heads[:number]), True)
    actions = torch.cat([*indices, torch.randn(*shape, continuous)], dim=-1)
    logprobs, _ = logprob_and_entropy(exact(head), actions, heads, exact(log_std), masks)
    inputs = rows_of(backend, shape, logprobs, dtype, "dense") | {
        "head": head,
        "actions": backend.place(actions),
        "advantage_moments": backend.place(torch.tensor([0.2, 1.3])),
        "coefficients": backend.place(torch.tensor([0.2, math.inf, 0.5, 0.1])),
        "heads": heads,
        "log_std": log_std,
        "masks": backend.place(masks),
        "valid": backend.flags(*shape, chance=0.7),
        "valid_count": backend.place(torch.tensor([40.0])) if heads else None,
    }
    inputs["old_logprobs"][~inputs["valid"]] = -1000.0  # a ratio that would overflow
    assert_matches_float64("ppo_loss", inputs, ["head", "newvalue", "log_std"], dtype)


@pytest.mark.parametrize("count", [5, 1000])
@pytest.mark.parametrize(
    ("name", "fault"), [("logits", math.nan), ("newvalue", math.nan), ("actions", 10**6)]
)
def test_a_fault_in_one_row_shows_in_the_loss(backend, count, name, fault):
    inputs = one_head(backend, (5, 7), count)
    inputs[name].view(-1)[17] = fault
    assert ops.fused_ppo_loss(**inputs).isnan()


def test_a_scaled_float16_gradient_does_not_underflow():
    inputs = one_head(Backend("cpu"), (50, 40), 5, F16)
    inputs["prio"] *= 1e-5
    inputs["ent_coef"] = 0.0
    wide = {name: exact(x) for name, x in inputs.items()}
    for library, given in ((ops, inputs), (ops.reference, wide)):
        given["logits"].requires_grad_()
        (library.fused_ppo_loss(**given) * 2.0**20).backward()
    assert_near(inputs["logits"].grad, wide["logits"].grad, 2e-3)


def test_advantages_are_those_worked_by_hand():
    rewards, values = torch.tensor([[1.0, 2, 4]]), torch.tensor([[1.0, 1, 1]])
    rows = (rewards, values, torch.tensor([[2.0, 0, 6]]), torch.tensor([[False, True, False]]))
    vtrace = {"ratios": torch.tensor([[3.0, 0.5, 1]]), "rho_clip": 2.0, "c_clip": 1.5}
    for library in (ops, ops.reference):
        assert library.advantages(*rows, gamma=0.5, gae_lambda=0.5).tolist() == [[1.25, 1, 6]]
        found = library.advantages(*rows, gamma=0.5, gae_lambda=0.5, **vtrace)
        assert found.tolist() == [[2 + 0.375 * 0.5, 0.5, 6]]


@pytest.mark.parametrize(("steps", "layout"), [(1, "dense"), (77, "sliced"), (4096, "transposed")])
@pytest.mark.parametrize("vtrace", [False, True])
def test_advantages_match_float64(backend, steps, layout, vtrace):
    inputs = {
        name: backend.normal(5, steps, layout=layout)
        for name in ("rewards", "values", "next_values")
    }
    inputs["ended"] = backend.flags(5, steps, chance=0.02, layout=layout)
    inputs |= {"gamma": 0.99, "gae_lambda": 0.95, "rho_clip": 0.5}  # unused without ratios
    if vtrace:
        inputs["ratios"] = backend.normal(5, steps, dtype=BF16, scale=0.2, mean=1, layout=layout)
        gamma, c_clip = backend.place(torch.tensor([0.9, 1.1]))
        inputs |= {"gamma": gamma, "c_clip": c_clip, "rho_clip": math.inf}
    assert_matches_float64("advantages", inputs, [])
