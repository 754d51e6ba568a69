"""Catch the falling ball with the paddle. Change the rules into your own.

The methods are compiled for the CPU and for the GPU. What they may contain is described in
puffer-train's docs/python-games.md. To use `print` or a debugger, run the class as it is:

    env = puffer_train.make("NAME.py:Catch", interpret=True)
"""

from puffer_train import games

CELL = 32  # pixels


class Catch(games.Game):
    # The [env] keys: default, lowest, highest, meaning.
    width = games.Size(9, 2, 32, "columns")  # fixed for a run, so it may be an array's length
    height = games.Parameter(10, 2, 32, "rows")

    # One world's state, which is 0 again at the start of every episode.
    ball_x: int
    ball_y: int
    paddle_x: int

    def spec(self) -> games.Spec:
        """What an agent sees and does: three numbers; and left, stay or right."""
        return games.Spec(features=3, heads=[3], low=-1, high=1, steps_per_second=10)

    def reset(self, random: games.Random) -> None:
        self.ball_x = random.below(self.width)
        self.paddle_x = self.width // 2

    def step(self, step: games.Step) -> None:
        self.paddle_x = games.clamp(self.paddle_x + step.choice() - 1, 0, self.width - 1)
        self.ball_y += 1
        if self.ball_y >= self.height - 1:
            step.reward(1 if self.ball_x == self.paddle_x else -1)
            step.end()

    def observe(self, agent: int, features: games.Features) -> None:
        """Write every feature, every time."""
        features[0] = (self.ball_x - self.paddle_x) / self.width
        features[1] = self.ball_y / self.height
        features[2] = self.paddle_x / self.width

    def report(self, agent: int, report: games.Report) -> None:
        """Optional: metrics of a finished episode, for the dashboard and `puffer eval`."""
        report.add("caught", self.ball_x == self.paddle_x)

    def draw(self, canvas: games.Canvas) -> None:
        """Optional: for --video and --render."""
        canvas.background(self.width * CELL, self.height * CELL, 0x101820)
        canvas.rectangle(self.paddle_x * CELL, (self.height - 0.25) * CELL, CELL, 8, 0x4DD0E1)
        canvas.circle((self.ball_x + 0.5) * CELL, (self.ball_y + 0.4) * CELL, CELL / 3, 0xFFCA45)
