"""The objects that a game's methods are given, as csrc/game/contract.h has them."""

import math
import operator
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from puffer_train.games.interface import Shape
from puffer_train.games.keys import single
from puffer_train.games.language.maths import count_bits, lowest_bit

LARGEST = single(3.402823466e38)
_MOST_TEXT_BYTES, _MOST_NAME_BYTES = 56, 67
_WORLD_STREAM = 0x776F726C64 << 24  # as in Runner::start
_WORD = 2**32


@dataclass(slots=True)
class Spec:
    """A game's spaces and limits under its parameters."""

    features: int = 0  # floats in one agent's observation
    heads: Sequence[int] = ()  # the number of choices of each discrete action
    _: KW_ONLY
    low: float = -LARGEST  # the features' bounds
    high: float = LARGEST
    continuous: int = 0  # continuous action values
    action_low: float = -1
    action_high: float = 1
    agents: int = 1  # in a world
    time_limit: int = 0  # steps after which an episode is truncated; 0: never
    steps_per_second: float = 30  # of a video
    bytes: int = 0  # that `observe_bytes` writes
    byte_high: int = 255  # their bound
    grid: Sequence[int] = ()  # rows, columns and channels: in place of `bytes`, for convolutions
    turns: bool = False  # only the agent in the field `mover` observes and acts
    teams: Sequence[int] = ()  # the number of agents in each: in place of `agents`
    error: str | None = field(default=None, init=False)

    def add_head(self, choices: int) -> None:
        self.heads = [*self.heads, choices]

    def add_team(self, size: int) -> None:
        self.teams = [*self.teams, size]

    def require(self, condition: object, message: str) -> None:
        """Refuse parameters that do not go together. The message should say what to change."""
        if not condition:
            self.error = message


def _first_random_state(seed: int, index: int) -> int:
    """The first two words of csrc/philox.h."""
    (k1, k0), (c3, c2) = divmod(seed, _WORD), divmod(_WORLD_STREAM, _WORD)
    c1, c0 = divmod(index | _WORLD_STREAM, _WORD)
    for _ in range(10):
        first, second = divmod(0xD2511F53 * c0, _WORD), divmod(0xCD9E8D57 * c2, _WORD)
        c0, c1, c2, c3 = second[0] ^ c1 ^ k0, second[1], first[0] ^ c3 ^ k1, first[1]
        k0, k1 = (k0 + 0x9E3779B9) % _WORD, (k1 + 0xBB67AE85) % _WORD
    return c0 * _WORD + c1


class Random:
    """A world's random numbers: the same ones, compiled or not."""

    def __init__(self, seed: int = 0, world: int = 0) -> None:
        """Those that this world of a run with this seed begins with."""
        self.state = _first_random_state(seed % 2**64, world)

    def bits(self) -> int:
        """32 bits: 0 to 2**32 - 1."""
        old = self.state
        self.state = (old * 6364136223846793005 + 1442695040888963407) % 2**64
        mixed, turn = ((old >> 18 ^ old) >> 27) % 2**32, old >> 59
        return (mixed >> turn | mixed << (32 - turn)) % 2**32

    def below(self, count: int) -> int:
        """One of 0 to `count` - 1."""
        if operator.index(count) < 1:
            raise ValueError(f"random.below needs a count of 1 or more, not {count}")
        return self.bits() * count >> 32

    def one_of(self, mask: int) -> int:
        """The place of one of the set bits."""
        if not mask:
            raise ValueError("random.one_of needs a mask with a bit set")
        for _ in range(self.below(count_bits(mask))):
            mask &= mask - 1
        return lowest_bit(mask)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        """From `low` up to `high`."""
        span = single(single(high) - single(low))
        return single(single(low) + single(span * (self.bits() >> 8) / 2**24))

    def chance(self, probability: float) -> bool:
        return self.uniform() < single(probability)

    def normal(self) -> float:
        """Mean 0, deviation 1."""
        radius = math.sqrt(-2 * math.log(1 - self.uniform()))
        return single(radius * math.cos(single(single(math.tau) * self.uniform())))


def _within(index: int, count: int, what: str) -> int:
    if not 0 <= index < count:
        raise IndexError(f"there is no {what} {index}: the game has {count}")
    return index


