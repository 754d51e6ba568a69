"""envs/cartpole.h in Python: the same parameters, random numbers and arithmetic."""

import math

from puffer_train import games

TRACK_END, FALLEN = 2.4, 12 * math.pi / 180
PIXELS_PER_METRE, RAIL = 100, 210


class CartPole(games.Game):
    cart_mass = games.Parameter(1.0, 0.01, 100.0, "kg")
    pole_mass = games.Parameter(0.1, 0.001, 100.0, "kg")
    pole_length = games.Parameter(0.5, 0.01, 10.0, "metres from the hinge to its middle")
    gravity = games.Parameter(9.8, 0.0, 100.0, "m/s²")
    force_mag = games.Parameter(10.0, 0.0, 1000.0, "newtons of a push")
    dt = games.Parameter(0.02, 0.001, 0.2, "seconds a step")
    max_steps = games.Parameter(500, 1, 1_000_000, "the time limit")
    continuous = games.Size(0, 0, 1, "1 pushes by a number from -1 (left) to 1")

    x: float
    speed: float
    angle: float
    spin: float
    steps: int

    def spec(self) -> games.Spec:
        return games.Spec(
            features=4,
            heads=[] if self.continuous else [2],  # left, right
            continuous=self.continuous,
            time_limit=self.max_steps,
            steps_per_second=1 / self.dt,
        )

    def reset(self, random: games.Random) -> None:
        self.x = random.uniform(-0.05, 0.05)
        self.speed = random.uniform(-0.05, 0.05)
        self.angle = random.uniform(-0.05, 0.05)
        self.spin = random.uniform(-0.05, 0.05)

    def step(self, step: games.Step) -> None:
        force = self.force_mag * (step.value() if self.continuous else float(2 * step.choice() - 1))
        sin, cos = math.sin(self.angle), math.cos(self.angle)
        per_mass = 1 / (self.cart_mass + self.pole_mass)
        moment = self.pole_mass * self.pole_length
        push = (force + moment * self.spin * self.spin * sin) * per_mass
        inertia = self.pole_length * (4 / 3 - self.pole_mass * cos * cos * per_mass)
        spin_rate = (self.gravity * sin - cos * push) / inertia
        self.x += self.dt * self.speed
        self.speed += self.dt * (push - moment * spin_rate * cos * per_mass)
        self.angle += self.dt * self.spin
        self.spin += self.dt * spin_rate
        self.steps += 1
        step.reward(1)
        if abs(self.x) > TRACK_END or abs(self.angle) > FALLEN:
            step.end()

    def observe(self, agent: int, features: games.Features) -> None:
        features[0] = self.x
        features[1] = self.speed
        features[2] = self.angle
        features[3] = self.spin

    def report(self, agent: int, report: games.Report) -> None:
        report.add("score", self.steps)

    def draw(self, canvas: games.Canvas) -> None:
        cart, pole = 256 + self.x * PIXELS_PER_METRE, 2 * self.pole_length * PIXELS_PER_METRE
        tip_x, tip_y = cart + pole * math.sin(self.angle), RAIL - 8 - pole * math.cos(self.angle)
        canvas.background(512, 288, 0x101820)
        canvas.line(16, RAIL + 16, 496, RAIL + 16, 3, 0x546E7A)
        canvas.rectangle(cart - 28, RAIL - 14, 56, 28, 0x4DD0E1)
        canvas.line(cart, RAIL - 8, tip_x, tip_y, 9, 0xFFCA45)
        canvas.circle(cart, RAIL - 8, 6, 0xF5F5F5)
        canvas.text(10, 10, 20, 0xF5F5F5, "Step ", self.steps)
