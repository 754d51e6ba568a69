"""The methods of `step`, `random` and `report`, as calls to those of csrc/game/contract.h."""

from collections.abc import Callable

from puffer_train.games import interface as c
from puffer_train.games.language.fields import BOOL, FLOAT, INT, LONG
from puffer_train.games.translator.functions import ZERO, Functions
from puffer_train.games.translator.objects import Intrinsic, Members
from puffer_train.games.translator.operators import constant_of
from puffer_train.games.translator.values import Known, RefusalError, Value

_ONE = Known(1)


def _members(name: str, **methods: Callable[..., Value | None]) -> Members:
    return Members(name, {key: Intrinsic(key, run) for key, run in methods.items()})


class Contract(Functions):
    spec: c.GameSpec

    def random_object(self) -> Members:
        def below(count: Value) -> Value:
            code = self.as_int(count, "random.below")
            if (constant_of(count) or 0) < 1:
                self.raise_if(f"{code} < 1", "ValueError: random.below needs a count of 1 or more")
            return self.compute(INT, f"random.below({code})")

        def one_of(mask: Value) -> Value:
            code = self.as_bits(mask, "random.one_of")
            self.raise_if(f"{code} == 0", "ValueError: random.one_of needs a mask with a bit set")
            return self.compute(INT, f"random.one_of({code})")

        def uniform(low: Value = ZERO, high: Value = _ONE) -> Value:
            bounds = ", ".join(self.as_float(x, "random.uniform") for x in (low, high))
            plain = low is ZERO and high is _ONE
            return self.compute(
                FLOAT, "random.uniform()" if plain else f"py::uniform(random, {bounds})"
            )

        def chance(probability: Value) -> Value:
            return self.compute(BOOL, f"random.chance({self.as_float(probability, 'a chance')})")

        return _members(
            "games.Random",
            bits=lambda: self.compute(LONG, "random.bits()"),
            below=below,
            one_of=one_of,
            uniform=uniform,
            chance=chance,
            normal=lambda: self.compute(FLOAT, "random.normal()"),
        )

    def step_object(self) -> Members:
        def row(agent: Value) -> str:
            return self._within(agent, self.spec.agents, "agent")

        def choice(head: Value = ZERO, agent: Value = ZERO) -> Value:
            column = self._within(head, self.spec.head_count, "head")
            return self.compute(INT, f"step.choice({column}, {row(agent)})")

        def value(index: Value = ZERO, agent: Value = ZERO) -> Value:
            column = self._within(index, self.spec.continuous, "continuous action")
            return self.compute(FLOAT, f"step.value({column}, {row(agent)})")

        def reward(amount: Value, agent: Value = ZERO) -> None:
            self.emit(f"step.reward({self.as_float(amount, 'step.reward')}, {row(agent)});")

        def reward_team(amount: Value, team: Value) -> None:
            which = self._within(team, self.spec.team_count, "team")
            self.emit(f"step.reward_team({self.as_float(amount, 'step.reward_team')}, {which});")

        step = _members(
            "games.Step",
            choice=choice,
            value=value,
            reward=reward,
            end=lambda: self.emit("step.end();"),
            remove=lambda agent: self.emit(f"step.remove({row(agent)});"),
            respawn=lambda agent: self.emit(f"step.respawn({row(agent)});"),
            team=lambda agent: self.compute(INT, f"step.team({row(agent)})"),
            reward_team=reward_team,
            alive=lambda agent=ZERO: self.compute(BOOL, f"step.alive({row(agent)})"),
        )
        step.members["random"] = self.random_object()
        return step

    def report_object(self) -> Members:
        def add(name: Value, amount: Value) -> None:
            text = name.value if isinstance(name, Known) else None
            if not (
                isinstance(text, str) and text.isascii() and f"_{text}".isidentifier() and text
            ):
                raise RefusalError(
                    "a metric's name must be a constant of letters, digits and _, as in "
                    'report.add("score", self.score).'
                )
            self.emit(f'report.add("{text}", {self.as_float(amount, "report.add")});')

        return _members("games.Report", add=add)

    def _within(self, index: Value, count: int, what: str) -> str:
        code, at = self.as_int(index, f"the number of the {what}"), constant_of(index)
        if at is not None and 0 <= at < count:
            return code
        if not count:
            raise RefusalError(f"the game has no {what}. Give it one in `spec`.")
        site = self.site(f"IndexError: there is no such {what}, as the game has {count}")
        return self.compute(INT, f"py::within({code}, {count}, raised, {site})").code