class Step:
    """One step of a world: the agents' actions come in, and rewards and endings go out.

    A test makes one as `Step([2])`, with a choice for each head, or `Step([[2], [0]])` for two
    agents; `values` are the continuous ones likewise. It then reads `rewards` and `alive()`.
    """

    def __init__(
        self,
        choices: Sequence[Any] = (),
        values: Sequence[Any] = (),
        random: Random | None = None,
        teams: Sequence[int] = (),
    ) -> None:
        self._choices, self._values = (
            rows if rows and isinstance(rows[0], Sequence) else [rows] for rows in (choices, values)
        )
        agents = max(len(self._choices), len(self._values))
        self.random = random or Random()
        self.rewards = [0.0] * agents
        self._alive, self.respawned = [True] * agents, [False] * agents
        self._teams = [team for team, size in enumerate(teams) for _ in range(size)]

    def choice(self, head: int = 0, agent: int = 0) -> int:
        """The discrete action: always in range, but not always legal under `mask`."""
        row = self._choices[_within(agent, len(self._choices), "agent")]
        return int(row[_within(head, len(row), "head")])

    def value(self, index: int = 0, agent: int = 0) -> float:
        """A continuous action, within its bounds."""
        row = self._values[_within(agent, len(self._values), "agent")]
        return float(row[_within(index, len(row), "continuous action")])

    def reward(self, amount: float, agent: int = 0) -> None:
        """Add to the agent's reward for this step."""
        self.rewards[_within(agent, len(self.rewards), "agent")] += amount

    def end(self) -> None:
        """End the episode of every agent. The method that calls this goes on."""
        self._alive, self.respawned = ([False] * len(self._alive) for _ in range(2))

    def remove(self, agent: int) -> None:
        """End one agent's episode. The world resets once none is left."""
        self._alive[_within(agent, len(self._alive), "agent")] = self.respawned[agent] = False

    def respawn(self, agent: int) -> None:
        """End the agent's episode, if it has one, and begin another after this step."""
        self.remove(agent)
        self.respawned[agent] = True

    def team(self, agent: int) -> int:
        _within(agent, len(self._alive), "agent")
        return self._teams[agent] if self._teams else 0

    def reward_team(self, amount: float, team: int) -> None:
        _within(team, len({*self._teams}), "team")
        for agent in (agent for agent, own in enumerate(self._teams) if own == team):
            self.reward(amount, agent)

    def alive(self, agent: int = 0) -> bool:
        return self._alive[_within(agent, len(self._alive), "agent")]


class Report:
    """The metrics of an agent's finished episode, which are averaged over episodes."""

    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}

    def add(self, name: str, amount: float) -> None:
        """Add the same names in the same order every time."""
        self.metrics[name] = float(amount)


class Canvas:
    """Lengths are pixels from the top left corner, colours 0xRRGGBB. Later shapes lie on top."""

    def __init__(self) -> None:
        self.shapes: list[Shape] = []

    def background(self, width: float, height: float, color: int) -> None:
        """The picture's size and colour: the first call of `draw`."""
        self.shapes.append(Shape(Shape.BACKGROUND, color, 0, 0, width, height))

    def rectangle(self, x: float, y: float, width: float, height: float, color: int) -> None:
        self.shapes.append(Shape(Shape.RECTANGLE, color, x, y, x + width, y + height))

    def circle(self, x: float, y: float, radius: float, color: int) -> None:
        self.shapes.append(Shape(Shape.CIRCLE, color, x, y, 0, 0, radius))

    def line(self, x: float, y: float, x2: float, y2: float, width: float, color: int) -> None:
        self.shapes.append(Shape(Shape.LINE, color, x, y, x2, y2, width))

    def text(
        self, x: float, y: float, height: float, color: int, words: str, number: int | None = None
    ) -> None:
        """From its top left corner: the words, then the number."""
        text = words.encode()[:_MOST_TEXT_BYTES] + (b"" if number is None else b"%d" % number)
        self.shapes.append(Shape(Shape.TEXT, color, x, y, 0, 0, height, text))

    def image(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        file: str,
        left: float = 0,
        top: float = 0,
        part_width: float = 0,
        part_height: float = 0,
    ) -> None:
        """A picture from a file beside the game's, or a part of it, stretched over a rectangle."""
        if len(name := os.fsencode(file)) > _MOST_NAME_BYTES:
            raise ValueError(f"an image's name has at most {_MOST_NAME_BYTES} bytes: {file}")
        corners = (x, y, x + width, y, x + width, y + height, x, y + height)
        part = (left, top, part_width, part_height)
        self.shapes.append(Shape(Shape.IMAGE, 0xFFFFFF, *part, 0, name, 0, corners))

    def number(self, x: float, y: float, height: float, color: int, number: int) -> None:
        """Around its centre."""
        self.shapes.append(Shape(Shape.CENTERED_TEXT, color, x, y, 0, 0, height, b"%d" % number))
