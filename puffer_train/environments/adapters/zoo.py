"""PettingZoo's parallel and turn-based environments. Each possible agent has a row of its own."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import ObservedArrays, SpaceError, Spaces
from puffer_train.core.spaces.description import MASK_KEY
from puffer_train.core.spaces.values import Converter
from puffer_train.core.teams import Team, common_spaces, seats_by_name
from puffer_train.environments.adapters.base import Adapter, tell_of_missing_final_observation
from puffer_train.environments.buffers import TERMINATED, TRUNCATED, TRUNCATED_UNSEEN


class _ZooAdapter(Adapter):
    interface_advice = "PettingZoo has asked for that since 1.23"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        names = getattr(env, "possible_agents", None)
        if not names:
            raise UsageError(
                "the environment needs `possible_agents`: a list of all who may ever take part."
            )
        self._row_of = {agent: row for row, agent in enumerate(names)}
        self.agents = len(names)

    def own_spaces(self) -> tuple[Any, Any]:
        return self._shared_spaces(list(self._row_of))

    def _shared_spaces(self, agents: list[Any]) -> tuple[Any, Any]:
        first, *others = agents
        observations, actions = self.env.observation_space, self.env.action_space
        shared = Spaces.from_gymnasium(observations(first), actions(first))
        for agent in others:
            own = Spaces.from_gymnasium(observations(agent), actions(agent))
            if not shared.fits(own) or actions(agent) != actions(first):
                who, other_way = "all agents", " Or set selfplay.teams = separate."
                if self.by_team:
                    who, other_way = "agents who are named alike", ""
                raise UsageError(
                    f"{who} share one policy, but {first} has {shared} and {agent} has {own}. "
                    "Pad them to the same spaces, as SuperSuit's pad_observations_v0 and "
                    f"pad_action_space_v0 do.{other_way}"
                )
        return observations(first), actions(first)

    @cached_property
    def teams(self) -> tuple[Team, ...]:
        names, teams = list(self._row_of), []
        named = getattr(self.env, "team_seats", None) or seats_by_name(names)
        for name, seats in named.items():
            spaces = self._shared_spaces([names[seat] for seat in seats])
            teams.append(Team(name, seats, Spaces.from_gymnasium(*spaces, masked=self.has_masks)))
        return tuple(teams)

    def describe(self) -> Spaces:
        return common_spaces(self.teams) if self.by_team else super().describe()

    def attach(self, spaces: Spaces, *others: Any) -> None:
        super().attach(spaces, *others)
        # By row, where a team's spaces are narrower than the rows.
        self._narrower: dict[int, tuple[Spaces, Converter]] = {}
        for team in self.teams if self.by_team else ():
            if team.spaces != spaces:
                self._narrower |= dict.fromkeys(team.seats, (team.spaces, team.spaces.converter()))

    def _action(self, actions: Any, row: int) -> Any:
        if row not in self._narrower:
            return actions[row]
        spaces, _ = self._narrower[row]
        return spaces.decode(self.out.actions[row, : spaces.layout.action_size])

    def _write(self, row: int, observation: Any, mask: Any, rows: ObservedArrays) -> None:
        if row not in self._narrower:
            return self.converter.write(observation, mask, rows)
        spaces, converter = self._narrower[row]
        widths = spaces.layout.sizes()
        own = ObservedArrays(*(x[: widths[name]] for name, x in rows._asdict().items()))
        converter.write(observation, mask, own)
        for notice in converter.take_notices():
            self.converter.tell(*notice)
        if own.masks.size and not np.logical_or.reduceat(own.masks, spaces.head_starts).all():
            raise SpaceError("the action mask allows no action")
        return None

    def sampled_spaces(self) -> list[Any]:
        methods = (self.env.action_space, self.env.observation_space)
        return [space_of(agent) for agent in self._row_of for space_of in methods]

    def _require_agents(self) -> None:
        if not self.env.agents:
            raise SpaceError("`agents` is empty after reset()")

    def _row(self, agent: Any) -> int:
        if agent not in self._row_of:
            raise SpaceError(f"{agent!r} is in `agents`, but not in `possible_agents`")
        return self._row_of[agent]


class ParallelAdapter(_ZooAdapter):
    kind = "PettingZoo ParallelEnv"

    def reset(self, seed: int | None) -> None:
        self.first = _, infos = self.read_reset(self.seeded_reset(seed))
        self._require_agents()
        self.look_for_masks(infos.get(agent) for agent in self.env.agents)

    def publish(self) -> None:
        self._observe(*self.first)

    def step(self, actions: Any) -> None:
        out, row_of, converter = self.out, self._row_of, self.converter
        outcome = self.env.step(
            {agent: self._action(actions, row_of[agent]) for agent in self._living}
        )
        observations, rewards, terminations, truncations, infos = self.read_step(outcome)
        self._check_keys(rewards, terminations, truncations)
        present, ended = set(self.env.agents), set()
        for agent in self._living:
            row = row_of[agent]
            out.rewards[row] = converter.reward(rewards.get(agent, 0.0))
            if self.sums:
                self.sums.add(row, self._team_info(infos))
                self.sums.add(row, infos.get(agent))
            terminated = converter.flag(terminations.get(agent, False), "terminated")
            truncated = converter.flag(truncations.get(agent, False), "truncated")
            if terminated or not (truncated or agent in present):
                out.endings[row] = TERMINATED
            elif not truncated:
                continue
            elif agent in observations:
                out.endings[row] = TRUNCATED
                self._write(row, observations[agent], None, out.final(row))
            else:
                out.endings[row] = TRUNCATED_UNSEEN
                tell_of_missing_final_observation(converter)
            ended.add(agent)
            self.metrics[row] = self._metrics_of(agent, infos)
        # Some environments say that all are done and yet leave them listed.
        if present <= ended:
            self.restart(out.acting)
        else:
            self._observe(observations, infos, ended)

    def truncate(self, rows: np.ndarray) -> None:
        for agent in self._living:
            self.metrics.setdefault(self._row_of[agent], self._metrics_of(agent, self._infos))
        super().truncate(rows)

    def _metrics_of(self, agent: Any, infos: Mapping[Any, Any]) -> dict[str, float]:
        team = self._team_info(infos)
        return self.converter.metrics(team) | self.converter.metrics(infos.get(agent))

    def _team_info(self, infos: Mapping[Any, Any]) -> dict[Any, Any]:
        """What is keyed by no agent's name is the whole team's."""
        return {key: value for key, value in infos.items() if key not in self._row_of}

    def _check_keys(self, rewards: Any, terminations: Any, truncations: Any) -> None:
        named = {"rewards": rewards, "terminations": terminations, "truncations": truncations}
        acted = set(self._living)
        for name, values in named.items():
            if not isinstance(values, dict | Mapping):
                raise SpaceError(f"step() returned {values!r:.80} as its {name}, not a dict")
            for key in values.keys() - acted:
                # Those who have left may be listed as done for good.
                lost = values is rewards or key not in self._row_of
                if lost and np.any(values[key]) and not self._is_summary(key, values):
                    self.converter.tell(
                        "rewards" if values is rewards else "episodes",
                        f"step() gives {name} for keys that are no agent who acted at that step, "
                        "and they are left out.",
                        "Key them by the names in `agents`, and pay an agent before it leaves.",
                    )

    def _is_summary(self, key: Any, values: Any) -> bool:
        """RLlib's key, where it only repeats what each agent is told."""
        return key == "__all__" and all(values.get(agent) for agent in self._living)

    def _observe(self, observations: Any, infos: Any, ended: Any = ()) -> None:
        self._living = [agent for agent in self.env.agents if agent not in ended]
        self._infos = infos
        masks = self.mask_method() if self.mask_method else {}
        if not isinstance(masks, dict | Mapping):
            raise SpaceError("action_masks() must return a dict with each agent's mask")
        self.out.acting[:] = False
        for agent in self._living:
            if agent not in observations:
                raise SpaceError(f"{agent} is in `agents`, but has no observation")
            row, mask = self._row(agent), self.read_info(infos.get(agent)).get(MASK_KEY)
            mask = masks.get(agent) if mask is None else mask
            self._write(row, observations[agent], mask, self.out.observed(row))
            self.out.acting[row] = True


