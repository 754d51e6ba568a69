"""A program written against release 0.1.0. It is never adapted: it must run on every later one.

Each function returns what it saw, as JSON. record.py stored that from the release, and the tests
compare.
"""

import contextlib
import inspect
import io
import json
from pathlib import Path

import numpy as np
import torch

import puffer_train as pt
from puffer_train.cli.main import main

RELEASE = Path(__file__).parents[1] / "fixtures/release-0.1.0"
SMALL = {
    "base.device": "cpu",
    "vec.total_agents": 4,
    "vec.num_threads": 1,
    "vec.num_workers": 0,
    "policy.hidden_size": 8,
    "policy.num_layers": 1,
    "train.horizon": 4,
    "train.minibatch_size": 8,
    "train.replay_ratio": 1,
    "train.total_timesteps": 96,
}
SMALL_FLAGS = [f"--{key}={value}" for key, value in SMALL.items()]


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main([str(word) for word in words])
    assert status == 0, f"puffer {' '.join(map(str, words))}: {output.getvalue()}"
    return output.getvalue()


def puffer(*words):
    return json.loads(printed(*words, "--json"))


def fields(value, path=""):
    """The path of every key in a JSON value, such as ".trials[].score"."""
    if isinstance(value, dict):
        return {
            p for key, x in value.items() for p in (f"{path}.{key}", *fields(x, f"{path}.{key}"))
        }
    if isinstance(value, list):
        return {p for x in value for p in fields(x, f"{path}[]")}
    return set()


