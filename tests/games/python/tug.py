"""Two teams of unlike sizes, with mixed and masked actions, whose members drop out and return."""

from puffer_train import games


class Tug(games.Game):
    pullers = games.Size(2, 1, 40, "in the first team; the second has one")

    rope: float
    strength: games.Array[int, pullers + 1]

    def spec(self) -> games.Spec:
        return games.Spec(3, [3], continuous=1, teams=[self.pullers, 1], time_limit=7)

    def reset(self, random: games.Random) -> None:
        self.rope = 0
        self.strength.fill(3)

    def on_respawn(self, agent: int, random: games.Random) -> None:
        self.strength[agent] = 2

    def step(self, step: games.Step) -> None:
        for agent in range(self.pullers + 1):
            if not step.alive(agent):
                if step.random.chance(0.4):
                    step.respawn(agent)
                continue
            pull = step.choice(0, agent) * step.value(0, agent)
            self.rope += 0.25 * pull
            step.reward_team(pull, step.team(agent))
            self.strength[agent] -= step.choice(0, agent)
            if self.strength[agent] <= 0:
                step.remove(agent)

    def observe(self, agent: int, features: games.Features) -> None:
        features[0], features[1], features[2] = self.rope, self.strength[agent], agent

    def mask(self, agent: int, legal: games.Mask) -> None:
        legal[2] = self.strength[agent] > 1
