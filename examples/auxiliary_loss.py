"""Add a term to PPO's loss: the policy's last layer must also predict the next observation."""

from typing import Any

import torch
from torch import Tensor, nn

import puffer_train as pt


class PredictNext(nn.Module):
    """A loss that is a module has its parameters trained and saved with the run."""

    def __init__(self, hidden_size: int, features: int) -> None:
        super().__init__()
        self.head = nn.Linear(hidden_size + 1, features)
        self.error = torch.zeros(())

    def forward(self, batch: Any, outputs: Any, ppo: Tensor) -> Tensor:
        predicted = self.head(torch.cat([outputs.hidden, batch.actions], -1))
        errors = (predicted[:, :-1] - batch.features[:, 1:]).square().mean(-1)
        same_episode = ~batch.ended[:, :-1]
        error = errors[same_episode].mean()
        self.error = error.detach()
        return ppo + 0.5 * error


torch.manual_seed(0)
config = pt.load_config(None, {"train.total_timesteps": 60_000})
loss = PredictNext(config.policy.hidden_size, features=4)
with pt.Trainer(config, "cartpole", loss=loss, run_folder=False) as trainer:
    for _ in trainer:
        trainer.log("prediction_error", loss.error)
    print(f"prediction error: {loss.error:.3f}")
    print(f"return: {pt.evaluate(trainer.agent(), episodes=64).episode_return:.0f}")
