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
from puffer_train.games.language.arrays import Features, Mask, as_cells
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
        new_world = self.game.definition.new_world
        self.state = [World(new_world(), Random(seed, index), []) for index in range(self.count)]
        for world in self.state if hasattr(self.game.definition.cls, "init") else ():
            world.game.init(world.random)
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

    def is_playing(self, agent: int) -> bool:
        return self.state[0].alive[agent]

    def has_metrics(self, agent: int) -> bool:
        return agent in self.metrics

    def take_metrics(self, agents: int | np.ndarray) -> dict[str, np.ndarray]:
        rows = np.arange(len(self.valid))[agents]
        taken = [self.metrics.pop(row) for row in np.ravel(rows).tolist()]
        if any(list(metrics) != list(taken[0]) for metrics in taken):
            raise UsageError(f"`report` in {self.game.file} must add the same names every time.")
        return {x: np.reshape([each[x] for each in taken], np.shape(rows)) for x in taken[0]}

    def _restart(self, world: World) -> None:
        before, world.game, world.steps = world.game, self.game.definition.new_world(), 0
        if "kept" in self.game.definition.state.names:
            world.game.kept = before.kept
        world.alive = [True] * self.game.agents
        world.game.reset(world.random)

    def _advance(self, world: World, rows: slice) -> None:
        spec, actions, acting = self.game.spec, self.actions[rows], world.alive
        if spec.turns:
            actions = actions[[self._mover(world)] * spec.agents]
        choices, units = actions[:, : spec.head_count], actions[:, spec.head_count :]
        low, high = np.float32(spec.action_low), np.float32(spec.action_high)
        values = ((low + high) / 2 + (high - low) / 2 * units).clip(low, high)
        teams = np.diff([0, *spec.team_ends[: spec.team_count]]).tolist()
        step = Step(choices.tolist(), values.tolist(), world.random, teams)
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
        for agent, _ in self._agents(rows, step.respawned) if spec.agents > 1 else ():
            world.alive[agent] = not timed_out
            if hasattr(world.game, "on_respawn") and not timed_out:
                world.game.on_respawn(agent, world.random)

    def _mover(self, world: World) -> int:
        mover = min(max(int(world.game.mover), 0), self.game.agents - 1)
        if any(world.alive) and not (mover == world.game.mover and world.alive[mover]):
            self._record(world, "mover", 0)
        return mover

    def show(self, index: int, ended: list[bool]) -> None:
        """The agents that have just `ended` see their last observation."""
        world, rows, layout = self.state[index], self.rows_of(index), self.game.layout
        acting, spec = world.alive, self.game.spec
        if spec.turns:
            mover = self._mover(world)
            acting = [alive and agent == mover for agent, alive in enumerate(acting)]
        self.features[rows], self.pixels[rows] = 0, 0
        self.masks[rows], self.valid[rows] = True, acting
        seeing = [acts or last for acts, last in zip(acting, ended, strict=True)]
        for agent, row in self._agents(rows, seeing):
            features = Features(spec.features)
            if self.game.definition.has_observe:
                world.game.observe(agent, features)
            with np.errstate(over="ignore"):
                self.features[row, : spec.features] = self._whole(
                    features, spec.features, "observe"
                )
            for feature in np.flatnonzero(~np.isfinite(self.features[row])).tolist():
                unwritten = features[feature] is Features.UNWRITTEN
                self._record(world, "unwritten" if unwritten else "observation", feature)
            if spec.bytes:
                shape = list(spec.grid_sides) if layout.pixels else spec.bytes
                world.game.observe_bytes(agent, cells := as_cells(np.zeros(shape, int).tolist()))
                written = self._whole(np.ravel(cells).tolist(), spec.bytes, "observe_bytes")
                own = self.pixels[row] if layout.pixels else self.features[row, spec.features :]
                own[:] = np.array(written, np.int64) % 256
        for agent, row in self._agents(rows, acting) if layout.masked else ():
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
