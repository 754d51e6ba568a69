"""Fills a rollout from a native game of turns. csrc/turns.h keeps the books.

A world makes `horizon` moves for each of its agents, and the policy acts for the movers alone. A
move that finds its agent's rows full is played off the record, and so is one more round, which
completes the last rows. Whether a move is recorded is settled before it is made.
"""

from enum import IntEnum
from typing import Any

from puffer_train.backend import arrays, cpu, cuda, devices
from puffer_train.backend.arguments import pack, view
from puffer_train.backend.buffers import Decision, HiddenState, Observed
from puffer_train.collect.device import DeviceCollector
from puffer_train.games.environment import ContractEnvironment


class _Stage(IntEnum):
    BEGIN, TAKE, RECORD, PLAY_OFF_RECORD, END = range(5)


class MoveCollector(DeviceCollector):
    environment: ContractEnvironment

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        game, device, layout = self.environment, self.device, self.environment.spaces.layout
        agents, worlds, state_size = game.num_agents, game.num_worlds, self.hidden.state.shape[1]
        self._seen = Observed.allocate(layout, (worlds,), device)
        self._hidden = HiddenState.of_sizes({"agents": worlds, "state": state_size}, device)
        self._decision = Decision.of_sizes(layout.sizes(), device, (worlds,))
        self._act = self.engine.prepared_act(self._seen, self._hidden, self.rng, self._decision)
        self._books = [
            arrays.full((agents,), kind, device) for kind in ("int32", "bool", "float32")
        ]
        self._actions = arrays.full((agents, layout.action_size), "float32", device)
        self._final = game.final_observed
        if game.device != device:  # the kernels reach the host's pinned rows where they lie
            self._actions = arrays.staging_for(self._actions)
            self._final = Observed.allocate(layout, (agents,), device)
        widths = [array.shape[1] for array in (*vars(self._seen).values(), self._actions)]
        self._turns = view(self.rollout) + view(self.hidden) + pack(*self._books, self._actions)
        self._turns += view(self._seen) + view(self._hidden) + view(self._decision)
        self._turns += pack(
            worlds, game.agents_per_world, self.rollout.horizon, *widths, state_size
        )

    def rehearse(self) -> None:
        self._stage(_Stage.BEGIN)
        self._act()
        if self.opponents and self.opponents.capturable:
            game = self.environment
            self.opponents.answer(0, game.observed, game.valid, self._actions)
        if self.environment.native:
            self.environment.step(self._actions)

    def _take_steps(self) -> None:
        game, players = self.environment, self.environment.agents_per_world
        recorded, more = (1, 0) if game.renders else (self.rollout.horizon * players, players)
        arrays.copy(self.rollout.initial_state, self.hidden.state)
        self._stage(_Stage.BEGIN)
        with self.engine.fixed_weights():
            for move in range(recorded + more):
                self._act()
                self._stage(_Stage.RECORD if move < recorded else _Stage.PLAY_OFF_RECORD)
                if game.device != self.device:
                    devices.synchronize(self.device, stream_only=True)
                if self.opponents:
                    self.opponents.answer(move, game.observed, game.valid, self._actions)
                game.step(self._actions)
                if self.opponents:
                    self.opponents.take_outcome(game.rewards, game.terminated, game.truncated)
                if self._may_have_truncated():
                    if self._final is not game.final_observed:
                        self._final.copy_(game.final_observed)
                    self.engine.value(self._final, self._same_episode, self._books[-1])
                self._stage(_Stage.TAKE)
            self.engine.value(self._seen, self._hidden, self._decision.values)
        self._stage(_Stage.END)

    def _stage(self, stage: _Stage) -> None:
        game = self.environment
        arguments = self._turns, game.batch, int(stage)
        if self._kernels:
            threads = game.num_worlds * cuda.WARP
            cuda.module("turns.cu").launch_over(threads, "turn_stage", self.device, *arguments)
        else:
            cpu.kernel("turn_stage")(*arguments)
