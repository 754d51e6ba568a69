"""The `fused` engine on the CPU: acting, collecting, the gradient and the step as native code."""

import ctypes
import operator
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from puffer_train.backend import cpu
from puffer_train.backend.buffers import Decision, Observed, Rollout
from puffer_train.engines import fused_cpu_arguments as native
from puffer_train.engines.base import STATISTICS, HiddenState, Minibatch, RngKey
from puffer_train.engines.fused_cpu_arguments import address, rows
from puffer_train.engines.optimizer import Optimizer
from puffer_train.policy import Policy

if TYPE_CHECKING:
    from puffer_train.core.environment import Environment
    from puffer_train.games.environment import NativeEnvironment

WIDTH_UNIT = 16  # the floats in the widest vector
# Python's signal handlers run between native calls, so one call gets about this many
# multiply-adds a thread: a tenth of a second or two.
WORK_PER_CALL = 4e9


def unsupported(policy: Policy) -> str | None:
    """Why this engine cannot run the policy, if it cannot."""
    config = policy.config
    if not policy.is_plain:
        return "the fused engine runs only the built-in policy on flat observations"
    if config.cell not in ("mingru", "mlp"):
        return f"the fused engine has no {config.cell} cell"
    if config.hidden_size % WIDTH_UNIT:
        return f"policy.hidden_size {config.hidden_size} is not a multiple of {WIDTH_UNIT}"
    if 0 < len(policy.trained()) < len(list(policy.parameters())):  # with none, it only acts
        return "some of the policy's weights are frozen"
    return None


