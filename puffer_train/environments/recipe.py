"""How to make a copy of a Python environment, here or in a worker."""

import dataclasses
import functools
import inspect
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import load_env_creator

from puffer_train.core.device import CPU
from puffer_train.core.errors import UsageError, did_you_mean
from puffer_train.core.notes import note
from puffer_train.core.registries import is_registered
from puffer_train.core.user_code import import_module, load_callable
from puffer_train.environments import GYM, bundled_names, is_ready
from puffer_train.environments.bridges import BatchRequest, bridged, spare_the_gpu
from puffer_train.environments.bridges.registries import registered_factory
from puffer_train.environments.halves import batch_scheduling
from puffer_train.environments.isolation import Isolation
from puffer_train.environments.wrappers import find_attribute, layers, owner_of, set_attribute
from puffer_train.games.naming import is_game_class

_IMPORT = -1  # the copy whose generators a module draws from as it is imported, in every run alike
_GYM_MAKE_KEYS = ("max_episode_steps", "disable_env_checker", "render_mode")
_SCALARS = (bool, int, float)
# A module runs once, so later runs in this process must be given the settings that it made then.
_changes_by_module: dict[str, dict[int, Any]] = {}


def find_factory(name: str) -> Callable[..., Any]:
    """The callable that makes the Python environment of this name."""
    if name.startswith(GYM):
        _gym_spec(name)
        return functools.partial(gymnasium.make, name.rpartition(":")[2])
    if is_registered(name):
        return registered_factory(name)
    if ":" in name:
        return load_callable(name)
    if name.endswith(".py"):
        raise UsageError(
            f"say which function or class of {name} makes the environment: {name}:make"
        )
    raise UsageError(
        f"unknown environment '{name}'.{_suggestion(name)} `puffer envs` lists the bundled ones; "
        "others are named gym:Id-v0, package.module:make, path/to/file.py:make or path/to/game.h."
    )


def _gym_spec(name: str) -> Any:
    """The entry of Gymnasium's registry for `gym:Id-v0` or `gym:module:Id-v0`."""
    module, _, identifier = name.removeprefix(GYM).rpartition(":")
    if module:
        import_module(module)
    registry = gymnasium.registry
    versions = [spec for key, spec in registry.items() if key.rpartition("-v")[0] == identifier]
    if identifier in registry:
        return registry[identifier]
    if versions:
        return max(versions, key=lambda spec: spec.version or 0)
    prefix = name.removesuffix(identifier)
    hint = _closest(identifier, {key: prefix + key for key in registry})
    raise UsageError(
        f"Gymnasium has no environment '{identifier}'.{hint} If a package registers it when "
        f"imported, write gym:PACKAGE:{identifier}."
    )


def _suggestion(name: str) -> str:
    known = {game: game for game in bundled_names()}
    if "-" not in name and (hint := _closest(name.removeprefix("puffer_"), known)):
        return hint
    return _closest(name, {key: GYM + key for key in gymnasium.registry})


def _closest(word: str, full_names: dict[str, str]) -> str:
    """Compares without regard to case, and suggests the full name."""
    by_lower_case = {key.lower(): full for key, full in full_names.items()}
    return did_you_mean(word.lower(), by_lower_case, by_lower_case)


class NotPortableError(Exception):
    """The recipe cannot be carried to a worker."""


