"""Uses all of the contract: parameters of each kind, masks, agents, both kinds of action."""

import enum
import math

from puffer_train import games

MOVES = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))


class Mood(enum.Enum):
    CALM = "calm"
    ANGRY = "angry"


class Player(games.Record):
    at: tuple[int, int]
    mood: Mood
    health: games.u8 = 3
    heading: float


class Arena(games.Game):
    players = games.Size(3, 2, 8, "in a world")
    side = games.Size(5, 3, 9, "cells")
    prize = games.Parameter(0.5, 0.0, 4.0, "for a coin")
    traps = games.Parameter(True, help="whether the floor hurts")
    max_steps = games.Parameter(12, 1, 100, "the time limit")
    floor = games.Table(int, "arena.txt", "1 is a trap")

    team: games.Array[Player, players]
    coins: games.Array[bool, side, side]
    visited: games.i64

    def spec(self) -> games.Spec:
        spec = games.Spec(6, [len(MOVES), 2], continuous=1, action_low=0, action_high=2)
        spec.agents, spec.time_limit = self.players, self.max_steps
        spec.require(self.players <= self.side, "each player needs a column")
        return spec

    def reset(self, random: games.Random) -> None:
        for index, player in enumerate(self.team):
            player.at, player.heading = (index, random.below(self.side)), random.uniform(-1, 1)
        for row in self.coins:
            row[random.one_of(0b111)] = True

    def inside(self, x: int, y: int) -> bool:
        return 0 <= x < self.side and 0 <= y < self.side

    def step(self, step: games.Step) -> None:
        for agent, player in enumerate(self.team):
            if not step.alive(agent):
                continue
            dx, dy = MOVES[step.choice(0, agent)]
            x, y = player.at[0] + dx, player.at[1] + dy
            if self.inside(x, y):
                player.at = x, y
            x, y = player.at
            self.visited |= 1 << (y * self.side + x) % 60
            player.mood = Mood.ANGRY if step.choice(1, agent) else Mood.CALM
            player.heading += step.value(agent=agent) - 1 + 0.1 * step.random.normal()
            if self.coins[y, x]:
                self.coins[y, x] = False
                step.reward(self.prize, agent)
            if self.traps and self.floor[y % self.floor.rows, x % self.floor.columns]:
                player.health -= 1
            if not player.health:
                step.remove(agent)
        if not any(coin for row in self.coins for coin in row):
            step.end()

    def observe(self, agent: int, features: games.Features) -> None:
        player = self.team[agent]
        features[:2] = player.at
        features[2:4] = math.sin(player.heading), math.cos(player.heading)
        features[4] = sum(other.mood is Mood.ANGRY for other in self.team)
        features[-1] = player.health

    def mask(self, agent: int, legal: games.Mask) -> None:
        x, y = self.team[agent].at
        for move, (dx, dy) in enumerate(MOVES):
            legal[move] = self.inside(x + dx, y + dy)

    def report(self, agent: int, report: games.Report) -> None:
        report.add("visited", games.count_bits(self.visited))
        for axis, name in enumerate("xy"):
            report.add(f"last_{name}", self.team[agent].at[axis])

    def draw(self, canvas: games.Canvas) -> None:
        canvas.background(20 * self.side, 20 * self.side, 0x000000)
        for player in self.team:
            color = {"calm": 0x00FF00, "angry": 0xFF0000}[player.mood.value]
            canvas.rectangle(20 * player.at[0], 20 * player.at[1], 20, 20, color)
