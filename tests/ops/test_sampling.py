import math

import pytest
import torch
from operator_checks import BF16, F16, F32, assert_near, exact

from puffer_train import ops
from puffer_train.ops.reference import philox, row_uniforms

SEED, OFFSET = 2**63 + 12345, 2**62 + 3


def draw_logits(logits, offset=5, action_type=torch.int64, library=ops, **options):
    rows, device = len(logits), logits.device
    actions = torch.full((rows,), -1, dtype=action_type, device=device)
    logprobs, values = torch.full((2, rows), math.nan, device=device)
    offset = torch.tensor([offset], device=device) if isinstance(offset, int) else offset
    value = torch.zeros(rows, device=device)
    library.sample_logits(logits, value, actions, logprobs, values, SEED, offset, **options)
    return actions, logprobs


def draw_actions(library, decoded, heads, **options):
    """From a decoder's output, into one step of a rollout."""
    width = decoded.shape[1] - 1 - sum(heads) + len(heads)
    rollout = torch.full((len(decoded), 3, width + 2), math.nan, device=decoded.device)
    outputs = rollout[:, 1, :width], rollout[:, 1, -2], rollout[:, 1, -1]
    offset = torch.tensor([OFFSET], device=decoded.device)
    head, value = decoded[:, :-1], decoded[:, -1:]
    library.sample_actions(head, value, *outputs, SEED, offset, heads=heads, **options)
    assert offset.item() == OFFSET + 1 and rollout[:, ::2].isnan().all()
    return outputs


def assert_each_choice_holds_its_uniform(actions, decoded, heads, options):
    """An edge between two actions is a ratio of two float32 sums, and only so sharp.

    Each of a sum's n roundings is within 2⁻²⁴, so 4√n of that is seven deviations. A term is
    exp(x) with x above −30, which is good to 64 · 2⁻²⁴ after x · log₂e has been rounded.
    """
    offset, logits = torch.tensor([OFFSET]), decoded[:, : sum(heads)]
    uniforms = row_uniforms(SEED, options["first_row"], len(actions), offset, len(heads))
    if "masks" in options:
        logits = logits.masked_fill(~options["masks"], -math.inf)
    for number, own in enumerate(logits.split(list(heads), 1)):
        chances, chosen = own.softmax(1), actions[:, number, None]
        places = torch.arange(heads[number])
        start, end = (chances * (places < chosen)).sum(1), (chances * (places <= chosen)).sum(1)
        beyond = torch.maximum(start - uniforms[:, number], uniforms[:, number] - end).max()
        bound = 2 * (4 * math.sqrt(heads[number]) + 64) * 2.0**-24
        assert beyond <= bound, f"head {number}: off by {beyond:.1e}, bound {bound:.1e}"


def test_philox_gives_its_published_answers():
    zeros, ones = torch.tensor(0), torch.tensor(-1)
    assert philox(0, zeros, zeros).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert philox(-1, ones, ones).tolist() == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize(
    ("heads", "continuous", "masked", "dtype"),
    [
        ((4,), 0, False, BF16),
        ((3, 1, 5), 2, True, F32),
        ((), 3, False, F32),
        ((30, 30, 30), 0, False, F32),
        ((2501, 3), 1, True, F16),
    ],
)
def test_draws_are_those_of_float64(backend, heads, continuous, masked, dtype, greedy):
    rows, logits = backend.size(531, 131), sum(heads)
    decoded = backend.normal(rows, logits + continuous + 1, dtype=dtype, scale=2)
    options = {"first_row": 2**33, "greedy": greedy}
    if continuous:
        options["log_std"] = backend.normal(continuous, scale=0.5)
    if masked:
        options["masks"] = backend.flags(rows, logits, chance=0.5)
        options["masks"][:, torch.tensor(heads).cumsum(0) - 1] = True
    actions, logprobs, values = map(exact, draw_actions(ops, decoded, heads, **options))
    wide = {name: exact(option) for name, option in options.items()}
    expected, _, _ = draw_actions(ops.reference, exact(decoded), heads, **wide)
    if greedy:
        assert torch.equal(actions[:, : len(heads)], expected[:, : len(heads)])
    else:
        assert_each_choice_holds_its_uniform(actions, exact(decoded), heads, wide)
        assert_each_choice_holds_its_uniform(expected, exact(decoded), heads, wide)
    assert_near(actions[:, len(heads) :], expected[:, len(heads) :], 1e-5)
    true, _ = ops.reference.logprob_and_entropy(
        exact(decoded)[:, :-1], actions, heads, wide.get("log_std"), wide.get("masks")
    )
    assert true.min() > -1000, "an illegal action"
    assert_near(logprobs, true, 1e-5)
    assert torch.equal(values, exact(decoded)[:, -1])


@pytest.mark.parametrize("count", [5, 300])
def test_actions_come_as_often_as_their_probabilities(backend, count):
    rows, logits = backend.size(40_000, 1000), torch.full((count,), -math.inf)
    possible, chances = [0, count // 2, count - 2], torch.tensor([0.6, 0.1, 0.3])
    logits[possible] = chances.log() + 7
    logits, offset = (
        backend.place(logits).expand(rows // 10, count),
        backend.place(torch.tensor([0])),
    )
    actions = torch.cat([draw_logits(logits, offset)[0] for _ in range(10)])
    counts = actions.bincount(minlength=count).cpu()[possible]
    assert counts.sum() == rows
    assert ((counts - rows * chances).square() / (rows * chances)).sum() < 14  # p = 0.001


def test_gaussian_values_are_normal():
    decoded, log_std = torch.tensor([[3.0, -1.0, 0]]).expand(50_000, 3), torch.tensor([0.5, -1.0])
    actions, _, _ = draw_actions(ops, decoded, (), log_std=log_std)
    noise = (actions - decoded[:, :2]) / log_std.exp()
    quantiles = torch.special.ndtr(noise).sort(0).values
    assert (quantiles - torch.linspace(0, 1, 50_000)[:, None]).abs().max() < 0.009  # p = 0.001
    assert abs((noise[:, 0] * noise[:, 1]).mean()) < 0.015


def test_every_row_reads_the_offset_before_it_advances(backend):
    logits = backend.normal(backend.size(2**20, 700), 5)
    offset = backend.place(torch.tensor([5]))
    first, second = draw_logits(logits, offset)[0], draw_logits(logits, offset)[0]
    assert offset.item() == 7 and (first != second).float().mean() > 0.5
    assert torch.equal(first, draw_logits(logits, 5)[0])
    last_rows, _ = draw_logits(logits[-100:], 5, library=ops.reference, first_row=len(logits) - 100)
    assert torch.equal(first[-100:], last_rows)


@pytest.mark.parametrize("action_type", [torch.int32, torch.float64])
def test_a_draw_depends_on_the_global_row_and_not_on_the_batch(backend, action_type):
    logits = backend.normal(90, 5, layout="transposed")
    part, _ = draw_logits(logits[41:], action_type=action_type, first_row=41)
    assert part.tolist() == draw_logits(logits)[0][41:].tolist()


@pytest.mark.parametrize("count", [5, 300])
def test_logits_pass_through_nan_to_num(backend, count):
    logits = torch.full((3, count), -math.inf)
    logits[0, 3], logits[1, 1], logits[1, 2] = math.nan, math.inf, 1e30
    actions, logprobs = draw_logits(backend.place(logits))
    assert actions[:2].tolist() == [3, 1] and 0 <= actions[2] < count
    assert logprobs.tolist() == pytest.approx([0, 0, -math.log(count)])
