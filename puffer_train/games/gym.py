"""Native games as Gymnasium environments, for any trainer. They run on the CPU, without torch."""

import copy
import os
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from puffer_train.core.errors import UsageError
from puffer_train.core.extras import require
from puffer_train.core.ocean import OceanFolder, names_a_folder
from puffer_train.core.paths import bundled_games
from puffer_train.games.naming import define_game, load_game
from puffer_train.games.session import Session, as_mask


def make(
    name: str | os.PathLike[str] | type,
    *,
    render_mode: str | None = None,
    max_episode_steps: int | None = None,
    interpret: bool = False,
    **parameters: Any,
) -> Any:
    """A bundled game, a header's, `file.py:Class` or such a class, as a `gymnasium.Env`.

    A game with several agents comes as a `pettingzoo.ParallelEnv`, or in turns as an `AECEnv`.
    `parameters` are its [env] keys. With `interpret`, a game in Python is not compiled, so `print`
    and a debugger work.
    """
    if _is_ocean(name, interpret):
        from puffer_train.games.ocean.gym import OceanGym, OceanVector

        return OceanGym(OceanVector(str(name), parameters, 1, render_mode, max_episode_steps))
    session = _session(name, parameters, interpret, 1, render_mode, max_episode_steps)
    if session.game.agents > 1:
        require("pettingzoo", extra="pettingzoo", purpose="A game with several agents")
        from puffer_train.games.zoo import ParallelGame, TurnGame

        return (TurnGame if session.game.takes_turns else ParallelGame)(session)
    env = GymGame(session)
    arguments: dict[str, Any] = {
        "name": name,
        "render_mode": render_mode,
        "max_episode_steps": max_episode_steps,
    }
    arguments |= {"interpret": True} if interpret else {}
    # With it, Gymnasium's own tools can make another.
    env.spec = EnvSpec("puffer_train/game", f"{__name__}:make", kwargs=arguments | parameters)
    return env


def make_vec(
    name: str | os.PathLike[str] | type,
    num_envs: int = 1,
    *,
    render_mode: str | None = None,
    max_episode_steps: int | None = None,
    interpret: bool = False,
    **parameters: Any,
) -> VectorEnv:
    """Many worlds as one `gymnasium.vector.VectorEnv`. Its metadata says when a world resets."""
    if not hasattr(gymnasium.vector, "AutoresetMode"):
        raise UsageError(
            f"make_vec needs gymnasium 1.1 or newer, and {gymnasium.__version__} is installed. "
            "Upgrade it, or give `make` to its SyncVectorEnv."
        )
    if _is_ocean(name, interpret):
        from puffer_train.games.ocean.gym import OceanVector

        return OceanVector(str(name), parameters, num_envs, render_mode, max_episode_steps)
    session = _session(name, parameters, interpret, num_envs, render_mode, max_episode_steps)
    if (game := session.game).agents > 1:
        raise UsageError(
            f"{game.name} has {game.agents} agents in a world, and a VectorEnv has one. "
            "`make` gives it as a PettingZoo environment."
        )
    return VectorGame(session)


def _is_ocean(name: Any, interpret: bool) -> bool:
    path = os.fspath(name) if isinstance(name, os.PathLike) else name
    is_own = isinstance(path, str) and path not in bundled_games() and OceanFolder.find(path)
    return not interpret and bool(is_own or names_a_folder(path))


def _session(name: Any, parameters: dict[str, Any], interpret: bool, *options: Any) -> Session:
    source = os.fspath(name) if isinstance(name, os.PathLike) else name
    if not interpret:
        return Session(load_game(source, parameters), *options)
    from puffer_train.games.interpreter import InterpretedGame, InterpretedWorlds

    game = InterpretedGame(define_game(source, parameters))
    return Session(game, *options, make_worlds=InterpretedWorlds)  # type: ignore[misc]


class GymGame(gymnasium.Env[np.ndarray, Any]):
    """`info` holds `action_mask` if the game has masks, and an episode's metrics at its end."""

    def __init__(self, session: Session) -> None:
        self._session, self._worlds = session, session.worlds
        self.metadata, self.render_mode = session.metadata, session.render_mode
        self.labelled_frame = session.labelled_frame
        self.observation_space = session.game.spaces.observation_space
        self.action_space = session.game.spaces.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._session.reset(seed)
        return self._worlds.observation(0), self._session.info(0)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        worlds = self._worlds
        if not worlds.valid[0]:
            raise UsageError(f"call reset() on {worlds.game.name}: no episode is under way.")
        self._session.choose(action)
        self._session.step()
        outcome = worlds.rewards.item(), worlds.terminated.item(), worlds.truncated.item()
        return worlds.observation(0), *outcome, self._session.info(0)

    def render(self) -> Any:
        return self._session.render()

    def close(self) -> None:
        self._session.close()


class VectorGame(VectorEnv):
    """World i plays as world i of a training run with the same seed."""

    def __init__(self, session: Session) -> None:
        self._session, self._worlds = session, session.worlds
        self.num_envs, self.render_mode = session.worlds.count, session.render_mode
        mode = gymnasium.vector.AutoresetMode.NEXT_STEP
        self.metadata = session.metadata | {"autoreset_mode": mode}
        self.single_observation_space = session.game.spaces.observation_space
        self.single_action_space = session.game.spaces.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(copy.deepcopy(self.single_action_space), self.num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        if options and "reset_mask" in options:
            raise UsageError("a native game's worlds reset themselves: leave out reset_mask.")
        super().reset(seed=seed)
        self._session.reset(seed)
        return self._worlds.observation(slice(None)), self._info()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        worlds = self._worlds
        self._session.choose(actions)
        self._session.step()
        outcome = worlds.rewards.copy(), worlds.terminated.copy(), worlds.truncated.copy()
        return worlds.observation(slice(None)), *outcome, self._info()

    def render(self) -> Any:
        if self.render_mode != "rgb_array":
            return None
        return tuple(self._session.frame(world) for world in range(self.num_envs))

    def close_extras(self, **_: Any) -> None:
        self._session.close()

    def _info(self) -> dict[str, Any]:
        """Beside each key, `_key` says which worlds have it."""
        worlds, info = self._worlds, {}
        ended = ~worlds.valid
        if ended.any():
            for key, values in worlds.take_metrics(ended).items():
                info[key], info[f"_{key}"] = np.zeros(self.num_envs), ended.copy()
                info[key][ended] = values
        if worlds.game.layout.masked:
            info["action_mask"] = as_mask(worlds.masks, worlds.game.layout)
            info["_action_mask"] = np.ones(self.num_envs, bool)
        return info
