"""The user's own encoder or whole module, fitted to the trainer's flat rows.

Either sees observations nested as its `observation_space` is (`TensorCodec.restore`), with the
numbers scaled as `normalize_observations` says.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from puffer_train.backend.buffers import Observed
from puffer_train.core.device import CPU
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.core.spaces import Spaces
from puffer_train.core.spaces.tensors import TensorCodec


def _make_module(make: Callable[..., Any], call: str, *arguments: Any) -> Any:
    if isinstance(make, nn.Module):
        raise UsageError(f"give the class or function that makes the module, {call}, not a module.")
    made = make(*arguments)
    if not isinstance(made, nn.Module):
        raise UsageError(f"{call} must return a torch.nn.Module, not a {type(made).__name__}.")
    _hold_steady(made)
    return made


def _hold_steady(module: nn.Module) -> None:
    """PPO compares each action's probability with the stored one, so both must be exact.

    Not `module.eval()`, under which cuDNN's recurrent layers have no gradient.
    """
    held = set()
    for layer in module.modules():
        name = type(layer).__name__
        rate = getattr(layer, "dropout", 0)
        if isinstance(layer, nn.RNNBase | nn.MultiheadAttention) and rate:
            layer.dropout = 0.0
            held.add(f"{name}'s dropout")
        elif type(layer).__module__ in ("torch.nn.modules.dropout", "torch.nn.modules.batchnorm"):
            layer.eval()
            held.add(name)
    if held:
        note(
            f"{' and '.join(sorted(held))} will act as in evaluation, as training must replay "
            "exactly what acting did. LayerNorm needs no such care."
        )


def _is_lazy(module: nn.Module) -> bool:
    return any(nn.parameter.is_lazy(x) for x in (*module.parameters(), *module.buffers()))


def _blank(spaces: Spaces) -> Observed:
    """One step of one agent, from which lazy layers learn their sizes."""
    return Observed.allocate(spaces.layout, (1, 1), CPU).tensors()


def _check_shape(what: str, found: Any, shape: tuple[int, ...], meaning: str) -> None:
    if not isinstance(found, Tensor) or found.shape != shape:
        seen = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
        raise UsageError(f"{what} must have shape {tuple(shape)}, {meaning}, but is of {seen}.")


class UserEncoder(nn.Module):
    """The user's module takes observations under one batch dimension."""

    def __init__(self, spaces: Spaces, hidden_size: int, make: Callable[..., Any]) -> None:
        super().__init__()
        self.codec, self.hidden_size = TensorCodec(spaces), hidden_size
        call = "encoder(observation_space, hidden_size)"
        self.module = _make_module(make, call, spaces.observation_space, hidden_size)
        if _is_lazy(self.module):
            blank = _blank(spaces)
            self(blank.features, blank)

    def forward(self, scaled: Tensor, observed: Observed) -> Tensor:
        rows = [row.flatten(0, -2) for row in (scaled, observed.pixels, observed.masks)]
        x = self.module(self.codec.restore(*rows))
        _check_shape(
            "the encoder's result", x, (rows[0].shape[0], self.hidden_size), "(n, hidden_size)"
        )
        return x.reshape(*scaled.shape[:-1], self.hidden_size)


class UserNetwork(nn.Module):
    """The user's state is None, a tensor or a tuple of tensors, each with the batch first."""

    def __init__(self, spaces: Spaces, factory: Callable[..., Any]) -> None:
        super().__init__()
        self.codec, self.head_size = TensorCodec(spaces), spaces.layout.head_size
        call = "policy(observation_space, action_space)"
        self.module = _make_module(factory, call, spaces.observation_space, spaces.action_space)
        if not hasattr(self.module, "initial_state"):
            raise UsageError("the policy needs initial_state(n). It may return None.")
        sample = self.module.initial_state(7)
        self._kind = type(sample)
        parts = _parts(sample)
        if not all(isinstance(part, Tensor) and part.shape[:1] == (7,) for part in parts):
            raise UsageError(
                "initial_state(n) must return None, a tensor or a tuple of tensors, each with n as "
                "its first dimension."
            )
        self._shapes = [part.shape[1:] for part in parts]
        self.state_size = sum(shape.numel() for shape in self._shapes)
        if _is_lazy(self.module):
            blank = _blank(spaces)
            self(blank.features, blank, self.initial_state(1), torch.ones(1, 1, dtype=torch.bool))

    def initial_state(self, n: int) -> Tensor:
        device = next(self.module.parameters()).device
        return self._join(self.module.initial_state(n), torch.zeros(n, 0, device=device)).detach()

    def forward(
        self, scaled: Tensor, observed: Observed, state: Tensor, resets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        observations = self.codec.restore(scaled, observed.pixels, observed.masks)
        outcome = self.module(observations, self._split(state), resets)
        if not isinstance(outcome, tuple) or len(outcome) != 3:
            raise UsageError("the policy's forward must return (head, value, state).")
        head, value, next_state = outcome
        steps = tuple(resets.shape)
        meaning = "(B, T, each discrete action's logits and then the continuous means)"
        _check_shape("the policy's head", head, (*steps, self.head_size), meaning)
        if isinstance(value, Tensor) and value.shape == (*steps, 1):
            value = value[..., 0]
        _check_shape("the policy's value", value, steps, "(B, T)")
        next_state = self._join(next_state, state[:, :0])
        _check_shape("the policy's state", next_state, state.shape, "flattened as initial_state's")
        return head, value, next_state

    def _split(self, state: Tensor) -> Any:
        if not self._shapes:
            return None
        flat = state.split([shape.numel() for shape in self._shapes], 1)
        parts = [
            part.reshape(state.shape[0], *shape)
            for part, shape in zip(flat, self._shapes, strict=True)
        ]
        return parts[0] if issubclass(self._kind, Tensor) else tuple(parts)

    def _join(self, state: Any, empty: Tensor) -> Tensor:
        flat = [part[..., None].flatten(1).to(empty) for part in _parts(state)]
        return torch.cat([empty, *flat], 1)


def _parts(state: Any) -> list[Any]:
    if state is None:
        return []
    return list(state) if isinstance(state, tuple | list) else [state]
