"""Looking through an environment's wrappers, the same way for every library and version."""

import inspect
from collections.abc import Iterator
from typing import Any

from puffer_train.core.errors import UsageError, did_you_mean


def is_a(thing: Any, class_name: str) -> bool:
    """By name, so that a library is never imported just to find that it is not in use."""
    return any(base.__name__ == class_name for base in type(thing).__mro__)


def layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the environment itself."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        attributes = getattr(env, "__dict__", {})
        hidden = attributes.get("_env") if hasattr(type(env), "__getattr__") else None
        env = attributes.get("env", attributes.get("aec_env", attributes.get("venv", hidden)))


def find_layer(env: Any, class_name: str) -> Any:
    return next((layer for layer in layers(env) if is_a(layer, class_name)), None)


def owner_of(env: Any, name: str) -> Any:
    """The outermost layer that has the attribute itself, or None."""
    for layer in layers(env):
        if name in getattr(layer, "__dict__", ()) or hasattr(type(layer), name):
            return layer
    return None


def find_attribute(env: Any, name: str, default: Any = None) -> Any:
    owner = owner_of(env, name)
    return default if owner is None else getattr(owner, name)


def _required_owner(env: Any, name: str) -> Any:
    owner = owner_of(env, name)
    if owner is None:
        known = {key for layer in layers(env) for key in dir(layer) if not key.startswith("_")}
        raise UsageError(
            f"the environment has no parameter, attribute or method called '{name}'."
            + did_you_mean(name, known)
        )
    return owner


def _holds_others(env: Any, name: str) -> bool:
    return owner_of(env, name) is None and owner_of(env, "set_attr") is not None


def has_attribute(env: Any, name: str) -> bool:
    return owner_of(env, name) is not None or members_have(env, name)


def set_attribute(env: Any, name: str, value: Any) -> None:
    """Only one that exists: a misspelt name must not pass for a setting."""
    if not _holds_others(env, name):
        owner = _required_owner(env, name)
        if inspect.isroutine(getattr(owner, name)):
            raise UsageError(f"'{name}' is a method of the environment, not a parameter.")
        if isinstance(found := getattr(type(owner), name, None), property) and not found.fset:
            raise UsageError(f"'{name}' is a read-only property of the environment.")
        setattr(owner, name, value)
    elif members := find_attribute(env, "envs"):
        for member in members:
            set_attribute(member, name, value)
    else:
        _require_of_members(env, name)
        find_attribute(env, "set_attr")(name, [value] * env.num_envs)


def call_attribute(env: Any, name: str, args: Any, kwargs: Any) -> list[Any]:
    """A method's result or an attribute's value: one, or one per member of a vector."""
    if not _holds_others(env, name):
        found = getattr(_required_owner(env, name), name)
        return [found(*args, **kwargs) if callable(found) else found]
    if members := find_attribute(env, "envs"):
        return [result for one in members for result in call_attribute(one, name, args, kwargs)]
    _require_of_members(env, name)
    return list(find_attribute(env, "call")(name, *args, **kwargs))


def members_have(vector: Any, name: str) -> bool:
    """Whether a Gymnasium vector's environments have it. Asking them for it could kill them."""
    if members := find_attribute(vector, "envs"):
        return owner_of(members[0], name) is not None
    if has_attr := find_attribute(vector, "has_attr"):  # Stable-Baselines3's
        return bool(has_attr(name))
    if not (factories := find_attribute(vector, "env_fns")):
        return False
    from gymnasium import Env

    if hasattr(Env, "has_wrapper_attr"):
        return all(find_attribute(vector, "call")("has_wrapper_attr", name))
    sample = factories[0]()
    try:
        return owner_of(sample, name) is not None
    finally:
        sample.close()


def _require_of_members(vector: Any, name: str) -> None:
    if not members_have(vector, name):
        raise UsageError(f"the vector's environments have no attribute or method called '{name}'.")
