import pytest
import torch
from operator_checks import assert_near
from small_runs import small

import puffer_train as pt
from puffer_train import ops
from puffer_train.policy.arithmetic import Arithmetic
from puffer_train.policy.network import GatedDeltaLayer


def test_the_layer_acts_by_steps_as_it_trains_by_sequences(device):
    torch.manual_seed(0)
    layer, x = (
        GatedDeltaLayer(40, torch.Generator()).to(device),
        torch.randn(3, 11, 40, device=device),
    )
    state, resets = torch.randn(3, layer.state_size).to(device), torch.rand(3, 11).to(device) < 0.2
    out, final = layer(x, state, resets, Arithmetic(ops.reference))
    with torch.no_grad():
        for step in range(11):
            one, state = layer(x[:, step, None], state, resets[:, step, None], Arithmetic(ops))
            assert_near(one[:, 0], out[:, step], 1e-5)
    assert_near(state, final, 1e-5)


@pytest.mark.parametrize("engine", ["ops", "reference"])
def test_training_replays_what_acting_did_and_moves_every_weight(device, engine):
    changes = {"base__engine": engine, "base__device": str(device), "train__precision": "float32"}
    changes |= {"policy__cell": "gated_delta", "policy__num_layers": 2, "env__pairs": 2}
    with pt.Trainer(small(env="recall", **changes), run_folder=False) as trainer:
        before = {name: x.clone() for name, x in trainer.agent().policy.named_parameters()}
        assert max(metrics["replay_error"] for metrics in trainer) < 1e-5
        after = dict(trainer.agent().policy.named_parameters())
    assert not [name for name, x in before.items() if x.numel() and torch.equal(x, after[name])]


@pytest.mark.slow
def test_the_bundled_config_solves_recall(device):
    config = pt.load_config("recall", {"base.device": str(device)})
    with pt.Trainer(config, run_folder=False) as trainer:
        trainer.run()
        assert pt.evaluate(trainer.agent(), episodes=4096).right >= 0.95
