"""The policy: observation scaling, a recurrent network, and a Gaussian head's deviations."""

from collections.abc import Callable
from typing import Any

from puffer_train.config import Config

Code = Callable[..., Any] | str | None  # the user's callable, or its name as in a config
Loss = Callable[[Any, Any, Any], Any]  # of a minibatch, the policy's outputs and PPO's loss


def with_code(config: Config, env: Any, encoder: Code, factory: Code) -> Config:
    """The config names what was given by name, and nothing that an object takes the place of."""
    given = {"base.env_name": env, "policy.encoder": encoder, "policy.factory": factory}
    names = {key: code if isinstance(code, str) else None for key, code in given.items()}
    changes = {key: names[key] for key, code in given.items() if code is not None}
    return config.replace(changes) if changes else config
