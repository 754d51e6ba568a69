"""All that version 2 of the contract adds, in one game with no point to it."""

from puffer_train import games


class Ledger(games.Record):
    episodes: int = 10
    spawns: games.Array[games.u8, 5]


class Relay(games.Game):
    runners = games.Size(2, 1, 100, "in the first team; the second has one")
    turns = games.Size(0, 0, 1, "1 lets them take turns")
    grid = games.Size(0, 0, 1, "1 makes the bytes a grid")

    kept: Ledger
    mover: int
    energy: games.Array[int, runners + 1]
    last: int

    def spec(self) -> games.Spec:
        seen = {"grid": (2, 3, 2)} if self.grid else {"bytes": 12}
        teams = [self.runners, 1]
        return games.Spec(
            2, [3], teams=teams, turns=self.turns, time_limit=9, byte_high=200, **seen
        )

    def init(self, random: games.Random) -> None:
        self.kept.spawns[4] = random.below(200)

    def reset(self, random: games.Random) -> None:
        self.kept.episodes += 1
        self.mover = random.below(self.runners + 1)
        self.energy.fill(3)

    def on_respawn(self, agent: int, random: games.Random) -> None:
        self.energy[agent] = 2 + random.below(3)
        self.kept.spawns[agent % 4] = (self.kept.spawns[agent % 4] + 1) % 200

    def step(self, step: games.Step) -> None:
        self.last = step.choice()
        for agent in range(self.runners + 1):
            if self.turns and agent != self.mover:
                continue
            if step.alive(agent):
                self.energy[agent] -= step.choice(0, agent)
                step.reward_team(0.25 * step.choice(0, agent), 1 - step.team(agent))
                if self.energy[agent] == 0:
                    step.respawn(agent)
                elif self.energy[agent] < 0:
                    step.remove(agent)
            elif step.random.chance(0.3):
                step.respawn(agent)
        waiting = step.random.below(self.runners + 1)
        for later in range(self.runners + 1):
            if step.alive((waiting + later) % (self.runners + 1)):
                self.mover = (waiting + later) % (self.runners + 1)
                break

    def observe(self, agent: int, features: games.Features) -> None:
        features[0], features[1] = self.energy[agent], agent + 1

    def observe_bytes(self, agent: int, cells: games.Bytes) -> None:
        if self.grid:
            cells[1][2][0], cells[0][1][1] = self.kept.spawns[4], self.kept.episodes % 200
        else:
            cells[10], cells[3] = self.kept.spawns[4], self.kept.episodes % 200

    def mask(self, agent: int, legal: games.Mask) -> None:
        legal[0] = self.last != 0

    def report(self, agent: int, report: games.Report) -> None:
        report.add("energy", self.energy[agent])
