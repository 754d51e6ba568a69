"""A policy's numbers without torch, and the module that is made of them later."""

import gymnasium as gym
import pytest
import torch
from small_runs import small, train_until

import puffer_train as pt
from puffer_train.core.device import CPU
from puffer_train.core.spaces import Spaces
from puffer_train.policy.module import build_policy
from puffer_train.policy.weights import new_weights

SEEN = gym.spaces.Box(-1, 1, (5,))


@pytest.mark.parametrize("actions", [gym.spaces.MultiDiscrete([2, 3]), gym.spaces.Box(-1, 1, (2,))])
@pytest.mark.parametrize(("cell", "seed"), [("mingru", 0), ("mlp", 7), ("mingru", 2**40 + 3)])
def test_new_weights_are_those_that_the_module_would_draw(actions, cell, seed):
    config = small(base__seed=seed, policy__cell=cell, policy__num_layers=2)
    spaces = Spaces.from_gymnasium(SEEN, actions)
    weights = new_weights(spaces, config, CPU)
    assert not weights.has_module
    found = {name.removeprefix("policy."): torch.tensor(x) for name, x in weights.saved().items()}
    expected = build_policy(spaces, config.policy, seed).state_dict()
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=1e-7)


def test_asking_for_the_module_in_mid_run_changes_no_bit(device):
    def trained(asks):
        config = small(base__device=str(device))
        with pt.Trainer(config, run_folder=False) as trainer:
            train_until(trainer, 2)
            early = [weight.clone() for weight in trainer.policy.parameters()] if asks else None
            trainer.run()
            return early, list(trainer.policy.parameters())

    (early, asked), (_, plain) = trained(True), trained(False)
    torch.testing.assert_close(asked, plain, rtol=0, atol=0)
    assert not any(map(torch.equal, early, asked))
