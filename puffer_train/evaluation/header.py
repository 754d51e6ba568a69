"""An agent as one C99 header. The code is that of templates/; this adds names, sizes and numbers.

Of the user's text, only the file's stem and the keys of a Dict reach the header: the one as part of
identifiers, the others in comments, and both cut down to characters that mean nothing to C.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.core.spaces import Spaces
from puffer_train.core.spaces.description import (
    LARGEST_INDEX,
    ActionPart,
    ObservationPart,
    dotted,
    spell,
)
from puffer_train.policy.snapshot import SCALING, Snapshot
from puffer_train.runs.saved import TrainedPolicy

VERSION = 1  # of the names and meanings in a header
_TEMPLATES = Path(__file__).with_name("templates")
_BLOCK, _HEAD = 16, 32  # AGENT_BLOCK and AGENT_HEAD
_COLUMNS = 4  # that `agent_product` takes at a time
_LARGEST = float(np.finfo(np.float32).max)
_PER_LINE = 6

Numbers = dict[str, np.ndarray]


def header(agent: TrainedPolicy, stem: str) -> tuple[bytes, dict[str, Any]]:
    """The file's content, and its `prefix`, `inputs` and `outputs`."""
    spaces, policy = agent.spaces, agent.weights.config
    numbers, prefix = _numbers(agent), _prefix(stem)
    features, encoder = _encoder(spaces, numbers)
    layers = [_LAYERS[policy.cell](_of_layer(numbers, i)) for i in range(policy.num_layers)]
    matrices = {
        "encoder": encoder,
        "layers": np.stack(layers),
        "decoder": numbers["network.decoder.weight"][:-1],
    }
    inputs, outputs = _layout(spaces)
    sizes = {
        "FORMAT": VERSION,
        "FEATURES": len(features),
        "ACTIONS": spaces.layout.action_size,
        "LOGITS": spaces.layout.logits,
        "OUTPUTS": spaces.layout.head_size,
        "WIDTH": policy.hidden_size,
        "PADDED": policy.hidden_size + -policy.hidden_size % _COLUMNS,
        "SHARE": _literal(1 / policy.hidden_size),
        "LAYERS": policy.num_layers,
        "MEMORY": max(1, agent.weights.state_size // policy.num_layers),  # C has no empty array
    }
    pieces = {
        "sizes": "\n".join(f"#define AGENT_{name} {size}" for name, size in sizes.items()),
        "features": _table(features),
        "actions": _table(_actions(spaces)),
        "weights": "\n\n".join(_array(name, matrix) for name, matrix in matrices.items()),
        "cell": (_TEMPLATES / f"{policy.cell}.h").read_text().rstrip(),
    }
    text = (_TEMPLATES / "agent.h").read_text()
    text = re.sub(r" *// @(\w+)", lambda found: pieces.get(found[1], found[0]), text)
    # With a guard of its own, a second agent of one name is an error and is not silently skipped.
    text = text.replace("DIGEST", "H" + hashlib.sha256(text.encode()).hexdigest()[:16].upper())
    prefixes = {"agent": prefix, "AGENT": prefix.upper()}
    text = re.sub(r"\b(agent|AGENT)(?=_)", lambda found: prefixes[found[1]], text)
    text = text.replace("// @layout", "\n".join(_comment(inputs | outputs)))
    return text.encode("ascii"), {"prefix": prefix, "inputs": inputs, "outputs": outputs}


def _numbers(agent: TrainedPolicy) -> Numbers:
    def refuse(cause: str) -> UsageError:
        return UsageError(
            f"This policy cannot become a C header, as {cause}. Export it to a .onnx file instead."
        )

    snapshot, spaces = Snapshot(agent.weights), agent.spaces
    if snapshot.obstacle:
        raise refuse(snapshot.obstacle)
    for root, parts in (("observation", spaces.observation_parts), ("action", spaces.action_parts)):
        for part in parts:
            ends = np.array([part.leaf.low, part.leaf.high], np.float64)
            if part.leaf.use not in ("numbers", "continuous") and (abs(ends) > LARGEST_INDEX).any():
                where = spell(root, part.path)
                raise refuse(f"{where} has choices beyond ±2^24, which a float cannot tell apart")
    for name, array in snapshot.numbers.items():
        if name != "scaler.limit" and not np.isfinite(array).all():
            raise UsageError(f"The policy's {name} is not finite. Export an earlier checkpoint.")
    return snapshot.numbers


def _prefix(stem: str) -> str:
    """Every name is this and one word without an underscore, so no two prefixes share a name."""
    words = re.findall(r"[A-Za-z0-9]+", stem)
    prefix = "_".join(words if words and words[0][0].isalpha() else ["agent", *words])
    if prefix != stem:
        note(f"The header's names begin with {prefix}_, as {stem!r} is not fit for a name in C.")
    return prefix


def _encoder(spaces: Spaces, numbers: Numbers) -> tuple[list[tuple[Any, ...]], np.ndarray]:
    """`agent_features`, and the bias with the rows that they weigh or choose."""
    center, scale, limit = (numbers[f"scaler.{name}"] for name in SCALING)
    columns = numbers["network.encoder.weight"].T
    embeddings = numbers.get("network.encoder.embeddings", columns[:0].T).T
    features: list[tuple[Any, ...]] = []
    bias, rows = columns[-1].copy(), []
    for part in spaces.observation_parts:
        own = part.columns
        if part.leaf.use == "index":
            chosen, embeddings = np.split(embeddings, [part.counts.sum()])
        else:
            chosen, columns = np.split(columns, [own.stop - own.start])
        if part.leaf.use == "one_hot":  # training never scales these, but a user may
            cold, hot = (
                ((x - center[own]) * scale[own]).clip(-limit[own], limit[own]) for x in (0, 1)
            )
            bias += cold @ chosen
            chosen = (hot - cold)[:, None] * chosen
        if part.leaf.use == "numbers":
            features += [(0, *x) for x in zip(center[own], scale[own], limit[own], strict=True)]
        else:
            ends = zip(*(end.tolist() for end in part.limits), strict=True)
            features += [(high - low + 1, float(low), 1.0, float(high)) for low, high in ends]
        rows.append(chosen)
    return features, np.concatenate([bias[None], *rows])


def _actions(spaces: Spaces) -> Iterator[tuple[Any, ...]]:
    """`agent_actions`, in the order of the action space."""
    layout = spaces.layout
    for part in spaces.action_parts:
        columns = range(part.columns.start, part.columns.stop)
        for column, *numbers in zip(columns, *part.bounds, *part.center_and_radius, strict=True):
            if part.leaf.use == "choice":
                yield int(spaces.head_starts[column]), layout.heads[column], 1, *numbers
            else:
                row = layout.logits + column - len(layout.heads)
                yield row, 0, int(part.leaf.dtype.kind != "f"), *numbers


def _of_layer(numbers: Numbers, layer: int) -> Numbers:
    start = f"network.layers.{layer}."
    return {name.removeprefix(start): x for name, x in numbers.items() if name.startswith(start)}


def _blocks(matrix: np.ndarray) -> np.ndarray:
    """A row for each call of `agent_product`, filled up with zeros."""
    padded = np.pad(matrix, ((0, -len(matrix) % _BLOCK), (0, -matrix.shape[1] % _COLUMNS)))
    return np.stack([block.T.ravel() for block in np.split(padded, len(padded) // _BLOCK)])


def _mingru(layer: Numbers) -> np.ndarray:
    return np.hstack([_blocks(part) for part in np.split(layer["weight"], 3)]).ravel()


def _mlp(layer: Numbers) -> np.ndarray:
    return _blocks(layer["weight"]).ravel()


def _gated_delta(layer: Numbers) -> np.ndarray:
    heads = len(layer["A_log"])
    *vectors, a, b = np.split(layer["weight"], np.cumsum([heads * _HEAD] * 3 + [heads]))
    rest = a, b, np.exp(layer["A_log"]), layer["dt_bias"], layer["out_weight"].T
    return np.hstack([x.reshape(heads, -1) for x in (*map(_blocks, vectors), *rest)]).ravel()


_LAYERS: dict[str, Callable[[Numbers], np.ndarray]] = {
    "mingru": _mingru,
    "mlp": _mlp,
    "gated_delta": _gated_delta,
}


def _literal(number: Any) -> str:
    """Nine digits name a float32 exactly. The largest stands for infinity."""
    if isinstance(number, int):
        return str(number)
    return f"{np.float32(min(max(float(number), -_LARGEST), _LARGEST)):.8e}f"


def _table(rows: Any) -> str:
    return "\n".join(f"    {{{', '.join(map(_literal, row))}}}," for row in rows)


def _array(name: str, matrix: np.ndarray) -> str:
    lines = [f"static const float agent_{name}[{len(matrix)}][{matrix.shape[1]}] = {{"]
    for row in matrix.tolist():
        words = [f"{number:.8e}f" for number in row]
        each = (",".join(words[i : i + _PER_LINE]) for i in range(0, len(words), _PER_LINE))
        lines.append("{" + ",\n ".join(each) + "},")
    return "\n".join([*lines, "};"])


def _layout(spaces: Spaces) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of `agent_act`. `parts` says where each part of a space lies: [first, end)."""

    def form(root: str, parts: Sequence[Any], width: Callable[[Any], int]) -> dict[str, Any]:
        places, end = {}, 0
        for part in parts:
            places[dotted(root, part.path)] = [end, end := end + width(part)]
        return {"dtype": "float32", "shape": [end], "parts": places}

    def size(part: ObservationPart | ActionPart) -> int:
        return part.leaf.size

    def output_size(part: ActionPart) -> int:
        return part.logits.stop - part.logits.start or part.leaf.size

    choices = [part for part in spaces.action_parts if part.leaf.use == "choice"]
    continuous = [part for part in spaces.action_parts if part.leaf.use == "continuous"]
    inputs = {"observation": form("observation", spaces.observation_parts, size)}
    if choices:
        inputs["mask"] = form("action", choices, output_size) | {"dtype": "uint8"}
    return inputs, {
        "action": form("action", spaces.action_parts, size),
        "outputs": form("action", choices + continuous, output_size),
    }


def _comment(arguments: dict[str, Any]) -> Iterator[str]:
    meanings = {
        "observation": "as the environment gives it; a discrete part is its number",
        "mask": "not 0 for each legal choice",
        "action": "as the environment takes it",
        "outputs": "the logits, whatever the mask says, then the means",
    }
    for name, form in arguments.items():
        yield f"// {name}[{form['shape'][0]}]: {meanings[name]}"
        for part, (first, end) in form["parts"].items():
            # A backslash, a trigraph or a new line would end the comment.
            yield f"//   {first} to {end - 1}: {re.sub(r'[^A-Za-z0-9_.]', '_', part)[:80]}"
