"""Files that version 1 wrote. They are never regenerated: every later release must read them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from small_runs import STEPS, reports, tensors

import puffer_train as pt

FIXTURES = Path(__file__).parents[1] / "fixtures/checkpoints-v1"
ACTING = json.loads((FIXTURES / "acting.json").read_text())


@pytest.mark.parametrize("name", ACTING)
def test_a_version_1_agent_acts_as_it_did(name):
    agent, recorded, state = pt.load_agent(FIXTURES / name), ACTING[name], None
    for observation, expected in zip(recorded["observations"], recorded["actions"], strict=True):
        action, state = agent.act(observation, state, greedy=True)
        parts = action if isinstance(action, tuple) else [action]
        np.testing.assert_allclose(np.hstack(parts), expected, atol=1e-5)
    np.testing.assert_allclose(state[0, :8], recorded["state_start"], atol=1e-5)


def test_a_version_1_run_goes_on(tmp_path, device):
    run = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    with pt.Trainer.resume(run, overrides={"base.device": str(device)}) as trainer:
        assert (trainer.step, trainer.config.train.ent_coef) == (2 * STEPS, 0.002)
        trainer.run()
    assert [row["step"] for row in reports(run)] == [STEPS * n for n in range(1, 5)]
    assert tensors(run)["optimizer.updates"].item() == 4 * 2
