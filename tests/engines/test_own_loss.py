"""Trainer(loss=...), Trainer.log and a start from an agent."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from python_envs import Counter, TwoOfEight
from small_runs import STEPS, differing, reports, small, tensors, train, train_until
from torch import nn

import puffer_train as pt


def trained(loss, env="cartpole", run_dir=None, iterations=3, **keys):
    with pt.Trainer(
        small(run_dir, iterations, None, **keys), env, loss=loss, run_folder=bool(run_dir)
    ) as trainer:
        trainer.run()
        return trainer


def test_ppos_own_loss_trains_as_the_ops_engine_does_with_a_note(caplog, device):
    own = trained(lambda batch, outputs, ppo: ppo, base__device=str(device))
    assert own.summary().engine == "ops" and "has only PPO's own loss" in caplog.text
    plain = trained(None, base__engine="ops", base__device=str(device))
    assert not differing(own.policy.state_dict(), plain.policy.state_dict())


@pytest.mark.parametrize("env", [TwoOfEight, "pendulum", "forage"])
def test_ppo_can_be_written_from_what_the_loss_is_given(env):
    seen = []

    def loss(batch, outputs, ppo):
        ratio = (outputs.logprob() - batch.logprobs).exp()
        gain = torch.minimum(ratio * batch.advantages, ratio.clamp(0.8, 1.2) * batch.advantages)
        errors = (outputs.value - batch.returns) ** 2
        seen.append([batch.mean(errors - gain - 0.01 * outputs.entropy).item(), ppo.item()])
        return ppo

    trained(loss, env, train__normalize_advantages=False, train__ent_coef=0.01)
    np.testing.assert_allclose(*np.transpose(seen), rtol=1e-4, atol=1e-6)


def test_the_batch_holds_what_the_environment_gave():
    seen = []
    trained(lambda batch, outputs, ppo: seen.append((batch, outputs)) or ppo, Counter, iterations=1)
    batch, outputs = seen[0]
    assert batch.observations[0].tolist() == [[0], [1], [2], [0]]
    assert batch.resets[0].tolist() == [True, False, False, True]
    assert batch.ended[0].tolist() == [False, False, True, False]
    assert batch.rewards.eq(1).all() and batch.masks is None and outputs.mean is None
    assert (outputs.logits.shape, outputs.hidden.shape) == ((4, 4, 2), (4, 4, 32))
    torch.testing.assert_close(
        outputs.logprob(1 - batch.actions[..., 0]).exp(), 1 - batch.logprobs.exp()
    )


class Probe(nn.Module):
    """Learns to read a constant from the last layer."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(32, 1)
        self.register_buffer("calls", torch.zeros(()))
        nn.init.constant_(self.head.weight, 0.01), nn.init.zeros_(self.head.bias)

    def forward(self, batch, outputs, ppo):
        self.calls += 1
        self.error = batch.mean((self.head(outputs.hidden)[..., 0] - 3) ** 2)
        return ppo + self.error


def test_a_losss_parameters_are_trained_saved_and_resumed(tmp_path, device):
    keys = {"iterations": 60, "base__device": str(device)}
    trained(whole := Probe(), run_dir=tmp_path / "whole", **keys)
    assert whole.error < 0.5 and whole.head.bias.item() > 0
    with pt.Trainer(small(tmp_path / "parts", env="cartpole", **keys), loss=Probe()) as trainer:
        train_until(trainer, 4)
    with pytest.raises(pt.UsageError, match=r"own loss.*resume\(run, loss=\.\.\.\)"):
        pt.Trainer.resume(tmp_path / "parts")
    pt.Trainer.resume(tmp_path / "parts", loss=(parts := Probe())).run()
    assert not differing(whole.state_dict(), parts.state_dict())
    assert not differing(tensors(tmp_path / "whole"), tensors(tmp_path / "parts"))
    assert pt.load_agent(tmp_path / "parts").engine == "fused"
    assert "its loss was given from Python" in (tmp_path / "parts/config.ini").read_text()


def test_parameters_that_the_loss_does_not_hold_get_a_note(caplog):
    probe = Probe()
    trained(probe)
    assert "not its own" not in caplog.text
    trained(lambda *given: probe(*given))
    assert caplog.text.count("parameters that are not its own") == 1


@pytest.mark.parametrize(
    ("loss", "keys", "message"),
    [
        (Probe, {}, "must be a function"),
        (Probe().double(), {}, "head.weight must be float32"),
        (Probe(), {"base__engine": "fused"}, "only PPO's own loss"),
        (lambda batch, outputs, ppo: None, {}, "one number, not None"),
        (lambda batch, outputs, ppo: outputs.value, {}, r"one number, not shape \(4, 4\)"),
        (lambda batch, outputs, ppo: ppo.detach(), {}, "no gradient"),
        (lambda batch, outputs, ppo: batch.mean(outputs.logits), {}, "one number for each step"),
        (lambda batch, outputs, ppo: outputs.logprob(outputs.logits), {}, "actions of shape"),
        (lambda batch, outputs, ppo: ppo * torch.nan, {}, "came out as nan"),
    ],
)
def test_a_wrong_loss_is_told_why(loss, keys, message):
    with pytest.raises(pt.PufferError, match=message):
        trained(loss, **keys)


def test_a_logged_number_is_in_the_next_report_alone(tmp_path):
    with pt.Trainer(small(tmp_path, 3)) as trainer:
        trainer.log("level", np.float32(0.5))
        for report in trainer:
            if report["step"] > STEPS:
                trainer.log("level", -1), trainer.log("level", torch.tensor(report["step"]))
        assert trainer.summary().level == 3 * STEPS
        for name, value in [("entropy", 1), ("score", 1), ("eval_x", 1), (3, 1), ("a", "1")]:
            with pytest.raises(pt.UsageError, match="name|one number"):
                trainer.log(name, value)
    assert [row.get("level") for row in reports(tmp_path)] == [0.5, None, 2 * STEPS]


@pytest.mark.parametrize("through_module", [False, True])
def test_a_run_starts_from_an_agent_as_from_its_checkpoint(tmp_path, through_module):
    path = train(tmp_path / "first", env="cartpole", policy__num_layers=3).checkpoint
    agent, before = pt.load_agent(path), pt.load_agent(path).policy.state_dict()
    assert not through_module or agent.policy
    for name, init in {"file": path, "agent": agent}.items():
        config = small(tmp_path / name, env="cartpole", policy__num_layers=3)
        pt.Trainer(config, init=init).run()
    assert not differing(tensors(tmp_path / "file"), tensors(tmp_path / "agent"))
    assert not differing(agent.policy.state_dict(), before)
    with pytest.raises(pt.UsageError, match="the given agent was trained for other spaces"):
        pt.Trainer(small(env=None), lambda: gym.make("Acrobot-v1"), init=agent, run_folder=False)
