"""`Converter` and `Spaces.decode_batch` in torch: on any device, and traceable for export."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from puffer_train.core.spaces import ObservedArrays, SpaceError, Spaces
from puffer_train.core.spaces.description import (
    MASK_KEY,
    ActionPart,
    ObservationPart,
    assemble,
    leaves,
)
from puffer_train.core.spaces.infos import is_one_each
from puffer_train.core.spaces.values import (
    MASK,
    as_numbers,
    check_mask_shapes,
    is_whole_within,
    misread_flags,
)

Faults = dict[str, Tensor]  # by what is wrong, a flag for each agent
SAMPLED_AGENTS = 16
NOT_FINITE = "the observation is not finite"


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


class _Constants(nn.Module):
    """Arrays that follow the module to its device and stay out of its state_dict."""

    def _keep(self, **arrays: np.ndarray) -> None:
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(array.copy()), persistent=False)


class _ObservationCodec(_Constants):
    low: Tensor
    high: Tensor
    element: Tensor  # for each one-hot column, the element it belongs to
    value: Tensor  # and the value it stands for

    def __init__(self, part: ObservationPart) -> None:
        super().__init__()
        self.use, self.shape, self.size = part.leaf.use, part.leaf.shape, part.leaf.size
        self.columns = part.columns
        if self.use in ("one_hot", "index"):
            low, high = part.limits
            self._keep(low=low, high=high)
        if self.use == "one_hot":
            element = np.repeat(np.arange(self.size), part.counts)
            self._keep(
                element=element, value=np.arange(len(element)) + (low - part.starts)[element]
            )

    def encode(self, raw: Tensor) -> Tensor:
        values = raw.reshape(-1, self.size)
        if self.use == "one_hot":
            return (values.long()[:, self.element] == self.value).float()
        if self.use == "index":
            return (values.long() - self.low).float()
        return values.to(torch.uint8) if self.use == "image" else values.float()

    def misfits(self, values: Tensor) -> Tensor | None:
        if self.use in ("one_hot", "index"):
            return ~is_whole_within(values.double(), self.low, self.high).all(1)
        if self.use == "image" and values.dtype != torch.uint8:
            return ~is_whole_within(values.float(), 0, 255).all(1)
        return None

    def restore(self, features: Tensor, pixels: Tensor) -> Tensor:
        values = (pixels if self.use == "image" else features)[..., self.columns]
        batch = values.shape[:-1]
        if self.use == "one_hot":
            chosen = values.long() * self.value
            values = chosen.new_zeros(*batch, self.size).index_add_(-1, self.element, chosen)
        elif self.use == "index":
            values = values.long() + self.low
        return values.reshape((*batch, *self.shape))


class _ActionCodec(_Constants):
    low: Tensor
    high: Tensor
    center: Tensor
    radius: Tensor

    def __init__(self, part: ActionPart) -> None:
        super().__init__()
        self.use, self.shape, self.columns = part.leaf.use, part.leaf.shape, part.columns
        self.dtype = torch_dtype(part.leaf.dtype)
        (low, high), (center, radius) = part.bounds, part.center_and_radius
        self._keep(low=low, high=high, center=center, radius=radius)
        unscaled = self.dtype == torch.float32 and not center.any() and (radius == 1).all()
        bounds = float(low[0]), float(high[0])
        is_even = (low == bounds[0]).all() and (high == bounds[1]).all()
        self._clamped_to = bounds if unscaled and is_even else None

    def decode(self, actions: Tensor) -> Tensor:
        if self._clamped_to and self.use != "choice" and actions.dtype == self.dtype:
            is_whole = actions.shape[1:] == self.shape
            own = actions if is_whole else actions[:, self.columns].reshape(-1, *self.shape)
            return own.clamp(*self._clamped_to)
        values = actions[:, self.columns].double()
        if self.use == "choice":
            values = values + self.low
        else:
            values = torch.minimum(
                torch.maximum(self.center + self.radius * values, self.low), self.high
            )
            if not self.dtype.is_floating_point:
                values = values.round()
        return values.to(self.dtype).reshape(-1, *self.shape)


class TensorCodec(nn.Module):
    """Nothing here makes the host wait for the device."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.spaces = spaces
        self._observations = [_ObservationCodec(part) for part in spaces.observation_parts]
        self._actions = [_ActionCodec(part) for part in spaces.action_parts]
        self.codecs = nn.ModuleList([*self._observations, *self._actions])

    def encode(self, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """One (n, *shape) tensor for each of `spaces.observation_parts` to features and pixels."""
        encoded = [codec.encode(raw) for codec, raw in zip(self._observations, parts, strict=True)]

        def join(dtype: torch.dtype) -> Tensor:
            chosen = [row for row in encoded if row.dtype == dtype]
            return torch.cat(chosen, 1) if chosen else encoded[0][:, :0].to(dtype)

        return join(torch.float32), join(torch.uint8)

    def misfits(self, parts: Sequence[Tensor]) -> Iterator[tuple[ObservationPart, Tensor]]:
        """For (n, size) parts whose values `encode` might change, the rows in which it would."""
        all_parts = self.spaces.observation_parts
        for part, codec, values in zip(all_parts, self._observations, parts, strict=True):
            if (rows := codec.misfits(values)) is not None:
                yield part, rows

    def decode(self, actions: Tensor) -> list[Tensor]:
        """(n, action_size) rows to one (n, *shape) tensor for each of `spaces.action_parts`."""
        return [codec.decode(actions) for codec in self._actions]

    def restore(self, features: Tensor, pixels: Tensor, masks: Tensor) -> Any:
        """Rows nested as `spaces.observation_space` is, under their leading dimensions.

        A Box or MultiBinary is float32, an image uint8, a Discrete or MultiDiscrete int64, and a
        mask bool.
        """
        batch, codecs, values, logit = features.shape[:-1], iter(self._observations), [], 0
        for _, leaf in leaves(self.spaces.observation):
            if leaf.use == "mask":
                values.append(masks[..., logit : logit + leaf.size].reshape((*batch, *leaf.shape)))
                logit += leaf.size
            elif leaf.use != "unused":
                values.append(next(codecs).restore(features, pixels))
            elif leaf.known:
                values.append(features.new_zeros((*batch, *leaf.shape)))
        return assemble(self.spaces.observation, iter(values))


class TensorConverter:
    """`Converter`'s rules for a batch of tensors, with a flag wherever that looks at a value.

    So nothing but `settle` waits for the device.
    """

    def __init__(self, spaces: Spaces, agents: int, device: torch.device) -> None:
        self.spaces, self.agents, self.device = spaces, agents, device
        self.codec, self.converter = TensorCodec(spaces).to(device), spaces.converter()
        self._lendable = torch.float32, device
        self._doubts: dict[tuple[Any, ...], Tensor] = {}
        self._usual = self._lendable, (torch.bool, device)
        self._samples: list[tuple[ObservationPart, Tensor]] = []
        self._declared = [(part, (agents, *part.leaf.shape)) for part in spaces.observation_parts]

    def _tensor(self, value: Any, name: str) -> Tensor:
        if type(value) is Tensor and (value.dtype, value.device) in self._usual:
            return value.detach() if value.requires_grad else value
        if isinstance(value, bool | float):  # copying one to the device would wait for it
            kind = torch.bool if isinstance(value, bool) else torch.float64
            return torch.full((), value, dtype=kind, device=self.device)
        if not isinstance(value, Tensor) and not hasattr(value, "__cuda_array_interface__"):
            if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise SpaceError(f"{name} is no tensor, so a graph could not renew it")
            own_copy = torch.from_numpy(as_numbers(value, name).copy())
            return own_copy.to(self.device, non_blocking=True)
        value = value if isinstance(value, Tensor) else torch.as_tensor(value)
        if value.is_complex():
            raise SpaceError(f"{name} is {value.dtype}, but must be real numbers")
        return value.detach().to(self.device)

    def column(self, value: Any, name: str) -> Tensor:
        values = self._tensor(value, name)
        self.converter.check_column(tuple(values.shape), name, self.agents)
        return values if values.shape == (self.agents,) else values.reshape(-1).expand(self.agents)

    def flags(self, value: Any, name: str, faults: Faults) -> Tensor:
        values = self.column(self.converter.false_if_empty(value, name), name)
        return self._as_flags(values, name, faults)

    def _as_flags(self, values: Tensor, name: str, faults: Faults) -> Tensor:
        if values.dtype == torch.bool:
            return values
        wrong, rule = misread_flags(values.float(), name)
        found = "holds a negative or infinite number" if name == MASK else "is nan"
        faults[f"{name} {found}, but {rule}"] = wrong.reshape(self.agents, -1).any(1)
        odd = (values != 0) & (values != 1) & ~wrong
        self.doubt(odd, self.converter.tell_of_numbers_as_flags, name)
        return values != 0

    def _is_ready(self, value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
        """Whether a kernel can read it as it is. Asking is quicker than any conversion."""
        return (
            type(value) is Tensor
            and value.dtype is dtype
            and value.shape == shape
            and value.device == self.device
        )

    def typed_column(self, value: Any, name: str, dtype: torch.dtype) -> Tensor:
        """For a kernel to read."""
        ready = self._is_ready(value, (self.agents,), dtype)
        return value if ready else self.column(value, name).to(dtype)

    def numbers(self, observation: Any) -> list[Tensor]:
        """For a kernel to read: the features part by part, unchecked, where all are numbers."""
        parts = []
        for part, shape in self._declared:
            value = self.converter.pick(observation, part)
            if not (self._is_ready(value, shape, torch.float32) and value.stride()[1:] == (1,)):
                value = self._part(value, part).float().contiguous()
            parts.append(value)
        self.converter.check_keys(observation)
        return parts

    def _parts(self, observation: Any) -> list[Tensor]:
        converter = self.converter
        parts = [self._part(converter.pick(observation, part), part) for part, _ in self._declared]
        converter.check_keys(observation)
        return parts

    def _part(self, value: Any, part: ObservationPart) -> Tensor:
        values = self._tensor(value, part.name)
        self.converter.check_shape(part, tuple(values.shape), (self.agents,))
        if values.shape != (self.agents, part.leaf.size):
            values = values.reshape(self.agents, -1)
        wide = values.itemsize >= 4 and values.dtype != torch.float32
        if self.converter.sampling and wide and part.leaf.use == "numbers":
            self._samples.append((part, values[:SAMPLED_AGENTS].clone()))
        return values

    def encode(self, observation: Any) -> tuple[Tensor, Tensor, Faults]:
        parts = self._parts(observation)
        features, pixels = self.codec.encode(parts)
        faults = {NOT_FINITE: ~features.isfinite().all(1)}
        for part, misfits in self.codec.misfits(parts):
            faults[f"{part.name} has another value, but {part.rule}"] = misfits
        return features, pixels, faults

    def encode_each(self, observations: Any) -> tuple[Tensor, Tensor, Faults]:
        """As `encode`, for a list of single observations, of which any may be None."""
        layout = self.spaces.layout
        features = np.zeros((self.agents, layout.features), np.float32)
        pixels = np.zeros((self.agents, layout.pixels), np.uint8)
        for row, one in enumerate(observations):
            if one is not None:
                rows = ObservedArrays(features[row], pixels[row], np.zeros(0, bool))
                self.converter.write(one, None, rows)
        numbers, images = (self._tensor(array, "observation") for array in (features, pixels))
        return numbers, images, {NOT_FINITE: ~numbers.isfinite().all(1)}

    def masks(self, mask: Any, info: Mapping[Any, Any], faults: Faults) -> Tensor:
        layout = self.spaces.layout
        shape = (self.agents, layout.logits if layout.masked else 0)
        if mask is not None and not layout.masked:
            self.converter.reject_mask()
        if mask is None or not layout.masked:
            return torch.ones(shape, dtype=torch.bool, device=self.device)
        if isinstance(mask, Tensor) and not self.converter.fixes_bits(mask.numel(), shape):
            check_mask_shapes([tuple(mask.shape)], shape[:1], list(layout.heads))
            values = self._tensor(mask, MASK).reshape(shape)
        else:
            self.converter.write_mask(mask, flags := np.empty(shape, bool))
            values = torch.from_numpy(flags).to(self.device)
        masks = self._as_flags(values, MASK, faults).clone()  # the simulator may write to its own
        if f"_{MASK_KEY}" in info:
            masks |= ~self._tensor(info[f"_{MASK_KEY}"], MASK).bool()[:, None]
        legal = torch.stack([head.any(1) for head in masks.split(list(layout.heads), 1)])
        faults["the mask allows no action"] = ~legal.all(0)
        return masks

    def metrics(
        self, entries: dict[str, tuple[Any, Any]], lent: bool = False
    ) -> dict[str, tuple[Tensor, Any]]:
        """By name: an (agents,) float64 copy of its values, and who gave them or None for all.

        If they may be `lent`, float32 tensors that hold for all come as they are.
        """
        converter, agents, arrays = self.converter, self.agents, []
        found: dict[str, tuple[Tensor, Any]] = {}
        for name, (value, given) in entries.items():
            short = name.removeprefix("log/")  # as Isaac Lab's and mjlab's trainers show them
            name = name if short in entries else short
            who = None if given is None else self._tensor(given, name).bool()
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                value = self._tensor(value, name)
            elif not isinstance(value, Tensor):
                own = value if is_one_each(value, agents) else [value]
                numbers = [converter.numbers({name: one}).get(name, np.nan) for one in own]
                if np.isnan(numbers).all():
                    continue
                value = self._tensor(numbers if numbers[1:] else numbers[0], name)
                if numbers[1:]:
                    who = value.isfinite() & (who is None or who)
            size = value.numel()
            if (size == 1 or (size == agents and len(value) == agents)) and not value.is_complex():
                if lent and who is None and (value.dtype, value.device) == self._lendable:
                    found[name] = value, None
                    continue
                value = value.detach().to(self.device, torch.float64, copy=True)
                found[name] = (value.reshape(-1) if value.ndim > 1 else value).expand(agents), who
            elif size:
                arrays.append(name)
        converter.tell_of_arrays(arrays)
        return found

    def doubt(self, flags: Tensor, tell: Callable[..., None], *arguments: Any) -> None:
        """Have `settle` call `tell`, if any flag was set."""
        call = (tell, *arguments)
        self._doubts[call] = flags.any() | self._doubts.get(call, False)

    def forget_doubts(self) -> None:
        self._doubts = {}

    def settle(self) -> None:
        """Wait for the device, and give the converter the notices that the values call for."""
        for (tell, *arguments), founded in self._doubts.items():
            if founded:
                tell(*arguments)
        samples, self._samples = self._samples, []
        for part, values in samples:
            self.converter.sample(part, values.cpu().numpy())
