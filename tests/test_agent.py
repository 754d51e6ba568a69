import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from agents import EVERY_ACTION, FLAT_OBSERVATION, new_agent, random_mask
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import batch_space, iterate
from torch import nn

import puffer_train as pt
from puffer_train.backend.buffers import Observed
from puffer_train.ops import reference

VECTOR = Box(-3, 3, (4,))


def play(agent):
    actions, state = [], None
    for observation in np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32):
        action, state = agent.act(observation, state)
        actions.append(action)
    return actions, state


def state_by_module(agent):
    features = torch.from_numpy(np.random.default_rng(0).normal(size=(1, 40, 4))).float()
    observed, resets = Observed(features, *[features[..., :0]] * 2), torch.zeros(1, 40).bool()
    return agent.policy(observed, agent.policy.initial_state(1), resets)[2].detach()


@pytest.fixture
def agent():
    return new_agent(VECTOR, Discrete(3))


def test_draws_are_those_that_the_definition_makes_for_the_seed():
    agent, state = new_agent(VECTOR, MultiDiscrete([3, 5]), seed=7), None
    step, expected, unused = torch.zeros(1, dtype=torch.int64), torch.zeros(1, 2), torch.zeros(1)
    for observation in np.random.default_rng(0).normal(size=(50, 4)):
        logits = torch.from_numpy(agent.outputs(observation, state)[0].logits)[None]
        reference.sample_actions(logits, unused, expected, unused, unused, 7, step, heads=(3, 5))
        action, state = agent.act(observation, state)
        assert action.tolist() == expected[0].tolist()


def test_a_pickled_agent_goes_on_with_the_same_draws(agent):
    play(agent)
    assert play(pickle.loads(pickle.dumps(agent)))[0] == play(agent)[0]


def negated(policy):
    return {name: -x for name, x in policy.state_dict().items()}


class Doubling(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.state_size = layer, layer.state_size

    def forward(self, x, *rest):
        return self.layer(2 * x, *rest)


def halve(module, inputs):
    return inputs[0] / 2, *inputs[1:]


EDITS = {
    "in place": ("fused", lambda p: p.network.encoder.weight.neg_()),
    "through data": ("fused", lambda p: p.network.layers[1].weight.data[-70].neg_()),
    "other memory": ("fused", lambda p: setattr(w := p.network.encoder.weight, "data", -w.data)),
    "assigned": ("fused", lambda p: p.load_state_dict(negated(p), assign=True)),
    "scaling": ("fused", lambda p: setattr(p.scaler, "scale", -p.scaler.scale)),
    "frozen": ("fused", lambda p: p.network.encoder.weight.requires_grad_(False).neg_()),
    "tied": ("fused", lambda p: p.network.layers.__setitem__(1, p.network.layers[0])),
    "hook": ("reference", lambda p: p.network.layers[0].register_forward_pre_hook(halve)),
    "layer": (
        "reference",
        lambda p: p.network.layers.__setitem__(0, Doubling(p.network.layers[0])),
    ),
    "method": (
        "reference",
        lambda p: setattr(p.network.layers[0], "forward", p.network.layers[1].forward),
    ),
}


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize(("engine", "edit"), EDITS.values(), ids=EDITS)
def test_an_agent_follows_every_edit_of_its_module(agent, engine, edit, pickled):
    assert agent.policy
    agent = pickle.loads(pickle.dumps(agent)) if pickled else agent
    before = play(agent)[1]
    assert agent.engine == "fused"
    with torch.no_grad():
        edit(agent.policy)
    after = play(agent)[1]
    assert agent.engine == engine and not torch.allclose(after, before)
    torch.testing.assert_close(after, state_by_module(agent))


def test_the_fused_engine_returns_when_a_hook_is_removed(agent):
    twin = copy.deepcopy(agent)
    with agent.policy.register_forward_hook(lambda *_: None):
        assert agent.engine == "reference" and play(agent)[0] == play(twin)[0]
    assert agent.engine == "fused" and play(agent)[0] == play(twin)[0]


def test_threads_share_an_agent(agent):
    def episode(seed):
        state = None
        for observation in np.random.default_rng(seed).normal(size=(300, 4)):
            _, state = agent.act(observation, state)
        return state

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(episode, range(4)))
    torch.testing.assert_close(together, [episode(seed) for seed in range(4)], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("observation", "options", "words"),
    [
        (np.float32([0, np.nan, 0, 0]), {}, "not finite"),
        (np.array([0, 1e39, 0, 0]), {}, "too large for float32"),
        (np.zeros(5, np.float32), {}, r"shape \(5,\)"),
        (np.zeros(4, np.complex64), {}, "real numbers"),
        (np.ma.masked_equal(np.float32([0, 1, 2, 3]), 1), {}, "masked entries"),
        (np.zeros(4, np.float32), {"mask": [0, 0, 0]}, "no legal action"),
        (np.zeros(4, np.float32), {"mask": [1, 1]}, "has 2 flags"),
        (np.zeros(4, np.float32), {"state": np.zeros(3)}, "has 3 numbers, not 64"),
        (np.zeros(4, np.float32), {"state": np.zeros(64, complex)}, "no array of numbers"),
    ],
)
def test_bad_input_is_refused_however_long_an_agent_has_acted(agent, observation, options, words):
    for _ in range(2):
        for call in (agent.act, agent.outputs):
            with pytest.raises(pt.UsageError, match=words):
                call(observation, **options)
        play(agent)


