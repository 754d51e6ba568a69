"""MinAtar's Asterix: gather gold and dodge enemies on a 10 × 10 grid. Each piece of gold pays 1.

The rules are those of Young and Tian's MinAtar (2019), as Pgx plays them. Gold and enemies cross
eight lanes, one to a lane, ever faster and more often. Touching an enemy ends the game.
"""

from enum import IntEnum

from puffer_train import games

SIDE, CHANNELS = 10, 4
LANES = 8  # every row but the first and the last
LEVEL_STEPS, LAST_LEVEL = 102, 9
CELL = 32  # pixels


class Action(IntEnum):
    STAY = 0
    LEFT = 1
    UP = 2
    RIGHT = 3
    DOWN = 4


class Channel(IntEnum):
    PLAYER = 0
    ENEMY = 1
    TRAIL = 2  # the cell behind an enemy or gold
    GOLD = 3


DX = (0, -1, 0, 1, 0)  # by Action
DY = (0, 0, -1, 0, 1)


def feature(x: int, y: int, channel: int) -> int:
    """The features are rows × columns × channels, flattened."""
    return (y * SIDE + x) * CHANNELS + channel


class Mover(games.Record):
    x: int
    dx: int  # 0 in an empty lane
    gold: bool


class Asterix(games.Game):
    sticky = games.Parameter(0.1, 0.0, 1.0, "chance that the last action is repeated instead")

    x: int = 5  # the player
    y: int = 5
    movers: games.Array[Mover, LANES]  # lane i is row i + 1
    until_spawn: int = 10  # steps
    until_move: int = 5
    steps: int
    action: int
    score: int

    def spec(self) -> games.Spec:
        return games.Spec(SIDE * SIDE * CHANNELS, [len(Action)], low=0, high=1, steps_per_second=10)

    def step(self, step: games.Step) -> None:
        level = min(self.steps // LEVEL_STEPS, LAST_LEVEL)
        if self.until_spawn == 0:
            self.spawn(step.random)
            self.until_spawn = 10 - level

        if not step.random.chance(self.sticky):
            self.action = step.choice()
        self.x = games.clamp(self.x + DX[self.action], 0, SIDE - 1)
        self.y = games.clamp(self.y + DY[self.action], 1, LANES)
        self.touch(step)

        if self.until_move == 0:
            for mover in self.movers:
                mover.x += mover.dx
                if not 0 <= mover.x < SIDE:
                    mover.dx = 0
            self.touch(step)
            self.until_move = 5 - level // 2
        self.until_spawn -= 1
        self.until_move -= 1
        self.steps += 1

    def spawn(self, random: games.Random) -> None:
        """Send gold or an enemy into one of the empty lanes, from either side."""
        empty = 0  # a bit for each lane
        for lane in range(LANES):
            if self.movers[lane].dx == 0:
                empty |= 1 << lane
        if empty:
            mover = self.movers[random.one_of(empty)]
            mover.x, mover.dx = (0, 1) if random.chance(0.5) else (SIDE - 1, -1)
            mover.gold = random.below(3) == 0

    def touch(self, step: games.Step) -> None:
        mover = self.movers[self.y - 1]
        if mover.dx == 0 or mover.x != self.x:
            return
        if mover.gold:
            mover.dx = 0
            self.score += 1
            step.reward(1)
        else:
            step.end()

    def observe(self, agent: int, features: games.Features) -> None:
        features.fill(0)
        features[feature(self.x, self.y, Channel.PLAYER)] = 1
        for lane, mover in enumerate(self.movers):
            if mover.dx == 0:
                continue
            features[feature(mover.x, lane + 1, Channel.GOLD if mover.gold else Channel.ENEMY)] = 1
            if 0 <= mover.x - mover.dx < SIDE:
                features[feature(mover.x - mover.dx, lane + 1, Channel.TRAIL)] = 1

    def report(self, agent: int, report: games.Report) -> None:
        report.add("score", self.score)

    def draw(self, canvas: games.Canvas) -> None:
        canvas.background(SIDE * CELL, SIDE * CELL, 0x101820)
        for lane, mover in enumerate(self.movers):
            x, y = (mover.x + 0.5) * CELL, (lane + 1.5) * CELL
            canvas.line(0, y, SIDE * CELL, y, 1, 0x263238)
            if mover.dx == 0:
                continue
            canvas.line(x, y, x - mover.dx * CELL, y, 6, 0x546E7A)
            if mover.gold:
                canvas.circle(x, y, 11, 0xFFCA45)
            else:
                canvas.rectangle(x - 12, y - 12, 24, 24, 0xEF5350)
        canvas.circle((self.x + 0.5) * CELL, (self.y + 0.5) * CELL, 13, 0x4DD0E1)
        canvas.text(6, 6, 20, 0xF5F5F5, "Score ", self.score)
