"""The `sb3` part of `puffer bench train`: our speed beside sb3-contrib's RecurrentPPO."""

from typing import Any

from puffer_train.bench.measuring import seconds_a_call, steps_per_second
from puffer_train.bench.train import TIMED_STEPS, Setup
from puffer_train.core.extras import require


def compare(setup: Setup) -> dict[str, Any]:
    """Its policy is as small as it can be made: one LSTM for both heads, and no other layers."""
    contrib = require("sb3_contrib", extra="benchmarks", purpose="The comparison with sb3")
    from stable_baselines3.common.env_util import make_vec_env

    agents, horizon, minibatch_size, epochs, width = 128, 32, 1024, 2, 64
    keys = {
        "vec.total_agents": agents,
        "policy.hidden_size": width,
        "policy.num_layers": 1,
        "policy.cell": "mingru",
        "train.horizon": horizon,
        "train.minibatch_size": minibatch_size,
        "train.replay_ratio": epochs,
        "train.total_timesteps": TIMED_STEPS,
    }
    ours = steps_per_second(setup.bundled("auto", "cartpole").replace(keys))
    policy = {"lstm_hidden_size": width, "net_arch": []}
    model = contrib.RecurrentPPO(
        "MlpLstmPolicy",
        make_vec_env("CartPole-v1", agents, seed=setup.seed),
        n_steps=horizon,
        batch_size=minibatch_size,
        n_epochs=epochs,
        policy_kwargs=policy | {"shared_lstm": True, "enable_critic_lstm": False},
        seed=setup.seed,
        device="cpu",
    )
    model.learn(1)  # an iteration to warm up
    seconds = seconds_a_call(lambda: model.learn(TIMED_STEPS // 25))
    theirs = model.num_timesteps / seconds
    return {"our steps/s": ours, "RecurrentPPO's steps/s": theirs, "ratio": ours / theirs}
