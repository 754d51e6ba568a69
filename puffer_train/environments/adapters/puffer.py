"""PufferLib 3.0's `PufferEnv`, read and written through its own buffers."""

from typing import Any

import numpy as np

from puffer_train.environments.adapters.base import MASK_METHOD, Adapter
from puffer_train.environments.buffers import TERMINATED, TRUNCATED_UNSEEN
from puffer_train.environments.wrappers import find_attribute


class PufferAdapter(Adapter):
    kind = "PufferLib PufferEnv"
    batched = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.agents = env.num_agents
        self._mask_method = find_attribute(env, MASK_METHOD)
        self.has_masks = self._mask_method is not None
        self._log: dict[str, Any] = {}

    def own_spaces(self) -> tuple[Any, Any]:
        return self.env.single_observation_space, self.env.single_action_space

    def reset(self, seed: int | None) -> None:
        # Its C environments insist on a number.
        self._seed: int = (self._seed + self.agents) % 2**31 if seed is None else seed
        self.env.reset(seed=self._seed)

    def publish(self) -> None:
        masks = self._mask_method() if self._mask_method else None
        self.write(self.env.observations, masks, self.out.observed())
        self.out.acting[:] = self.env.masks  # which says who is alive

    def step(self, actions: Any) -> None:
        env, out = self.env, self.out
        env.actions[...] = self.spaces.decode_batch(actions).reshape(env.actions.shape)
        infos = env.step(env.actions)[-1]
        acted = out.acting.copy()
        self.publish()
        np.copyto(out.rewards, env.rewards, where=acted)
        out.endings[acted & ~out.acting] = TERMINATED
        out.endings[np.logical_and(acted, env.truncations)] = TRUNCATED_UNSEEN
        out.endings[np.logical_and(acted, env.terminals)] = TERMINATED

        # Its infos are usually logs that average many episodes, and come at steps of their own.
        infos = [infos] if isinstance(infos, dict) else list(infos or ())
        one_each = len(infos) == self.agents
        for info in infos:
            self._log.update(info)
        for row in np.flatnonzero(out.endings).tolist():
            self.last_infos[row] = infos[row] if one_each else self._log

    def cut_off(self, rows: np.ndarray) -> None:
        self.out.truncate(rows)
        self.last_infos.update(dict.fromkeys(np.flatnonzero(rows).tolist(), self._log))
        self.restart(rows)

    def restart(self, rows: np.ndarray) -> None:
        """One agent cannot be reset alone: it plays on, in what counts as a new episode."""
        if rows.all():
            super().restart(rows)
