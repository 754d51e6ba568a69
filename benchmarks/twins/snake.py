"""envs/snake.h in Python: the same parameters, random numbers and arithmetic."""

from puffer_train import games

MAX_SIZE, FIRST_LENGTH = 16, 3


class Snake(games.Game):
    size = games.Size(10, 5, MAX_SIZE, "cells along a side")
    window = games.Size(9, 3, 31, "cells along a side of the view around the head; odd")
    patience = games.Parameter(200, 1, 60_000, "steps that the snake lasts without food")
    max_steps = games.Parameter(10_000, 1, 60_000, "the time limit")

    # The `clock` at which the head last entered each cell. The latest `length` are the snake.
    entered: games.Array[games.u16, MAX_SIZE, MAX_SIZE]
    clock: int = FIRST_LENGTH
    length: int = FIRST_LENGTH
    hunger: int
    x: int  # the head and its heading
    y: int
    dx: int = 1
    dy: int
    food_x: int
    food_y: int

    def spec(self) -> games.Spec:
        spec = games.Spec(self.window**2 + 12, [3], low=-1, high=1)  # straight on, left, right
        spec.time_limit, spec.steps_per_second = self.max_steps, 15
        spec.require(self.window % 2, "window must be odd")
        return spec

    def reset(self, random: games.Random) -> None:
        self.x = self.y = self.size // 2
        for _ in range(random.below(4)):
            self.turn(1)
        for i in range(FIRST_LENGTH):
            self.entered[self.y - i * self.dy, self.x - i * self.dx] = self.clock - i
        self.place_food(random)

    def step(self, step: games.Step) -> None:
        if step.choice():
            self.turn(-1 if step.choice() == 1 else 1)
        x, y = self.x + self.dx, self.y + self.dy
        if not self.inside(x, y) or self.stay(x, y) > 1:  # the tail leaves as the head arrives
            self.die(step)
            return
        self.x, self.y = x, y
        self.clock += 1
        self.entered[y, x] = self.clock
        if x != self.food_x or y != self.food_y:
            self.hunger += 1
            if self.hunger >= self.patience:
                self.die(step)
            return
        self.length += 1
        self.hunger = 0
        step.reward(1)
        if self.length == self.size * self.size:
            step.end()
        else:
            self.place_food(step.random)

    def observe(self, agent: int, features: games.Features) -> None:
        reach, dx, dy = self.window // 2, self.dx, self.dy
        per_stay, per_side = 0.5 / (self.length + 1), 1 / self.size
        for i in range(self.window):
            for j in range(self.window):
                ahead, right = reach - i, j - reach
                x, y = self.x + ahead * dx - right * dy, self.y + ahead * dy + right * dx
                steps = self.stay(x % MAX_SIZE, y % MAX_SIZE)
                body = 0.5 + steps * per_stay if steps > 0 else 0.0
                features[i * self.window + j] = body if self.inside(x, y) else 1.0
        rest = self.window * self.window
        ahead = (self.food_x - self.x) * dx + (self.food_y - self.y) * dy
        right = (self.food_y - self.y) * dx - (self.food_x - self.x) * dy
        features[rest] = ahead * per_side  # the food
        features[rest + 1] = right * per_side
        features[rest + 2] = ahead > 0
        features[rest + 3] = ahead < 0
        features[rest + 4] = right > 0
        features[rest + 5] = right < 0
        from_x, from_y = 2 * self.x + 1 - self.size, 2 * self.y + 1 - self.size
        features[rest + 6] = (from_x * dx + from_y * dy) * per_side  # the head, from the centre
        features[rest + 7] = (from_y * dx - from_x * dy) * per_side
        features[rest + 8] = self.length / (self.size * self.size)
        features[rest + 9] = min(self.hunger / self.patience, 1.0)
        features[rest + 10] = dx
        features[rest + 11] = dy

    def report(self, agent: int, report: games.Report) -> None:
        report.add("length", self.length)

    def draw(self, canvas: games.Canvas) -> None:
        side = 360 // self.size
        canvas.background(side * self.size, side * self.size, 0x101820)
        canvas.circle((self.food_x + 0.5) * side, (self.food_y + 0.5) * side, 0.3 * side, 0xEF5350)
        for y in range(self.size):
            for x in range(self.size):
                steps = self.stay(x, y)
                if steps <= 0:
                    continue
                left, top, body = x * side + 4, y * side + 4, side - 8
                if self.is_next_to(steps, x + 1, y):
                    canvas.rectangle(left, top, side, body, 0x66BB6A)
                if self.is_next_to(steps, x, y + 1):
                    canvas.rectangle(left, top, body, side, 0x66BB6A)
                color = 0xFFCA45 if steps == self.length else 0x66BB6A
                canvas.rectangle(left, top, body, body, color)

    def inside(self, x: int, y: int) -> bool:
        return 0 <= x < self.size and 0 <= y < self.size

    def stay(self, x: int, y: int) -> int:
        """Steps until the body leaves a cell, unless it grows: 1 at the tail, 0 or less if free."""
        return self.entered[y, x] + self.length - self.clock

    def is_next_to(self, steps: int, x: int, y: int) -> bool:
        """Whether a cell holds the part of the body before or after one that stays `steps`."""
        return self.inside(x, y) and self.stay(x, y) > 0 and abs(self.stay(x, y) - steps) == 1

    def turn(self, way: int) -> None:
        """1 is to the right."""
        self.dx, self.dy = -way * self.dy, way * self.dx

    def die(self, step: games.Step) -> None:
        step.reward(-1)
        step.end()

    def place_food(self, random: games.Random) -> None:
        while True:
            self.food_x, self.food_y = random.below(self.size), random.below(self.size)
            if self.stay(self.food_x, self.food_y) <= 0:
                return