def parameters(function):
    """[name, kind, default] of each public parameter. The default is None where there is none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_")
    ]


def operator_results(ops):
    """Calls every operator, with every argument by its name."""

    def wave(*shape, phase=0):
        return torch.arange(np.prod(shape)).mul(0.7).add(phase).sin().view(shape)

    def every(period, *shape):
        return torch.arange(np.prod(shape)).view(shape) % period == 1

    def drawn(function, actions, **arguments):
        out = {"actions": actions, "logprobs": torch.empty(3), "value_out": torch.empty(3)}
        offset = torch.tensor([5])
        function(**arguments, **out, value=wave(3), seed=9, offset=offset, first_row=2)
        return *out.values(), offset

    ppo = {
        "newvalue": wave(2, 3),
        "old_logprobs": wave(2, 3, phase=1) - 1.5,
        "advantages": wave(2, 3, phase=2),
        "prio": torch.tensor([0.5, 1.5]),
        "values": wave(2, 3, phase=3),
        "returns": wave(2, 3, phase=4),
    }
    delta = {
        "A_log": wave(2),
        "dt_bias": wave(2, phase=1),
        "q": wave(1, 3, 1, 2, phase=2),
        "k": wave(1, 3, 1, 2, phase=3),
        "v": wave(1, 3, 2, 2, phase=4),
        "a": wave(1, 3, 2, phase=5),
        "b": wave(1, 3, 2, phase=6),
        "scale": 0.5,
    }
    mixed = {"heads": (3,), "log_std": torch.tensor([-0.5])}
    choices, pool = torch.tensor([[0, 2, 0], [2, 2, 0]]), wave(3, 2, 2, 2)
    results = {
        "mingru_gate": ops.mingru_gate(state=wave(2, 2), combined=wave(2, 6), reset=every(2, 2)),
        "mingru_scan": ops.mingru_scan(
            combined=wave(2, 3, 6), state=wave(2, 2), reset=every(4, 2, 3)
        ),
        "log_coeffs_and_values": ops.log_coeffs_and_values(gate=wave(5), hidden=wave(5, phase=2)),
        "fused_scan": ops.fused_scan(
            log_coeffs=wave(1, 3, 2) - 1, log_values=wave(1, 3, 2), state=wave(1, 1, 2) + 1
        ),
        "logcumsumexp": [ops.logcumsumexp(x=wave(1, 3, 2))],
        "rmsnorm": [ops.rmsnorm(x=wave(2, 3), weight=wave(3, phase=1), eps=0.01)],
        "sample_logits": drawn(
            ops.sample_logits, torch.empty(3, dtype=torch.int64), logits=wave(3, 5)
        ),
        "sample_actions": drawn(
            ops.sample_actions,
            torch.empty(3, 2),
            head=wave(3, 4),
            masks=~every(3, 3, 3),
            greedy=False,
            **mixed,
        ),
        "fused_ppo_loss": [
            ops.fused_ppo_loss(
                logits=wave(2, 3, 4),
                actions=choices,
                adv_mean=torch.tensor([0.1]),
                adv_std=torch.tensor([0.9]),
                clip_coef=0.2,
                vf_clip_coef=0.3,
                vf_coef=0.7,
                ent_coef=0.1,
                **ppo,
            )
        ],
        "ppo_loss": ops.ppo_loss(
            head=wave(2, 3, 4),
            actions=torch.stack([choices.float(), wave(2, 3)], -1),
            advantage_moments=torch.tensor([0.1, 0.9]),
            coefficients=torch.tensor([0.2, 0.3, 0.7, 0.1]),
            masks=~every(3, 2, 3, 3),
            valid=~every(5, 2, 3),
            valid_count=torch.tensor([4.0]),
            **mixed,
            **ppo,
        ),
        "advantages": [
            ops.advantages(
                rewards=wave(2, 3),
                values=wave(2, 3, phase=1),
                next_values=wave(2, 3, phase=2),
                ended=every(4, 2, 3),
                gamma=0.9,
                gae_lambda=0.8,
                ratios=wave(2, 3) + 1.1,
                rho_clip=1.5,
                c_clip=1.2,
            )
        ],
        "batch_invariant_logp": [
            ops.batch_invariant_logp(
                logits=wave(3, 5),
                target_ids=torch.tensor([4, -1, 0]),
                ignore_index=-1,
                validate=True,
            )
        ],
        "gated_delta_scan": ops.gated_delta_scan(
            state=wave(1, 2, 2, 2), reset=every(3, 1, 3), **delta
        ),
        "gated_delta_update": [
            ops.gated_delta_update(
                state=pool,
                indices=torch.tensor([2, -1]),
                softplus_beta=2.0,
                softplus_threshold=10.0,
                use_qk_l2norm=False,
                cu_seqlens=torch.tensor([0, 2, 3]),
                **delta,
            ),
            pool,
        ],
    }
    return {name: [x.tolist() for x in tensors] for name, tensors in results.items()}


def tour_steps():
    """Episodes of the version 1 header that end in each way, as a row of numbers for each step."""
    rows = []
    for options in ({"lifetime": 2}, {"lifetime": 2, "sudden": True}, {"lifetime": 50, "pay": -1}):
        env = pt.make(str(RELEASE / "tour/tour.h"), **options)
        env.reset(seed=4)
        while env.agents:
            action = (np.array([1, 2]), np.array([4.5], np.float32))
            seen, *outcomes, infos = env.step(dict.fromkeys(env.agents, action))
            name = list(seen)[-1]
            masks = np.concatenate(infos[name]["action_mask"])
            totals = [sum(outcome.values()) for outcome in outcomes]
            rows.append(
                np.hstack([seen[name], masks, totals, infos[name].get("seat", -1)]).tolist()
            )
        env.close()
    return rows


def command_fields():
    """Runs each quick command in the current folder, and lists the fields of its --json."""
    tour = RELEASE / "tour/tour.h"
    train = ["--seed=1", "--device=cpu", "--engine=ops", "--plain", *SMALL_FLAGS]
    train += ["--vec.max_episode_steps", "5", "--train.learning-rate=0.01"]
    play = ["--episodes=2", "--max-steps=6", "--greedy", "--seed=1", "--device=cpu"]
    search = ["--trials=2", "--leaders=1", "--seeds=1", "--jobs=1", "--episodes=2", "--greedy"]
    search += ["--no-prune", "--max-seconds=600", "--sweep.target=none"]
    search += ["--sweep.train.gamma.min=0.8", "--sweep.train.gamma.max=0.9"]
    results = {
        "--version": puffer("--version"),
        "train": puffer("train", "puffer_breakout", *train, "--run-dir=a", "--env.frameskip=2"),
        "train --resume": puffer("train", "--resume=a", "--train.total_timesteps=128"),
        "train --init": puffer("train", "--config=a/config.ini", "--init=a", "--run-dir=b"),
        "train --env": puffer("train", "--env=gym:CartPole-v1", *train, "--run-dir=c"),
        "eval": puffer("eval", "a", *play, "--engine=ops", "--env=breakout", "--env.frameskip=3"),
        "eval --video": puffer("eval", "a", *play, "--video=a.gif"),
        "plot": puffer("plot", "a", "b", "--metric=entropy", "--x=seconds"),
        "sweep": puffer("sweep", "cartpole", *train, *search, "--run-dir=d"),
        "envs": puffer("envs"),
        "envs GAME": puffer("envs", tour),
        "new": puffer("new", "catch"),
        "check": puffer("check", "gym:CartPole-v1", "--steps=60", "--seed=1", "--env.gravity=5"),
    }
    results["metrics.jsonl"] = json.loads(Path("a/metrics.jsonl").read_text().splitlines()[-1])
    return {name: sorted(fields(result)) for name, result in results.items()}
