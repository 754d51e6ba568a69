"""Copy a scripted player where random play never finds a reward, then let PPO improve on it."""

from typing import Any

from torch import Tensor

import puffer_train as pt

ENV = "gym:MountainCar-v0"


def scripted(observations: Tensor) -> Tensor:
    """Push the way that the car is moving."""
    return 2 * (observations[..., 1] > 0)


def imitate(batch: Any, outputs: Any, ppo: Tensor) -> Tensor:
    """The policy plays, and learns what the script would have done, and what that is worth."""
    surprise = -outputs.logprob(scripted(batch.observations))
    return batch.mean(surprise + (outputs.value - batch.returns).square())


config = pt.load_config(ENV, {"train.total_timesteps": 20_000, "vec.num_workers": 0})
with pt.Trainer(config, loss=imitate, run_folder=False) as trainer:
    trainer.run()
    clone = trainer.agent()
print(f"cloned: {pt.evaluate(clone, episodes=64, greedy=True).episode_return:.1f}")

config = config.replace({"train.total_timesteps": 150_000})
with pt.Trainer(config, init=clone, run_folder=False) as trainer:
    trainer.run()
    tuned = trainer.agent()
print(f"fine-tuned: {pt.evaluate(tuned, episodes=64, greedy=True).episode_return:.1f}")