class Recipe:
    """`source` is a name, a callable or a ready environment.

    A parameter that the callable does not take is set as an attribute of what it returns.
    """

    def __init__(self, source: Any, parameters: Mapping[str, Any]) -> None:
        self.source, self.parameters = source, dict(parameters)
        self.ready, self.by_team, self.in_halves = is_ready(source), False, False
        if not (self.ready or isinstance(source, str) or callable(source)):
            raise UsageError(
                f"an environment is a name, a callable or a ready environment, not {source!r:.80}."
            )
        self.name, self.batch = _name_of(source), BatchRequest(1, str(CPU))
        spare_the_gpu()
        self._as_given = {key: _contents(value) for key, value in parameters.items()}
        self.isolation = isolation = Isolation(self.name, True, functools.cache(note))
        with isolation:
            isolation.seed(_IMPORT, 0)
            self._factory = find_factory(source) if isinstance(source, str) else source
            signed = None if self.ready else self._signed()
        if is_game_class(self._factory) or is_game_class(type(self._factory)):
            raise UsageError(
                f"{self.name} is a games.Game, and is not taken for one. Pass the class itself, or "
                "name a file that has the line `from puffer_train import games`."
            )
        self._named, self._takes_any = _keywords(signed) if signed else ((), False)
        isolation.used |= isolation.drawn_from()
        isolation.expect([getattr(signed, "func", signed)])
        if isinstance(source, str):
            module = source.removeprefix(GYM).rpartition(":")[0] or source
            module = os.path.realpath(module) if module.endswith(".py") else module
            changes = _changes_by_module.get(module, {}) | isolation.changes
            isolation.changes = _changes_by_module[module] = changes

    def _is_gym_name(self) -> bool:
        return isinstance(self.source, str) and self.source.startswith(GYM)

    def _signed(self) -> Any:
        """The callable whose signature says which parameters there are."""
        if not self._is_gym_name():
            return self._factory
        entry_point = _gym_spec(self.source).entry_point
        try:
            return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"{self.name}: {error}") from None

    def asks_for(self, keyword: str) -> bool:
        return keyword in self._named

    def offer(self, keyword: str, value: Any) -> None:
        """Pass it if the callable names it, unless the user has chosen a value."""
        if self.asks_for(keyword):
            self.parameters.setdefault(keyword, value)

    def make(self, render: bool = False) -> Any:
        parameters = self.parameters
        passed = {key: value for key, value in parameters.items() if self._takes(key)}
        env = self.source if self.ready else None
        if render and (self.asks_for("render_mode") or self._takes_any):
            with suppress(Exception):  # if only this mode is refused, `Host.frame` will say so
                env = self._call(passed | {"render_mode": "rgb_array"})
        if env is None:
            env = self._call(passed)
        for key in parameters.keys() - passed.keys():
            if owner_of(env, key) is None and (hint := did_you_mean(key, self._named)):
                raise UsageError(f"{self.name} has no parameter '{key}'.{hint}")
            set_attribute(env, key, parameters[key])
        for key in passed.keys() - {*self._named, *_GYM_MAKE_KEYS}:
            value, kept = passed[key], find_attribute(env, key)
            if type(kept) in _SCALARS and type(value) in _SCALARS and kept != value:
                self.isolation.tell(
                    f"{self.name} took env.{key} = {value} among its **kwargs, yet its attribute "
                    f"{key} is {kept}. If it ignores the key, give it a parameter of that name."
                )
        if render:
            _turn_rendering_on(env)
        return bridged(env, self.batch)

    def tell_of_changed_parameters(self) -> None:
        for key, before in self._as_given.items():
            if _contents(self.parameters[key]) != before:
                self.isolation.tell(
                    f"{self.name} changes the value of env.{key}, which the copies in a process "
                    "share and the run records. Begin its constructor with "
                    f"{key} = copy.deepcopy({key})."
                )

    def _takes(self, key: str) -> bool:
        by_gym = self._is_gym_name() and key in _GYM_MAKE_KEYS
        return self._takes_any or by_gym or key in self._named

    def _call(self, keywords: dict[str, Any]) -> Any:
        if self._is_gym_name():
            keywords = {"disable_env_checker": True, **keywords}  # a shard checks more, for less
        try:
            with batch_scheduling() if self.in_halves else nullcontext():
                return self._factory(**keywords)
        except TypeError as error:
            text = str(error).partition(" was raised from")[0]
            unexpected = any(f"unexpected keyword argument '{key}'" in text for key in keywords)
            at_the_call = error.__traceback__ is not None and error.__traceback__.tb_next is None
            if unexpected or (at_the_call and "required" in text):
                raise UsageError(
                    f"{self.name}: {text}. Its arguments are the [env] keys: --env.KEY VALUE."
                ) from None
            raise

    def pack(self) -> bytes:
        """With what a script or notebook has registered with Gymnasium, which `make` may need."""
        fields = {key: value for key, value in vars(self).items() if key != "isolation"}
        if isinstance(self.source, str):
            del fields["_factory"]
        try:
            contents = _pack_registry(), cloudpickle.dumps(fields)
        except Exception as error:
            raise NotPortableError(f"{type(error).__name__}: {error}") from error
        return pickle.dumps((self.name, self.isolation.used, *contents))

    @staticmethod
    def unpack(packed: bytes, deliver: Callable[[str], None]) -> "Recipe":
        """In a worker, whose notes go to `deliver`."""
        name, used, registry, fields = pickle.loads(packed)
        recipe = Recipe.__new__(Recipe)
        recipe.isolation = Isolation(name, False, deliver)
        recipe.isolation.used |= used
        with recipe.isolation:
            recipe.isolation.seed(_IMPORT, 0)
            # The packages that are imported here register their environments once more.
            warnings.filterwarnings("ignore", ".*Overriding environment", module="gymnasium")
            specs = {}
            for identifier, spec in registry.items():
                with suppress(Exception):  # it matters only if it is used, and then it is missed
                    specs[identifier] = pickle.loads(spec)
            gymnasium.registry.update(specs)
            try:
                vars(recipe).update(pickle.loads(fields))
            except Exception as error:
                raise NotPortableError(f"{type(error).__name__}: {error}") from error
            if isinstance(recipe.source, str):
                recipe._factory = find_factory(recipe.source)
                recipe._signed()
            gymnasium.registry.update(specs)  # the program may have replaced a package's entry
        return recipe


def _contents(value: Any, depth: int = 8) -> Any:
    """What can be compared of plain data."""
    if depth and isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        return [_contents(item, depth - 1) for item in items]
    return repr(value) if isinstance(value, (str, *_SCALARS)) else None


def _name_of(source: Any) -> str:
    if isinstance(source, str):
        return source
    if is_ready(source):
        *_, core = layers(source)
        return getattr(getattr(core, "spec", None), "id", type(core).__name__)
    name = getattr(getattr(source, "func", source), "__name__", type(source).__name__)
    return "environment" if name == "<lambda>" else name


def _keywords(function: Callable[..., Any]) -> tuple[tuple[str, ...], bool]:
    """The keywords that it names, and whether it takes any other."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return (), True
    named = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return named, any(p.kind == p.VAR_KEYWORD for p in parameters)


def _turn_rendering_on(env: Any) -> None:
    """Most environments read `render_mode` only when they render, so it can be set late."""
    *_, core = layers(env)
    if getattr(core, "render_mode", None) is None:
        with suppress(AttributeError):
            core.render_mode = "rgb_array"


def _pack_registry() -> dict[str, bytes]:
    packed = {}
    for name, spec in gymnasium.registry.items():
        module, _, attribute = str(spec.entry_point).partition(":")
        with suppress(Exception):  # as in `unpack`
            if module == "__main__":
                spec = dataclasses.replace(
                    spec, entry_point=getattr(sys.modules[module], attribute)
                )
            packed[name] = cloudpickle.dumps(spec)
    return packed
