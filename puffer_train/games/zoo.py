"""A native game with several agents as a PettingZoo environment."""

import copy
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from puffer_train.core.errors import UsageError
from puffer_train.games.session import Session

ByAgent = dict[str, Any]


class ParallelGame(ParallelEnv):
    def __init__(self, session: Session) -> None:
        self._session, self._worlds = session, session.worlds
        self.metadata, self.render_mode = session.metadata, session.render_mode
        self._rows = {f"agent_{row}": row for row in range(session.game.agents)}
        self.possible_agents = list(self._rows)
        self.agents: list[str] = []
        spaces = session.game.spaces
        # Each agent has spaces of its own, so that they can be seeded apart.
        self.observation_spaces = {a: copy.deepcopy(spaces.observation_space) for a in self._rows}
        self.action_spaces = {a: copy.deepcopy(spaces.action_space) for a in self._rows}

    def observation_space(self, agent: str) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        self._session.reset(seed)
        self.agents = list(self.possible_agents)
        return self._observations(), self._infos()

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        worlds = self._worlds
        if not self.agents:
            raise UsageError(f"call reset() on {worlds.game.name}: no episode is under way.")
        for agent in self.agents:
            if agent not in actions:
                raise UsageError(f"{agent} is still playing, and was given no action.")
            row = self._rows[agent]
            self._session.choose(actions[agent], slice(row, row + 1))
        self._session.step()
        rewards, terminated, truncated = (
            {agent: array[self._rows[agent]].item() for agent in self.agents}
            for array in (worlds.rewards, worlds.terminated, worlds.truncated)
        )
        result = self._observations(), rewards, terminated, truncated, self._infos()
        self.agents = [agent for agent in self.agents if worlds.valid[self._rows[agent]]]
        return result

    def render(self) -> np.ndarray | None:
        return self._session.render()

    def close(self) -> None:
        self._session.close()

    def _observations(self) -> ByAgent:
        return {agent: self._worlds.features[self._rows[agent]].copy() for agent in self.agents}

    def _infos(self) -> ByAgent:
        return {agent: self._session.info(self._rows[agent]) for agent in self.agents}
