import json

import numpy as np
import pytest
import torch
from agents import EVERY_ACTION, random_mask
from gymnasium import spaces as gym_spaces
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from small_runs import small, train

import puffer_train as pt
from puffer_train.cli.main import main
from puffer_train.core.spaces import Spaces
from puffer_train.policy.module import build_policy

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

EVERY_OBSERVATION = gym_spaces.Dict(
    action_mask=MultiBinary(15),
    box=Box(-3, 3, (2, 2), np.float64),
    image=Box(0, 255, (16, 16, 3), np.uint8),
    nested=gym_spaces.Tuple([Discrete(4, start=-2), Discrete(2000, start=7), MultiBinary(3)]),
    several=MultiDiscrete([[2, 3], [4, 2]]),
    text=gym_spaces.Text(4),
)


def flat(value, name):
    if not isinstance(value, dict | tuple):
        return {name: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, part in items for k, v in flat(part, f"{name}.{key}").items()}


def check_agreement(agent, path, observation_space):
    """Three episodes as one batch, each side carrying its own state."""
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    heads, rng = agent.spaces.layout.heads, np.random.default_rng(0)
    observation_space.seed(0)
    states, batch_state, seen = [None] * 3, agent.policy.initial_state(3).numpy(), set()
    for _ in range(25):
        observations = [observation_space.sample() for _ in states]
        masks = [random_mask(agent, rng) for _ in states]
        rows = [
            flat(o, "observation") | {"mask": m} for o, m in zip(observations, masks, strict=True)
        ]
        given = [entry.name for entry in session.get_inputs() if entry.name != "state"]
        feed = {name: np.stack([row[name] for row in rows]) for name in given}
        outputs = dict(zip(names, session.run(None, feed | {"state": batch_state}), strict=True))
        batch_state = outputs.pop("next_state")
        extras = {name: outputs.pop(name) for name in names[names.index("next_state") + 1 :]}
        for row, observation in enumerate(observations):
            mask = masks[row] if heads else None
            out, _ = agent.outputs(observation, states[row], mask=mask)
            for name, values in extras.items():
                assert values[row].shape == np.shape(getattr(out, name))
                np.testing.assert_allclose(values[row], getattr(out, name), rtol=1e-5, atol=1e-4)
            action, states[row] = agent.act(observation, states[row], greedy=True, mask=mask)
            assert outputs.keys() == flat(action, "action").keys()
            for name, value in flat(action, "action").items():
                assert outputs[name].dtype == np.asarray(value).dtype
                assert outputs[name][row].shape == np.shape(value)
                np.testing.assert_allclose(outputs[name][row], value, atol=1e-4)
            np.testing.assert_allclose(batch_state[row], states[row][0], atol=1e-4)
            seen.add(str(action))
    assert len(seen) > 1


def test_an_exported_run_agrees_with_the_agent(tmp_path, capfd):
    train(tmp_path, 2)
    path = str(tmp_path / "agent.onnx")
    assert main(["export", str(tmp_path), path, "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert list(result["inputs"]) == ["observation", "state", "mask"]
    assert list(result["outputs"]) == ["action", "next_state"]
    assert [file.name for file in tmp_path.glob("*onnx*")] == ["agent.onnx"]
    check_agreement(pt.load_agent(tmp_path), path, Box(-1, 1, (118,)))


def own_encoder(space, hidden):
    return torch.nn.Sequential(torch.nn.Linear(3, hidden), torch.nn.Tanh())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("observations", "actions", "cell", "encoder"),
    [
        (EVERY_OBSERVATION, EVERY_ACTION, "mingru", None),
        (Box(-1, 1, (3,)), Box(-2, 2, (2,)), "mlp", own_encoder),
        slow(Discrete(5), MultiDiscrete([[2, 3], [3, 3]]), "gated_delta", None),
        slow(Box(0, 255, (3, 20, 20), np.uint8), Discrete(9), "mlp", None),
        slow(Box(-9, 9, (), np.int16), Box(-np.inf, np.inf, (), np.float64), "mingru", None),
    ],
)
def test_every_kind_of_space_and_cell_is_exported(tmp_path, observations, actions, cell, encoder):
    spaces, config = Spaces.from_gymnasium(observations, actions), small(policy__cell=cell)
    policy = build_policy(spaces, config.policy, config.base.seed, encoder=encoder)
    agent = pt.Agent(policy, spaces, config)
    result = pt.export(agent, tmp_path / "agent.onnx", outputs=True)
    out, _ = agent.outputs(observations.sample(), mask=np.ones(spaces.layout.logits))
    given = [name for name, x in vars(out).items() if x is not None and name != "probabilities"]
    assert list(result.outputs)[-len(given) - 1 :] == ["next_state", *given]
    check_agreement(agent, result.path, observations)


@pytest.mark.parametrize(("name", "words"), [("agent.pt", ".onnx"), ("no/a.onnx", "no folder")])
def test_a_wrong_file_name_is_refused(tmp_path, name, words):
    with pytest.raises(pt.UsageError, match=words):
        pt.export(tmp_path, tmp_path / name)
