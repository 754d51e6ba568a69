"""Scripted players of native games, and the means of their first episodes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from puffer_train.backend import graphs
from puffer_train.backend.arrays import tensor
from puffer_train.core.device import Device
from puffer_train.core.environment import EnvOptions
from puffer_train.core.errors import UsageError
from puffer_train.core.schema import TOTALS
from puffer_train.games.environment import ContractEnvironment, NativeEnvironment, open_game

# Gives the (num_agents, action_size) rows of one step.
Player = Callable[[NativeEnvironment, torch.Generator], Tensor]


def open_copyable(game: str, options: EnvOptions) -> NativeEnvironment:
    if not isinstance(environment := open_game(game, options), NativeEnvironment):
        raise UsageError(f"this benchmark copies worlds, and {game} is for the host alone.")
    return environment


def random_player(environment: ContractEnvironment, random: torch.Generator) -> Tensor:
    layout = environment.game.layout
    shape = environment.num_agents, layout.head_size
    draws = torch.rand(shape, generator=random, device=environment.device)
    if layout.masked:
        draws[:, : layout.logits] += tensor(environment.observed.masks)
    *heads, values = draws.split([*layout.heads, layout.continuous], 1)
    return torch.cat([*(head.argmax(1, keepdim=True) for head in heads), 2 * values - 1], 1)


def idle_player(environment: NativeEnvironment, _: torch.Generator) -> Tensor:
    shape = environment.num_agents, environment.game.layout.action_size
    return torch.zeros(shape, device=environment.device)


def breakout_tracker(epsilon: float) -> Player:
    """Moves toward a ball that is over half a step's travel away, or by chance acts at random."""

    def play(environment: NativeEnvironment, random: torch.Generator) -> Tensor:
        p, seen = environment.game.values, tensor(environment.observed.features)
        gap = (seen[:, 2] - seen[:, 0]) * p["width"]
        gap += (p["ball_width"] - seen[:, 9] * p["paddle_width"]) / 2
        slack = p["frameskip"] * p["paddle_speed"] / 120
        draws = torch.rand(len(gap), generator=random, device=gap.device)
        tracking = (gap < -slack) + 2.0 * (gap > slack)
        return torch.where(draws < epsilon, (draws * (3 / epsilon)).floor(), tracking)[:, None]

    return play


def greedy_forager(running_energy: float) -> Player:
    """Heads for the nearest food in view, and otherwise keeps its way, turning now and then.

    With more than `running_energy` (0 to 1) it runs, unless that would take it past the food.
    """

    def play(environment: NativeEnvironment, random: torch.Generator) -> Tensor:
        seen, window = tensor(environment.observed.features), environment.game.values["window"]
        cells = torch.arange(window**2, device=seen.device)
        dx, dy = cells % window - window // 2, cells // window - window // 2
        nearness, nearest = (seen[:, : window**2] * (window - dx.abs() - dy.abs())).max(1)
        dx, dy = dx[nearest], dy[nearest]
        toward = torch.where(dx.abs() > dy.abs(), 2 + 2 * (dx < 0), 1 + 2 * (dy > 0))
        last = seen[:, -6:-1].argmax(1)
        turning = torch.rand(len(seen), generator=random, device=seen.device) < 0.05
        onward = torch.where(turning | (last == 0), last % 4 + 1, last)
        far = (nearness == 0) | (torch.maximum(dx.abs(), dy.abs()) > 1)
        runs = far & (seen[:, -1] > running_energy)
        return torch.stack([torch.where(nearness > 0, toward, onward), runs], 1).float()

    return play


def first_episodes(
    game: str,
    player: Player,
    agents: int,
    device: Device,
    parameters: Mapping[str, Any] | None = None,
    max_steps: int = 200_000,
) -> dict[str, float]:
    """Means over each agent's first episode, so that short episodes are not favoured."""

    def open_worlds(count: int) -> NativeEnvironment:
        env_options = EnvOptions(count, 0, device, parameters or {}, 0, max_steps, episodes=count)
        return open_copyable(game, env_options)

    environment = open_worlds(agents)
    on_gpu, random = device.type == "cuda", torch.Generator()
    if on_gpu:  # a CUDA graph can draw only from the device's own generator
        torch.cuda.init()
        random = torch.cuda.default_generators[device.index]
    random.manual_seed(0)

    def some_steps() -> None:
        for _ in range(50):
            environment.step(player(environment, random))

    sums = torch.zeros_like(tensor(environment.totals)[0])
    while True:
        play = graphs.capture(some_steps, []) if on_gpu else some_steps
        count, totals = environment.num_worlds, tensor(environment.totals)
        while count > environment.num_worlds // 2:
            play()
            environment.raise_fault()
            playing = (totals[:, 0] == 0).view(environment.num_worlds, -1).any(1)
            count = int(playing.sum())
        sums += totals.view(len(playing), -1, len(sums))[~playing].sum((0, 1))
        if not count:
            break
        # The few long games go on alone.
        rest = open_worlds(count * environment.agents_per_world)
        tensor(rest.worlds).copy_(tensor(environment.worlds)[playing])
        tensor(rest.totals).copy_(totals[playing.repeat_interleave(rest.agents_per_world)])
        rest.observe()
        environment = rest
    own = {name: total / n for name, (total, n) in environment.metric_sums(sums.tolist()).items()}
    return dict(zip(TOTALS, (sums / sums[0]).tolist(), strict=False)) | own