class TurnAdapter(_ZooAdapter):
    """A step is one move. An agent learns what its move earned at its next turn, or its end."""

    kind = "PettingZoo AECEnv"
    turn_based = True
    _accumulates = False  # a reward has been seen to reach `last`

    def reset(self, seed: int | None) -> None:
        self.seeded_reset(seed)
        self._require_agents()
        self.look_for_masks([self.env.infos.get(self.env.agent_selection)])

    def publish(self) -> None:
        self._offer_turn()

    def step(self, actions: Any) -> None:
        env = self.env
        mover = env.agent_selection
        env.step(self._action(actions, self._mover))
        if self.sums:
            self.sums.add(self._mover, env.infos.get(mover))
        if not self._accumulates and any(
            map(self.converter.reward, getattr(env, "rewards", {}).values())
        ):
            self._accumulates = any(env._cumulative_rewards.values())
            if not self._accumulates:
                self.converter.tell(
                    "rewards",
                    "`rewards` are set, but last() does not give them, so they are left out.",
                    "End step() with self._accumulate_rewards().",
                )
        self._offer_turn()

    def truncate(self, rows: np.ndarray) -> None:
        env, out = self.env, self.out
        for agent in env.agents:
            row = self._row_of[agent]
            if row != self._mover:
                out.rewards[row] += self.converter.reward(env._cumulative_rewards.get(agent, 0.0))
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
            row = self._row(agent)
            _, reward, terminated, truncated, info = env.last(observe=False)
            out.rewards[row] += self.converter.reward(reward)
            terminated = self.converter.flag(terminated, "terminated")
            if not (self.converter.flag(truncated, "truncated") or terminated):
                mask = self.mask(self.read_info(info))
                self._write(row, env.observe(agent), mask, out.observed(row))
                self._mover, out.acting[row] = row, True
                return
            self._end(agent, terminated, info)
            env.step(None)
        raise SpaceError("agents that are done stay in `agents`. step() must call _was_dead_step")

    def _end(self, agent: Any, terminated: bool, info: Any) -> None:
        row = self._row_of[agent]
        self.out.endings[row] = TERMINATED if terminated else TRUNCATED
        if not terminated:
            self._write(row, self.env.observe(agent), None, self.out.final(row))
        self.metrics[row] = self.converter.metrics(info)
