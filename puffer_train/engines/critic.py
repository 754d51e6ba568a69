"""Acts with an actor, and takes the values from a critic of its own. Each has its own engine."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Decision, HiddenState, Minibatch, Observed, Rollout
from puffer_train.backend.graphs import side_by_side
from puffer_train.backend.group import Group
from puffer_train.core.spaces import Spaces
from puffer_train.core.spaces.groups import columns_within
from puffer_train.engines.base import Engine, RngKey

CRITIC = "critic."  # before the names of its arrays in a checkpoint


class Side:
    """The actor or the critic: its engine, and its columns of what the two see and remember."""

    def __init__(self, engine: Engine, seen: Spaces, first_state: int) -> None:
        self.engine, self.layout = engine, engine.weights.layout
        self.state = slice(first_state, first_state + engine.weights.state_size)
        self.columns = {
            name: columns_within(engine.weights.spaces, seen, images=name == "pixels")
            for name in ("features", "pixels")
        }
        self._gathered: dict[tuple[str, int], Array] = {}

    def gather(self, name: str, source: Array, target: Array) -> list[Callable[[], None]]:
        """The copies that bring its columns of (n, width) rows together."""
        copies, start = [], 0
        for place in self.columns[name]:
            end = start + place.stop - place.start
            copies.append(partial(arrays.copy, target[:, start:end], source[:, place]))
            start = end
        return [*copies]

    def inputs(
        self, observed: Observed, hidden: HiddenState
    ) -> tuple[Observed, HiddenState, list[Callable[[], None]]]:
        """Views if its columns lie together, and otherwise with the copies to make first."""
        own, copies = {}, []
        for name, places in self.columns.items():
            source = getattr(observed, name)
            if len(places) <= 1:
                own[name] = source[:, places[0] if places else slice(0)]
                continue
            if (key := (name, len(source))) not in self._gathered:
                shape = len(source), getattr(self.layout, name)
                device = self.engine.weights.device
                self._gathered[key] = arrays.full(shape, arrays.dtype_name(source), device)
            own[name] = self._gathered[key]
            copies += self.gather(name, source, own[name])
        masks = observed.masks if self.layout.masked else observed.masks[:, :0]
        state = HiddenState(hidden.state[:, self.state], hidden.resets)
        return Observed(**own, masks=masks), state, copies


class CriticEngine(Engine):
    """Its weights and optimiser are the actor's, which also comes first in a hidden state."""

    def __init__(self, actor: Engine, critic: Engine, seen: Spaces) -> None:
        super().__init__(actor.weights, actor.optimizer)
        self.actor, self.critic = Side(actor, seen, 0), Side(critic, seen, actor.weights.state_size)
        self.name = " and ".join(dict.fromkeys([actor.name, critic.name]))
        self.precision = " and ".join(dict.fromkeys([actor.precision, critic.precision]))
        self.capturable = actor.capturable and critic.capturable
        self.uses_torch = actor.uses_torch or critic.uses_torch
        self._unused_key = RngKey(0, arrays.full((1,), "int64", self.weights.device))
        self._unused: dict[int, Decision] = {}

    def initial_state(self, agents: int) -> Array:
        state = arrays.full((agents, self.critic.state.stop), "float32", self.weights.device)
        if self.weights.own_code:
            arrays.copy(state[:, self.actor.state], self.weights.initial_state(agents))
        return state

    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        self.prepared_act(observed, hidden, rng, out)()

    def prepared_act(
        self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision
    ) -> Callable[[], None]:
        if (agents := len(out.values)) not in self._unused:
            sizes = self.critic.layout.sizes()
            self._unused[agents] = Decision.of_sizes(sizes, self.weights.device, (agents,))
        unused, sides = self._unused[agents], []
        for side, key, decision in (
            (self.actor, rng, Decision(out.actions, out.logprobs, unused.values)),
            (self.critic, self._unused_key, Decision(unused.actions, unused.logprobs, out.values)),
        ):
            seen, own, copies = side.inputs(observed, hidden)
            act = side.engine.prepared_act(seen, own, key, decision)
            sides.append(partial(_call_each, [*copies, act]))
        return partial(self.on_both_sides, *sides)

    def on_both_sides(self, actors: Callable[[], None], critics: Callable[[], None]) -> None:
        """A small network fills only a part of a GPU, so the two work at once where they can."""
        if self.uses_torch:
            _call_each([actors, critics])
        else:
            side_by_side(self.weights.device, actors, critics)

    def value(self, observed: Observed, hidden: HiddenState, out: Array) -> None:
        self.critic.engine.value(*self._shown_to_critic(observed, hidden), out)

    def final_value(
        self, observed: Observed, hidden: HiddenState, out: Array, truncated: Array
    ) -> None:
        self.critic.engine.final_value(*self._shown_to_critic(observed, hidden), out, truncated)

    @contextmanager
    def fixed_weights(self) -> Iterator[None]:
        with self.actor.engine.fixed_weights(), self.critic.engine.fixed_weights():
            yield

    def threads(self) -> AbstractContextManager[object]:
        """Torch keeps its own if either needs them."""
        return (self.critic if self.critic.engine.uses_torch else self.actor).engine.threads()

    def saved(self) -> dict[str, Array]:
        own = self.critic.engine.weights.saved() | self.critic.engine.saved()
        return self.actor.engine.saved() | {CRITIC + name: array for name, array in own.items()}

    def agree(self, group: Group) -> None:
        self.actor.engine.agree(group)

    def refresh(self) -> None:
        self.actor.engine.refresh()
        self.critic.engine.refresh()

    def gradient(self, rollout: Rollout, minibatch: Minibatch) -> Array:
        """The actor's, from its own rollout."""
        return self.actor.engine.gradient(rollout, minibatch)

    def step(self, gradient: Array) -> None:
        self.actor.engine.step(gradient)

    def _shown_to_critic(
        self, observed: Observed, hidden: HiddenState
    ) -> tuple[Observed, HiddenState]:
        seen, own, copies = self.critic.inputs(observed, hidden)
        _call_each(copies)
        return seen, own


def _call_each(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()
