from puffer_train import games


class Catch(games.Game):
    width = games.Size(7, 3, 32, "columns")
    prize = games.Parameter(1.0, 0.0, 10.0, "for a catch")

    ball: int
    height: int
    paddle: int

    def spec(self) -> games.Spec:
        return games.Spec(features=3, heads=[3])

    def reset(self, random: games.Random) -> None:
        self.ball, self.height = random.below(self.width), self.width

    def step(self, step: games.Step) -> None:
        self.paddle = min(max(self.paddle + step.choice() - 1, 0), self.width - 1)
        self.height -= 1
        if self.height == 0:
            step.reward(self.prize if self.paddle == self.ball else 0.0)
            step.end()

    def observe(self, agent: int, features: games.Features) -> None:
        features[0] = (self.ball - self.paddle) / self.width
        features[1] = self.paddle / self.width
        features[2] = self.height / self.width