def test_a_mask_holds_for_one_call(agent):
    assert {agent.act(np.zeros(4), mask=[0, 1, 0])[0] for _ in range(30)} == {1}
    assert {agent.act(np.zeros(4))[0] for _ in range(100)} == {0, 1, 2}


@pytest.mark.parametrize("cell", ["mingru", "mlp", "gated_delta"])
@pytest.mark.parametrize("listed", [False, True])
def test_a_batch_acts_as_its_agents_would_alone(cell, listed):
    agent, rng = new_agent(FLAT_OBSERVATION, EVERY_ACTION, cell=cell), np.random.default_rng(0)
    batches, actions_space = batch_space(FLAT_OBSERVATION, 5), batch_space(EVERY_ACTION, 5)
    batches.seed(0)
    states, own_states = None, [None] * 5
    for _ in range(8):
        batch, ended = batches.sample(), rng.random(5) < 0.3
        batch["action_mask"] = np.stack([random_mask(agent, rng) for _ in ended])
        each = list(iterate(batches, batch))
        given = each if listed else batch
        actions, states = agent.act_batch(given, states, reset=ended, greedy=True)
        assert actions in actions_space
        for row, action in enumerate(iterate(actions_space, actions)):
            state = None if ended[row] else own_states[row]
            expected, own_states[row] = agent.act(each[row], state, greedy=True)
            expected["nested"] = (np.int64(expected["nested"][0]), expected["nested"][1])
            assert data_equivalence(action, expected)
        torch.testing.assert_close(states, torch.cat(own_states))


def test_a_batch_draws_apart_and_its_first_row_as_act_does(agent):
    twin, observations = copy.deepcopy(agent), np.zeros((3, 4), np.float32)
    mask = np.array([[1, 1, 1], [1, 1, 1], [0, 0, 1]], bool)
    drawn = np.stack([agent.act_batch(observations, mask=mask)[0] for _ in range(50)])
    assert drawn[:, 0].tolist() == [twin.act(observations[0])[0] for _ in range(50)]
    assert (drawn[:, 0] != drawn[:, 1]).any() and (drawn[:, 2] == 2).all()


