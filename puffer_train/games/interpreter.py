"""A game in Python, played by Python: the twin of csrc/game/runner.h."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.games import interface as c
from puffer_train.games.game import PlayableGame
from puffer_train.games.keys import single
from puffer_train.games.language.arrays import Features, Mask
from puffer_train.games.language.contract import Random, Report, Step
from puffer_train.games.language.definition import GameDefinition
from puffer_train.games.worlds import WorldRows


class InterpretedGame(PlayableGame):
    def __init__(self, definition: GameDefinition) -> None:
        self.definition, self.name, self.file = definition, definition.name, definition.file
        self._describe(definition.spec, definition.masked, definition.drawn)

    def frame(self, world: "World") -> np.ndarray:
        return self.definition.picture(world.game)


@dataclass
class World:
    game: Any
    random: Random
    alive: list[bool]
    age: int = 0
    steps: int = 0


class InterpretedWorlds(WorldRows):
    """As `Worlds`, with the same random numbers. An exception of the game's is passed on."""

    game: InterpretedGame

    def __init__(
        self, game: InterpretedGame, count: int, max_episode_steps: int | None = None
    ) -> None:
        super().__init__(game, count)
        self.state: list[World] = []
        limits = (game.spec.time_limit, max_episode_steps)
        self._time_limit = min((limit for limit in limits if limit), default=math.inf)
        self.metrics: dict[int, dict[str, float]] = {}  # by row, until they are taken

    def start(self, seed: int) -> None:
        self.state = [World(None, Random(seed, index), []) for index in range(self.count)]
        self.fault[:] = c.NO_FAULT
        self.restart()

    def restart(self) -> None:
        self.metrics.clear()
        for world in self.state:
            self._restart(world)
        self.observe()

    def step(self) -> None:
        for index in range(self.count):
            self.step_world(index)

    def step_world(self, index: int) -> None:
        world, rows = self.state[index], self.rows_of(index)
        self.rewards[rows], self.terminated[rows], self.truncated[rows] = 0, False, False
        if any(world.alive):
            self._advance(world, rows)
        else:
            self._restart(world)
        self.show(index, (self.terminated[rows] | self.truncated[rows]).tolist())

    def observe(self) -> None:
        for index in range(self.count):
            self.show(index, [False] * self.game.agents)

    def rows_of(self, index: int) -> slice:
        return slice(index * self.game.agents, (index + 1) * self.game.agents)

    def has_metrics(self, agent: int) -> bool:
        return agent in self.metrics

    def take_metrics(self, agents: int | np.ndarray) -> dict[str, np.ndarray]:
        rows = np.arange(len(self.valid))[agents]
        taken = [self.metrics.pop(row) for row in np.ravel(rows).tolist()]
        if any(list(metrics) != list(taken[0]) for metrics in taken):
            raise UsageError(f"`report` in {self.game.file} must add the same names every time.")
        return {x: np.reshape([each[x] for each in taken], np.shape(rows)) for x in taken[0]}

    def _restart(self, world: World) -> None:
        world.game, world.steps = self.game.definition.new_world(), 0
        world.alive = [True] * self.game.agents
        world.game.reset(world.random)

    def _advance(self, world: World, rows: slice) -> None:
        spec, actions, acting = self.game.spec, self.actions[rows], world.alive
        choices, units = actions[:, : spec.head_count], actions[:, spec.head_count :]
        low, high = np.float32(spec.action_low), np.float32(spec.action_high)
        values = ((low + high) / 2 + (high - low) / 2 * units).clip(low, high)
        step = Step(choices.tolist(), values.tolist(), world.random)
        for agent in range(spec.agents):
            if not acting[agent]:
                step.remove(agent)
        world.game.step(step)
        world.age, world.steps = world.age + 1, world.steps + 1
        timed_out = world.steps >= self._time_limit
        world.alive = [step.alive(agent) and not timed_out for agent in range(spec.agents)]
        for agent, row in self._agents(rows, acting):
            reward = single(step.rewards[agent])
            if math.isfinite(reward):
                self.rewards[row] = reward
            else:
                self._record(world, "reward", 0)
            self.terminated[row] = not step.alive(agent)
            self.truncated[row] = timed_out and step.alive(agent)
            if not world.alive[agent]:
                report = Report()
                if hasattr(world.game, "report"):
                    world.game.report(agent, report)
                self.metrics[row] = report.metrics

    def show(self, index: int, ended: list[bool]) -> None:
        """The agents that have just `ended` see their last observation."""
        world, rows, layout = self.state[index], self.rows_of(index), self.game.layout
        self.features[rows], self.masks[rows], self.valid[rows] = 0, True, world.alive
        seeing = [alive or last for alive, last in zip(world.alive, ended, strict=True)]
        for agent, row in self._agents(rows, seeing):
            world.game.observe(agent, features := Features(layout.features))
            with np.errstate(over="ignore"):
                self.features[row] = self._whole(features, layout.features, "observe")
            for feature in np.flatnonzero(~np.isfinite(self.features[row])).tolist():
                unwritten = features[feature] is Features.UNWRITTEN
                self._record(world, "unwritten" if unwritten else "observation", feature)
        for agent, row in self._agents(rows, world.alive) if layout.masked else ():
            world.game.mask(agent, legal := Mask(layout.logits))
            self.masks[row] = self._whole(legal, layout.logits, "mask")
            for head, flags in enumerate(np.split(self.masks[row], np.cumsum(layout.heads)[:-1])):
                if not flags.any():
                    self._record(world, "mask", head)
                    flags[0] = True

    def _whole(self, row: list[Any], length: int, method: str) -> list[Any]:
        if len(row) != length:
            raise UsageError(
                f"`{method}` in {self.game.file} makes its {length} elements {len(row)}. Set each "
                "by its index, or give a slice as many as it has."
            )
        return row

    @staticmethod
    def _agents(rows: slice, chosen: list[bool]) -> Iterator[tuple[int, int]]:
        return ((agent, rows.start + agent) for agent, flag in enumerate(chosen) if flag)

    def _record(self, world: World, kind: str, index: int) -> None:
        self.fault[0] = min(self.fault[0], c.fault_word(world.age, kind, index))
