"""Rollouts played by a policy whose values spell out what it saw and what it remembered."""

from contextlib import contextmanager

import torch

from puffer_train.backend import arrays
from puffer_train.collect.choice import make_collector
from puffer_train.core.device import Device
from puffer_train.core.environment import EnvOptions
from puffer_train.core.schema import TOTALS
from puffer_train.engines.base import ActingEngine, RngKey
from puffer_train.environments import open_environment


class ScriptedEngine(ActingEngine):
    """Its state counts its steps. Its value is the first feature + 100 × the steps before."""

    name = "scripted"
    capturable = True

    def __init__(self, layout):
        self.layout = layout

    def act(self, observed, hidden, rng, out):
        self.value(observed, hidden, out.values)
        observed, hidden, out = observed.tensors(), hidden.tensors(), out.tensors()
        hidden.state.masked_fill_(hidden.resets[:, None], 0).add_(1)
        out.actions.fill_(0)
        if self.layout.masked:
            out.actions[:, 0] = observed.masks.byte().argmax(1)
        elif self.layout.heads:
            agents = rng.first_agent + torch.arange(len(out.values), device=out.values.device)
            out.actions[:, 0] = (agents + arrays.tensor(rng.step)) % self.layout.heads[0]
        arrays.advance(rng.step, 1)

    def value(self, observed, hidden, out):
        observed, hidden, out = observed.tensors(), hidden.tensors(), arrays.tensor(out)
        out.copy_(observed.features[:, 0] + 100 * hidden.state[:, 0].masked_fill(hidden.resets, 0))


@contextmanager
def playing(source, agents=None, horizon=7, parameters=None, device="cpu", **options):
    """Gives the environment and its collector."""
    agents, device = agents or getattr(source, "num_envs", 1), Device(device)
    options = {"seed": 0, "num_workers": 0, **options}
    env_options = EnvOptions(agents, device=device, parameters=parameters or {}, **options)
    environment = open_environment(source, env_options)
    try:
        engine = ScriptedEngine(environment.spaces.layout)
        rng = RngKey(0, arrays.full((1,), "int64", device), env_options.first_agent)
        state = arrays.full((environment.num_agents, 1), "float32", device)
        yield environment, make_collector(environment, engine, rng, state, horizon)
    finally:
        environment.close()


def play(source, *args, **options):
    """One rollout as tensors, and the means over its finished episodes."""
    with playing(source, *args, **options) as (environment, collector):
        return collector.collect().tensors(), means(environment)


def means(environment):
    episodes, *sums = totals = arrays.on_host(environment.totals).sum(0).tolist()
    ours = {name: total / max(episodes, 1) for name, total in zip(TOTALS[1:], sums, strict=False)}
    own = {name: total / n for name, (total, n) in environment.metric_sums(totals).items() if n}
    return {"episodes": episodes} | ours | own
