"""A native game with several agents as a PettingZoo environment."""

import copy
from typing import Any

import numpy as np
from pettingzoo import AECEnv, ParallelEnv

from puffer_train.core.errors import UsageError
from puffer_train.games.session import Session
from puffer_train.games.spec import team_seats

ByAgent = dict[str, Any]


class _Seats:
    """An agent that respawns at once stays among `agents`, and its info says `respawned`."""

    def __init__(self, session: Session) -> None:
        self._session, self._worlds = session, session.worlds
        self.metadata, self.render_mode = session.metadata, session.render_mode
        self.labelled_frame = session.labelled_frame
        self._rows = {f"agent_{row}": row for row in range(session.game.agents)}
        self.possible_agents = list(self._rows)
        spec = session.game.spec
        self.team_seats = team_seats(spec)
        self.teams = [[self.possible_agents[x] for x in own] for own in self.team_seats.values()]
        self.agents: list[str] = []
        spaces = session.game.spaces
        # Each agent has spaces of its own, so that they can be seeded apart.
        self.observation_spaces = {a: copy.deepcopy(spaces.observation_space) for a in self._rows}
        self.action_spaces = {a: copy.deepcopy(spaces.action_space) for a in self._rows}

    def observation_space(self, agent: str) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]

    def render(self) -> np.ndarray | None:
        return self._session.render()

    def close(self) -> None:
        self._session.close()

    def _require_episode(self) -> None:
        if not self.agents:
            raise UsageError(f"call reset() on {self._worlds.game.name}: no episode is under way.")

    def _playing(self) -> list[str]:
        return [agent for agent, row in self._rows.items() if self._worlds.is_playing(row)]

    def _outcome(self, agents: list[str]) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent]:
        """Rewards, terminations, truncations and infos."""
        worlds, rows = self._worlds, {agent: self._rows[agent] for agent in agents}
        rewards, terminated, truncated = (
            {agent: array[row].item() for agent, row in rows.items()}
            for array in (worlds.rewards, worlds.terminated, worlds.truncated)
        )
        infos = self._infos(agents)
        for agent in (x for x in agents if terminated[x] and worlds.is_playing(rows[x])):
            terminated[agent], infos[agent]["respawned"] = False, True
        return rewards, terminated, truncated, infos

    def _infos(self, agents: list[str]) -> ByAgent:
        return {agent: self._session.info(self._rows[agent]) for agent in agents}


class ParallelGame(_Seats, ParallelEnv):
    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        self._session.reset(seed)
        self.agents = list(self.possible_agents)
        return self._observations(self.agents), self._infos(self.agents)

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        self._require_episode()
        for agent in self.agents:
            if agent not in actions:
                raise UsageError(f"{agent} is still playing, and was given no action.")
            row = self._rows[agent]
            self._session.choose(actions[agent], slice(row, row + 1))
        self._session.step()
        before, self.agents = self.agents, self._playing()
        told = list(dict.fromkeys(before + self.agents))
        return self._observations(told), *self._outcome(told)

    def _observations(self, agents: list[str]) -> ByAgent:
        return {agent: self._worlds.observation(self._rows[agent]) for agent in agents}


class TurnGame(_Seats, AECEnv):
    """An agent sees zeros while it waits."""

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self._session.reset(seed)
        self.agents = agents = list(self.possible_agents)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(agents, False) for _ in range(2))
        self.infos, self._skip_agent_selection = self._infos(agents), None
        self._select_mover()

    def observe(self, agent: str) -> Any:
        return self._worlds.observation(self._rows[agent])

    def step(self, action: Any) -> None:
        self._require_episode()
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        self._session.choose(action, slice(self._rows[mover], self._rows[mover] + 1))
        self._session.step()
        self.agents = list(dict.fromkeys(self.agents + self._playing()))
        self.rewards, self.terminations, self.truncations, self.infos = self._outcome(self.agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0) | self._cumulative_rewards
        self._cumulative_rewards[mover] = 0.0
        self._accumulate_rewards()
        self._select_mover()
        self._deads_step_first()

    def _select_mover(self) -> None:
        self.agent_selection = self.possible_agents[int(self._worlds.valid.argmax())]