class Counting(nn.Module):
    """Its state starts at 5, and it ignores resets."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.head, self.start = nn.Linear(4, 3), 5.0

    def initial_state(self, n):
        return torch.full((n, 1), self.start)

    def forward(self, observations, state, resets):
        return self.head(observations), state, state + 1


def test_a_reset_row_of_your_own_policy_goes_back_to_its_initial_state():
    agent = new_agent(VECTOR, Discrete(3), factory=Counting)
    given = torch.tensor([[1.0], [2.0]])
    _, states = agent.act_batch(np.zeros((2, 4)), given, reset=[False, True])
    assert states.tolist() == [[2], [6]] and given.tolist() == [[1], [2]]
    out, state = agent.outputs(np.zeros(4))
    assert (out.value, state.item()) == (5, 6)
    agent.policy.network.module.start = 8.0
    assert agent.act(np.zeros(4))[1].item() == 9


@pytest.mark.parametrize(
    ("observations", "options", "words"),
    [
        (np.zeros(4), {}, r"a batch has \(n, 4\)"),
        (np.zeros((0, 4)), {}, "at least 1"),
        (np.zeros((4, 2)), {}, r"\(4, 4\) for its 4 agents"),
        ([[0, 0, 0, 0], [0, np.inf, 0, 0]], {}, "in row 1 is not finite"),
        (np.zeros((2, 4)), {"mask": [[1, 0, 0], [0, 0, 0]]}, "in row 1 leaves no legal"),
        (np.zeros((2, 4)), {"reset": [1]}, r"must be \(2,\)"),
        (np.zeros((2, 4)), {"reset": [0, 2]}, "holds 2"),
        (np.zeros((2, 4)), {"states": np.zeros((3, 64))}, r"not \(2, 64\)"),
        (np.zeros((2, 4)), {"states": np.zeros((64, 2))}, r"not \(2, 64\)"),
    ],
)
def test_a_bad_batch_is_refused(agent, observations, options, words):
    with pytest.raises(pt.UsageError, match=words):
        agent.act_batch(observations, **options)


@pytest.mark.parametrize("cell", ["mingru", "gated_delta"])
def test_outputs_describe_what_is_drawn(cell):
    actions = Dict(a=MultiDiscrete([3, 2]), b=Box(np.float32([-50, 0]), np.float32([150, 20])))
    agent, count = new_agent(VECTOR, actions, cell=cell), 20_000
    with torch.no_grad():
        agent.policy.network.decoder.weight[5:7] *= 0.1  # so that no draw reaches a bound
        agent.policy.log_std[:] = torch.tensor([-3.0, -2.5])
    observation, mask = np.float32([1, -2, 0.5, 0]), np.array([1, 0, 1, 1, 1], bool)
    out, state = agent.outputs(observation, mask=mask)
    greedy, same_state = agent.act(observation, greedy=True, mask=mask)
    torch.testing.assert_close(state, same_state)
    np.testing.assert_allclose(out.mean, greedy["b"], rtol=1e-6)

    drawn, _ = agent.act_batch(np.tile(observation, (count, 1)), mask=np.tile(mask, (count, 1)))
    shares = [np.bincount(drawn["a"][:, i], minlength=n) / count for i, n in enumerate((3, 2))]
    np.testing.assert_allclose(out.probabilities, np.concatenate(shares), atol=0.015)
    np.testing.assert_allclose(out.std, drawn["b"].std(0), rtol=0.03)
    assert out.probabilities[1] == 0 and np.isfinite(out.logits).all()

    features = torch.from_numpy(observation)[None, None]
    observed = Observed(features, features[..., :0], features[..., :0])
    _, value, _ = agent.policy(observed, agent.policy.initial_state(1), torch.ones(1, 1).bool())
    assert out.value == pytest.approx(value.item(), abs=1e-5)


def test_outputs_that_the_actions_lack_are_none(agent):
    out, _ = agent.outputs(np.zeros(4))
    assert out.mean is out.std is None and out.probabilities.sum() == pytest.approx(1)
    out, _ = new_agent(VECTOR, VECTOR).outputs(np.zeros(4))
    assert out.logits is out.probabilities is None and out.mean.shape == (4,)