class FusedCpuEngine:
    """Results have the same bits on any number of threads, but not on another instruction set."""

    name = "fused"
    capturable = False

    def __init__(
        self, policy: Policy, environment: "Environment", optimizer: Optimizer | None
    ) -> None:
        self.policy, self.optimizer, self.isa = policy, optimizer, cpu.isa()
        layout, config, scaler = policy.layout, policy.config, policy.scaler
        self._size = size = sum(weight.numel() for weight in policy.parameters())
        self._mask_size = layout.logits if layout.masked else 0
        self._parameters = torch.zeros(size) if optimizer is None else optimizer.parameters
        self._gradient = torch.zeros(size)
        self._ratios = torch.zeros(0)
        self._described: tuple[list[Tensor], native.Rollout] | None = None
        self._head_sizes = torch.tensor(layout.heads, dtype=torch.int32)
        # Held, so that their memory outlives a later move of the policy to another device.
        self._scaling = (scaler.center, scaler.scale, scaler.limit)
        description = native.Description(
            layout.features,
            config.hidden_size,
            config.num_layers,
            config.cell == "mingru",
            layout.masked,
            len(layout.heads),
            layout.continuous,
            self._head_sizes.data_ptr(),
            address(self._parameters, size),
            *(address(part, layout.features) for part in self._scaling),
        )
        self._handle = self._kernel("create")(description)
        weakref.finalize(self, self._kernel("destroy"), self._handle).atexit = False
        self.refresh()

    def refresh(self) -> None:
        if self.optimizer is None:
            weights = [*self.policy.network.parameters(), self.policy.log_std]
            flat = [weight.detach().flatten() for weight in weights if weight is not None]
            torch.cat(flat, out=self._parameters)
        self._kernel("refresh")(self._handle)

    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        self.prepared_act(observed, hidden, rng, out)()

    def prepared_act(
        self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision
    ) -> Callable[[], None]:
        """`act` on tensors that the caller keeps. For a few agents, checking them is most of it."""
        agents = len(hidden.resets)
        decision = native.Decision(
            rows(out.actions, agents, self.policy.layout.action_size),
            rows(out.logprobs, agents),
            rows(out.values, agents),
        )
        situation = self._situation(observed, hidden)

        def act() -> None:
            self._kernel("act")(self._handle, agents, situation, _advance(rng, 1), decision)

        return act

    def value(self, observed: Observed, hidden: HiddenState, out: Tensor) -> None:
        agents, situation = len(hidden.resets), self._situation(observed, hidden)
        self._kernel("value")(self._handle, agents, situation, rows(out, agents))

    def collect(
        self, environment: "NativeEnvironment", hidden: HiddenState, rng: RngKey, rollout: Rollout
    ) -> None:
        agents, worlds = environment.num_agents, environment.num_worlds
        self._situation(environment.observed, hidden)  # refuses a game of other sizes
        playing = native.Playing(
            ctypes.cast(environment.game.interface.step, ctypes.c_void_p),
            ctypes.addressof(environment.batch),
            environment.agents_per_world,
            address(hidden.state, agents, self.policy.state_size),
            address(hidden.resets, agents, dtype=torch.bool),
        )
        arguments = self._rollout(rollout, agents), _advance(rng, rollout.horizon)
        for first, last in _shares(worlds, agents * rollout.horizon * self._size):
            self._kernel("collect")(self._handle, playing, *arguments, first, last)

    def gradient(self, rollout: Rollout, minibatch: Minibatch) -> Tensor:
        agents, horizon, sequences = rollout.agents, rollout.horizon, len(minibatch.rows)
        if minibatch.ratios is not None:
            self._ratios.resize_(sequences, horizon)
        chosen = native.Minibatch(
            sequences,
            address(minibatch.rows, sequences, dtype=torch.int64),
            address(minibatch.weights, sequences),
            address(minibatch.advantages, agents, horizon),
            address(minibatch.returns, agents, horizon),
            address(minibatch.advantage_moments, 2),
            address(minibatch.valid_count, 1),
            None if minibatch.ratios is None else self._ratios.data_ptr(),
            address(minibatch.statistics, len(STATISTICS)),
        )
        arguments = self._handle, self._rollout(rollout, agents), chosen
        tiles = self._kernel("gradient_prepare")(*arguments)
        for first, last in _shares(tiles, 3 * sequences * horizon * self._size):
            self._kernel("gradient_tiles")(*arguments, self._optimizer.settings.data, first, last)
        self._kernel("gradient_sum")(self._handle, chosen, tiles, self._gradient)
        if minibatch.ratios is not None:
            minibatch.ratios.index_copy_(0, minibatch.rows, self._ratios)
        return self._gradient

    def step(self, gradient: Tensor) -> None:
        optimizer = self._optimizer
        self._kernel("step")(
            self._handle,
            address(gradient, self._size),
            optimizer.first_moment,
            optimizer.second_moment,
            optimizer.updates,
            optimizer.settings.data,
            optimizer.kind == "muon",
        )

    @property
    def _optimizer(self) -> Optimizer:
        assert self.optimizer is not None, "this engine was made to act only"
        return self.optimizer

    def _kernel(self, name: str) -> cpu.Kernel:
        return cpu.kernel(f"fused_{name}", self.isa)

    def _situation(self, observed: Observed, hidden: HiddenState) -> native.Situation:
        agents = len(hidden.resets)
        return native.Situation(
            rows(observed.features, agents, self.policy.layout.features),
            rows(observed.masks, agents, self._mask_size, dtype=torch.bool),
            rows(hidden.state, agents, self.policy.state_size),
            rows(hidden.resets, agents, dtype=torch.bool),
        )

    def _rollout(self, rollout: Rollout, agents: int) -> native.Rollout:
        """Checked once: a small game's update takes little longer than the checks."""
        tensors = [*vars(rollout).values(), *vars(rollout.observed).values()]
        known = self._described
        if not (known and known[1].agents == agents and all(map(operator.is_, tensors, known[0]))):
            known = self._described = tensors, self._describe(rollout, agents)
        return known[1]

    def _describe(self, rollout: Rollout, agents: int) -> native.Rollout:
        layout, shape = self.policy.layout, (agents, rollout.horizon)
        return native.Rollout(
            *shape,
            address(rollout.initial_state, agents, self.policy.state_size),
            address(rollout.observed.features, *shape, layout.features),
            address(rollout.observed.masks, *shape, self._mask_size, dtype=torch.bool),
            address(rollout.resets, *shape, dtype=torch.bool),
            address(rollout.actions, *shape, layout.action_size),
            address(rollout.logprobs, *shape),
            address(rollout.values, *shape),
            address(rollout.rewards, *shape),
            address(rollout.next_values, *shape),
            address(rollout.ended, *shape, dtype=torch.bool),
            address(rollout.valid, *shape, dtype=torch.bool),
        )


def _advance(rng: RngKey, steps: int) -> native.RngKey:
    """The key of the next draw. `rng` moves on past `steps` of them."""
    counter = rng.step.numpy()
    step = counter.item()
    counter[0] = step + steps
    return native.RngKey(rng.seed, step, rng.first_agent, rng.greedy)


def _shares(count: int, work: float) -> list[tuple[int, int]]:
    """Splits `count` items, worth `work` multiply-adds in all, over as few calls as will do."""
    size = max(1, int(count * WORK_PER_CALL / max(work, 1))) * cpu.thread_count()
    return [(first, min(first + size, count)) for first in range(0, count, size)]
