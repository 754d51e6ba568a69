"""MinAtar's Space Invaders: shoot down waves of aliens on a 10 × 10 grid. Each alien pays 1.

The rules are those of Young and Tian's MinAtar (2019), as Pgx plays them. The aliens march from
side to side and down, faster when few are left and with each wave. The game ends when a bomb or an
alien reaches the cannon, or when aliens on the ground reach a side.
"""

from enum import IntEnum

from puffer_train import games

SIDE, CHANNELS = 10, 6
GROUND = SIDE - 1  # the cannon's row
RANKS, FULL_RANK = 4, 0b0011111100
RELOAD_STEPS, BOMB_STEPS = 5, 10
SLOWEST_MARCH, FASTEST_MARCH = 12, 6  # steps between a full wave's moves
CELL = 32  # pixels


class Action(IntEnum):
    STAY = 0
    LEFT = 1
    RIGHT = 2
    FIRE = 3


class Channel(IntEnum):
    CANNON = 0
    ALIEN = 1
    GOING_LEFT = 2  # the aliens again, in one of these two
    GOING_RIGHT = 3
    SHOT = 4
    BOMB = 5


def feature(x: int, y: int, channel: int) -> int:
    """The features are rows × columns × channels, flattened."""
    return (y * SIDE + x) * CHANNELS + channel


class Missile(games.Record):
    flying: bool
    x: int
    y: int

    def fly(self, dy: int) -> None:
        self.y += dy
        self.flying = self.flying and 0 <= self.y < SIDE


