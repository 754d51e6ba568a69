"""PufferLib 3.0's `PufferEnv`, read and written through its own buffers."""

from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import Spaces
from puffer_train.core.spaces.values import Converter
from puffer_train.environments.adapters.base import Adapter, tell_of_missing_final_observation
from puffer_train.environments.buffers import TERMINATED, TRUNCATED_UNSEEN


class PufferAdapter(Adapter):
    kind = "PufferLib PufferEnv"
    batched = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.agents = env.num_agents
        self.has_masks = self.mask_method is not None

    def own_spaces(self) -> tuple[Any, Any]:
        return self.env.single_observation_space, self.env.single_action_space

    def review(self, spaces: Spaces, converter: Converter) -> None:
        super().review(spaces, converter)
        if self.sums:
            raise UsageError(
                "A PufferEnv's infos are logs, not each agent's step, so vec.summed_metrics cannot "
                "add them up. Keep the sums in its own log."
            )

    def reset(self, seed: int | None) -> None:
        # Its C environments insist on a number.
        self._seed: int = (self._seed + self.agents) % 2**31 if seed is None else seed
        self.seeded_reset(self._seed)

    def publish(self) -> None:
        self.converter.write(self.env.observations, self.mask({}), self.out.observed())
        self.out.acting[:] = self.env.masks  # which says who is alive

    def step(self, actions: Any) -> None:
        env, out, converter = self.env, self.out, self.converter
        env.actions[...] = self.spaces.decode_batch(actions).reshape(env.actions.shape)
        outcome = env.step(env.actions)
        if converter.sampling:
            self._compare_with_buffers(outcome)
        acted = out.acting.copy()
        self.publish()
        np.copyto(out.rewards, converter.rewards(env.rewards, self.agents), where=acted)
        terminated = acted & converter.flags(env.terminals, "terminals", self.agents)
        truncated = acted & converter.flags(env.truncations, "truncations", self.agents)
        out.endings[acted & ~out.acting] = TERMINATED
        out.endings[truncated] = TRUNCATED_UNSEEN
        out.endings[terminated] = TERMINATED
        if TRUNCATED_UNSEEN in out.endings.tobytes():
            tell_of_missing_final_observation(converter)
        # Its infos are logs, which come at steps of their own and belong to no one episode.
        infos = outcome[-1]
        for info in [infos] if isinstance(infos, dict) else infos or ():
            if log := converter.metrics(info):
                self.logs.append(log)

    def _compare_with_buffers(self, outcome: Any) -> None:
        names = ("observations", "rewards", "terminals", "truncations")
        for name, returned in zip(names, outcome, strict=False):
            buffer = getattr(self.env, name)
            if returned is buffer or np.size(returned) != np.size(buffer):
                continue
            if not np.array_equal(np.asarray(returned, buffer.dtype).ravel(), buffer.ravel()):
                self.converter.tell(
                    "values",
                    f"step() returns other {name} than self.{name} holds, and only those are read.",
                    f"Write them there, with self.{name}[:] = ...",
                )
