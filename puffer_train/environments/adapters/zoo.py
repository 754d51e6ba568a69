"""PettingZoo's parallel and turn-based environments. Each possible agent has a row of its own."""

from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import SpaceError, Spaces
from puffer_train.environments.adapters.base import (
    MASK_METHOD,
    Adapter,
    as_reward,
    checked_reset,
    checked_step,
    mask_in,
)
from puffer_train.environments.buffers import TERMINATED, TRUNCATED
from puffer_train.environments.wrappers import find_attribute


class _ZooAdapter(Adapter):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        names = getattr(env, "possible_agents", None)
        if not names:
            raise UsageError(
                "the environment needs `possible_agents`: a list of all who may ever take part."
            )
        self._row_of = {agent: row for row, agent in enumerate(names)}
        self.agents = len(names)
        method = find_attribute(env, MASK_METHOD)
        self._mask_method = method if callable(method) else None

    def own_spaces(self) -> tuple[Any, Any]:
        first, *others = self._row_of
        observations, actions = self.env.observation_space, self.env.action_space
        shared = Spaces.from_gymnasium(observations(first), actions(first))
        for agent in others:
            own = Spaces.from_gymnasium(observations(agent), actions(agent))
            if not shared.fits(own) or actions(agent) != actions(first):
                raise UsageError(
                    f"all agents share one policy, but {first} has {shared} and {agent} has {own}. "
                    "Pad them to the same spaces, as SuperSuit's pad_observations_v0 and "
                    "pad_action_space_v0 do."
                )
        return observations(first), actions(first)

    def _require_agents(self) -> None:
        if not self.env.agents:
            raise SpaceError("`agents` is empty after reset()")


class ParallelAdapter(_ZooAdapter):
    kind = "PettingZoo ParallelEnv"

    def reset(self, seed: int | None) -> None:
        self._first = _, infos = checked_reset(self.env.reset(seed=seed))
        self._require_agents()
        self.has_masks = self._mask_method is not None or any(
            mask_in(info) is not None for info in infos.values()
        )

    def publish(self) -> None:
        self._observe(*self._first)

    def step(self, actions: Any) -> None:
        out, row_of = self.out, self._row_of
        outcome = self.env.step({agent: actions[row_of[agent]] for agent in self._living})
        observations, rewards, terminated, truncated, infos = checked_step(outcome)
        present, ended = set(self.env.agents), set()
        for agent in self._living:
            row = row_of[agent]
            out.rewards[row] = as_reward(rewards.get(agent, 0.0))
            if truncated.get(agent) and not terminated.get(agent) and agent in observations:
                out.endings[row] = TRUNCATED
                self.write(observations[agent], None, out.final(row))
            elif terminated.get(agent) or truncated.get(agent) or agent not in present:
                out.endings[row] = TERMINATED
            else:
                continue
            ended.add(agent)
            self.last_infos[row] = dict(infos.get(agent) or {})
        # Some environments say that all are done and yet leave them listed.
        if present <= ended:
            self.restart(out.acting)
        else:
            self._observe(observations, infos, ended)

    def cut_off(self, rows: np.ndarray) -> None:
        for agent in self._living:
            self.last_infos.setdefault(self._row_of[agent], dict(self._infos.get(agent) or {}))
        super().cut_off(rows)

    def _observe(self, observations: Any, infos: Any, ended: Any = ()) -> None:
        self._living = [agent for agent in self.env.agents if agent not in ended]
        self._infos = infos
        masks = self._mask_method() if self._mask_method else {}
        self.out.acting[:] = False
        for agent in self._living:
            if agent not in observations:
                raise SpaceError(f"{agent} is in `agents`, but has no observation")
            row, mask = self._row_of[agent], mask_in(infos.get(agent))
            mask = masks.get(agent) if mask is None else mask
            self.write(observations[agent], mask, self.out.observed(row))
            self.out.acting[row] = True


class TurnAdapter(_ZooAdapter):
    """A step is one move. An agent learns what its move earned at its next turn, or its end."""

    kind = "PettingZoo AECEnv"
    turn_based = True

    def reset(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self._require_agents()
        info = self.env.infos.get(self.env.agent_selection)
        self.has_masks = self._mask_method is not None or mask_in(info) is not None

    def publish(self) -> None:
        self._offer_turn()

    def step(self, actions: Any) -> None:
        self.env.step(actions[self._mover])
        self._offer_turn()

    def cut_off(self, rows: np.ndarray) -> None:
        env, out = self.env, self.out
        for agent in env.agents:
            row = self._row_of[agent]
            if row != self._mover:
                out.rewards[row] += as_reward(env._cumulative_rewards.get(agent, 0.0))
            self._end(agent, env.terminations[agent], env.infos.get(agent))
        self.restart(rows)

    def _offer_turn(self) -> None:
        """Retire those who are done, until someone is to move."""
        env, out = self.env, self.out
        out.acting[:] = False
        for _ in range(2 * self.agents + 2):
            if not env.agents:
                self.reset(None)
            agent = env.agent_selection
            row = self._row_of[agent]
            _, reward, terminated, truncated, info = env.last(observe=False)
            out.rewards[row] += as_reward(reward)
            if not (terminated or truncated):
                mask = mask_in(info)
                if mask is None and self._mask_method is not None:
                    mask = self._mask_method()
                self.write(env.observe(agent), mask, out.observed(row))
                self._mover, out.acting[row] = row, True
                return
            self._end(agent, terminated, info)
            env.step(None)
        raise SpaceError("agents that are done stay in `agents`. step() must call _was_dead_step")

    def _end(self, agent: Any, terminated: bool, info: Any) -> None:
        row = self._row_of[agent]
        self.out.endings[row] = TERMINATED if terminated else TRUNCATED
        if not terminated:
            self.write(self.env.observe(agent), None, self.out.final(row))
        self.last_infos[row] = dict(info or {})
