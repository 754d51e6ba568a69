"""PettingZoo environments that several folders of tests play."""

import pettingzoo
from gymnasium import spaces
from python_envs import NUMBER, number


class SameSpaces:
    metadata = {"name": "test"}
    render_mode = None

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return spaces.Discrete(2)


class Relay(SameSpaces, pettingzoo.ParallelEnv):
    """`early` dies at time 2, `late` joins at 3, and time runs out at 5."""

    possible_agents = ["steady", "early", "late"]

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["steady", "early"]
        return {agent: number(0) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        present = self.agents + ["late"] * (self.time == 3)
        dead = {agent: agent == "early" and self.time == 2 for agent in present}
        self.agents = [agent for agent in present if not dead[agent] and self.time < 5]
        each = lambda value: dict.fromkeys(present, value)  # noqa: E731
        return (
            each(number(self.time)),
            each(1),
            dead,
            each(self.time == 5),
            each({"time": self.time}),
        )