class SpaceInvaders(games.Game):
    sticky = games.Parameter(0.1, 0.0, 1.0, "chance that the last action is repeated instead")

    cannon: int = 5
    ranks: games.Array[int, RANKS]  # bit x is set where column x has an alien
    top: int  # the row of the first rank
    going_left: bool = True
    shots: games.Array[Missile, 2]  # a shot has left the grid before the next but one is fired
    bomb: Missile
    march_steps: int = SLOWEST_MARCH
    until_march: int = SLOWEST_MARCH  # steps
    until_bomb: int = BOMB_STEPS
    until_loaded: int
    action: int
    score: int

    def spec(self) -> games.Spec:
        return games.Spec(SIDE * SIDE * CHANNELS, [len(Action)], low=0, high=1, steps_per_second=10)

    def reset(self, random: games.Random) -> None:
        self.ranks.fill(FULL_RANK)

    def row_of(self, rank: int) -> int:
        return (self.top + rank) % SIDE  # as a game ends, aliens may step off the ground

    def aliens_in(self, y: int) -> int:
        """A bit for each column."""
        aliens = 0
        for rank in range(RANKS):
            if self.top + rank == y:
                aliens = self.ranks[rank]
        return aliens

    def columns(self) -> int:
        """A bit for each that holds an alien."""
        return self.ranks[0] | self.ranks[1] | self.ranks[2] | self.ranks[3]

    def step(self, step: games.Step) -> None:
        if not step.random.chance(self.sticky):
            self.action = step.choice()
        if self.action == Action.LEFT:
            self.cannon = max(self.cannon - 1, 0)
        elif self.action == Action.RIGHT:
            self.cannon = min(self.cannon + 1, SIDE - 1)
        elif self.action == Action.FIRE and self.until_loaded == 0:
            self.shots[1] = self.shots[0].copy()
            self.shots[0] = Missile(True, self.cannon, GROUND)
            self.until_loaded = RELOAD_STEPS

        for shot in self.shots:
            shot.fly(-1)
        self.bomb.fly(1)
        bombed = self.bomb.flying and self.bomb.x == self.cannon and self.bomb.y == GROUND
        if bombed or self.is_overrun():
            step.end()
        if self.until_march == 0:
            self.march(step)
        if self.until_bomb == 0:
            self.drop_bomb()
        for shot in self.shots:
            self.strike(shot, step)

        self.until_loaded = max(self.until_loaded - 1, 0)
        self.until_march -= 1
        self.until_bomb -= 1
        if not self.columns():
            self.ranks.fill(FULL_RANK)
            self.top = 0
            self.march_steps = max(self.march_steps - 1, FASTEST_MARCH)

    def is_overrun(self) -> bool:
        return self.aliens_in(GROUND) >> self.cannon & 1 == 1

    def march(self, step: games.Step) -> None:
        """A cell to the side, or at the edge a cell down."""
        edge = 0 if self.going_left else SIDE - 1
        turning = self.columns() >> edge & 1
        if turning:
            if self.aliens_in(GROUND):
                step.end()
            self.top += 1
            self.going_left = not self.going_left
        aliens = 0
        for rank in range(RANKS):
            aliens += games.count_bits(self.ranks[rank])
            if not turning:
                row = self.ranks[rank]
                self.ranks[rank] = row >> 1 if self.going_left else row << 1
        self.until_march = min(aliens, self.march_steps)
        if self.is_overrun():
            step.end()

    def drop_bomb(self) -> None:
        """From the lowest alien of the column nearest to the cannon; of two, the left one."""
        columns, x = self.columns(), -SIDE
        for column in range(SIDE):
            if columns >> column & 1 and abs(column - self.cannon) < abs(x - self.cannon):
                x = column
        y = 0
        for rank in range(RANKS):
            if self.ranks[rank] >> x & 1:
                y = max(y, self.row_of(rank))
        self.bomb = Missile(True, x, y)
        self.until_bomb = BOMB_STEPS

    def strike(self, shot: Missile, step: games.Step) -> None:
        for rank in range(RANKS):
            if shot.flying and shot.y == self.row_of(rank) and self.ranks[rank] >> shot.x & 1:
                self.ranks[rank] ^= 1 << shot.x
                shot.flying = False
                self.score += 1
                step.reward(1)

    def observe(self, agent: int, features: games.Features) -> None:
        features.fill(0)
        features[feature(self.cannon, GROUND, Channel.CANNON)] = 1
        going = Channel.GOING_LEFT if self.going_left else Channel.GOING_RIGHT
        for rank in range(RANKS):
            y = self.row_of(rank)
            for x in range(SIDE):
                if self.ranks[rank] >> x & 1:
                    features[feature(x, y, Channel.ALIEN)] = 1
                    features[feature(x, y, going)] = 1
        for shot in self.shots:
            if shot.flying:
                features[feature(shot.x, shot.y, Channel.SHOT)] = 1
        if self.bomb.flying:
            features[feature(self.bomb.x, self.bomb.y, Channel.BOMB)] = 1

    def report(self, agent: int, report: games.Report) -> None:
        report.add("score", self.score)

    def draw(self, canvas: games.Canvas) -> None:
        canvas.background(SIDE * CELL, SIDE * CELL, 0x101820)
        for rank in range(RANKS):
            top = self.row_of(rank) * CELL
            for x in range(SIDE):
                if self.ranks[rank] >> x & 1:
                    canvas.rectangle(x * CELL + 4, top + 6, 24, 20, 0x66BB6A)
                    canvas.circle(x * CELL + (11 if self.going_left else 21), top + 14, 4, 0x101820)
        for shot in self.shots:
            if shot.flying:
                canvas.rectangle(shot.x * CELL + 14, shot.y * CELL + 6, 4, 20, 0xF5F5F5)
        if self.bomb.flying:
            canvas.circle((self.bomb.x + 0.5) * CELL, (self.bomb.y + 0.5) * CELL, 7, 0xEF5350)
        canvas.rectangle(self.cannon * CELL + 2, GROUND * CELL + 16, 28, 14, 0x4DD0E1)
        canvas.rectangle(self.cannon * CELL + 13, GROUND * CELL + 4, 6, 12, 0x4DD0E1)
        canvas.number(SIDE * CELL - 20, 14, 18, 0xF5F5F5, self.score)
