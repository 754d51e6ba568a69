"""MinAtar's Breakout: keep a ball in play on a 10 × 10 grid. Each brick pays 1.

The rules are those of Young and Tian's MinAtar (2019), as Pgx plays them. The ball moves
diagonally, a cell a step, and the game ends when it passes the paddle.
"""

from enum import IntEnum

from puffer_train import games

SIDE, CHANNELS = 10, 4
FLOOR = SIDE - 1  # the paddle's row
WALL_TOP, WALL_ROWS = 1, 3
CELL = 32  # pixels
ROW_COLORS = (0xEF5350, 0xFFA726, 0x66BB6A)


class Action(IntEnum):
    STAY = 0
    LEFT = 1
    RIGHT = 2


class Channel(IntEnum):
    PADDLE = 0
    BALL = 1
    TRAIL = 2  # where the ball was a step ago
    BRICK = 3


def feature(x: int, y: int, channel: int) -> int:
    """The features are rows × columns × channels, flattened."""
    return (y * SIDE + x) * CHANNELS + channel


class Breakout(games.Game):
    sticky = games.Parameter(0.1, 0.0, 1.0, "chance that the last action is repeated instead")

    paddle: int = 4
    x: int  # the ball
    y: int = 3
    dx: int
    dy: int = 1
    trail_x: int
    trail_y: int
    wall: int  # a bit for each brick, row after row
    was_in_wall: bool  # the ball met a brick on the last step
    action: int
    score: int

    def spec(self) -> games.Spec:
        return games.Spec(SIDE * SIDE * CHANNELS, [len(Action)], low=0, high=1, steps_per_second=10)

    def reset(self, random: games.Random) -> None:
        self.x, self.dx = (0, 1) if random.chance(0.5) else (SIDE - 1, -1)
        self.trail_x, self.trail_y = self.x, self.y
        self.build_wall()

    def build_wall(self) -> None:
        self.wall = (1 << WALL_ROWS * SIDE) - 1

    def brick(self, x: int, y: int) -> int:
        """Its bit of `wall`, or 0 if the cell has no brick."""
        row = y - WALL_TOP
        return self.wall & (1 << row * SIDE + x) if 0 <= row < WALL_ROWS else 0

    def step(self, step: games.Step) -> None:
        if not step.random.chance(self.sticky):
            self.action = step.choice()
        if self.action == Action.LEFT:
            self.paddle = max(self.paddle - 1, 0)
        elif self.action == Action.RIGHT:
            self.paddle = min(self.paddle + 1, SIDE - 1)

        x, y = self.x + self.dx, self.y + self.dy
        if not 0 <= x < SIDE:
            x, self.dx = self.x, -self.dx
        brick = self.brick(x, y)
        bounces = y < 0
        if brick and not self.was_in_wall:  # straight after one brick, it passes through others
            self.wall ^= brick
            self.score += 1
            step.reward(1)
            bounces = True
        elif y == FLOOR:
            if not self.wall:
                self.build_wall()
            bounces = self.paddle == self.x or self.paddle == x
            if not bounces:
                step.end()
            elif self.paddle != self.x:  # off the paddle's corner, it goes back the way it came
                self.dx = -self.dx
        if bounces:
            y, self.dy = self.y, -self.dy
        self.was_in_wall = brick != 0
        self.trail_x, self.trail_y = self.x, self.y
        self.x, self.y = x, y

    def observe(self, agent: int, features: games.Features) -> None:
        features.fill(0)
        features[feature(self.paddle, FLOOR, Channel.PADDLE)] = 1
        features[feature(self.x, self.y, Channel.BALL)] = 1
        features[feature(self.trail_x, self.trail_y, Channel.TRAIL)] = 1
        for y in range(WALL_TOP, WALL_TOP + WALL_ROWS):
            for x in range(SIDE):
                features[feature(x, y, Channel.BRICK)] = self.brick(x, y) != 0

    def report(self, agent: int, report: games.Report) -> None:
        report.add("score", self.score)

    def draw(self, canvas: games.Canvas) -> None:
        canvas.background(SIDE * CELL, SIDE * CELL, 0x101820)
        for row in range(WALL_ROWS):
            y = WALL_TOP + row
            for x in range(SIDE):
                if self.brick(x, y):
                    canvas.rectangle(x * CELL + 2, y * CELL + 2, 28, 28, ROW_COLORS[row])
        canvas.rectangle(self.paddle * CELL, FLOOR * CELL, CELL, 12, 0x4DD0E1)
        canvas.circle((self.trail_x + 0.5) * CELL, (self.trail_y + 0.5) * CELL, 6, 0x546E7A)
        canvas.circle((self.x + 0.5) * CELL, (self.y + 0.5) * CELL, 10, 0xF5F5F5)
        canvas.text(6, 6, 20, 0xF5F5F5, "Score ", self.score)
