"""Which keys of a Dict observation the actor sees, and which a critic of its own."""

from collections.abc import Collection
from dataclasses import dataclass

from puffer_train.core.errors import UsageError, did_you_mean
from puffer_train.core.spaces import Spaces, description
from puffer_train.core.spaces.description import PRIVILEGED, Branch, Leaf, Node


@dataclass(frozen=True)
class ObservationKeys:
    """As in [policy]. None is the default: all but the privileged ones, and for a critic all."""

    actor: str | None = None
    critic: str | None = None
    has_critic: bool = False  # or it may have one, if there is anything more for it to see

    def divide(self, usual: Spaces, whole: Spaces, trained: Spaces | None) -> tuple[Spaces, Spaces]:
        """What the actor sees, and what it or the critic does.

        `usual` withholds the privileged parts of `whole`. `trained` are a stored actor's spaces.
        """
        actor = _keeping(whole, "actor", self.actor) if self.actor else usual
        actor = actor.as_trained(trained) if trained else actor
        if not self.has_critic or not isinstance(actor.observation, Branch):
            return actor, actor
        critic = (_keeping(whole, "critic", self.critic) if self.critic else whole).observation
        assert isinstance(critic, Branch)
        both = {
            key: critic.children[key] if _is_withheld(part) else part
            for key, part in actor.observation.children.items()
        }
        seen = Spaces(Branch(critic.kind, both), actor.action, actor.layout.masked)
        return actor, seen if seen.layout != actor.layout else actor


def critic_spaces(seen: Spaces, keys: str | None) -> Spaces:
    """A critic is a policy with one action, and so has only its value to learn."""
    observation = (_keeping(seen, "critic", keys) if keys else seen).observation
    if isinstance(observation, Branch):
        parts = observation.children.items()
        unmasked = {key: _withheld() if _is_mask(part) else part for key, part in parts}
        observation = Branch(observation.kind, unmasked)
    return Spaces(observation, description.choose_action_uses(description.choices(1)), False)


def columns_within(own: Spaces, seen: Spaces, *, images: bool) -> list[slice]:
    """Where its features, or its pixels, lie among those of `seen`, with neighbours joined."""
    places = {part.path: part.columns for part in seen.observation_parts}
    joined: list[slice] = []
    for part in own.observation_parts:
        if (part.leaf.use == "image") == images:
            place = places[part.path]
            start = joined.pop().start if joined and joined[-1].stop == place.start else place.start
            joined.append(slice(start, place.stop))
    return joined


def _keeping(spaces: Spaces, who: str, keys: str) -> Spaces:
    node, key = spaces.observation, f"policy.{who}_observations"
    if not isinstance(node, Branch) or node.kind != "dict":
        raise UsageError(f"{key} names keys of a Dict observation, and this one is no Dict.")
    wanted: Collection[str] = [name.strip() for name in keys.split(",")]
    known = [*map(str, node.children)]
    for name in wanted:
        if name not in known:
            advice = did_you_mean(name, known) or f" It has {', '.join(known)}."
            raise UsageError(f"{key} names '{name}', which is no key of the observation.{advice}")
    kept = {
        name: part if str(name) in wanted or _is_mask(part) else _withheld()
        for name, part in node.children.items()
    }
    own = Spaces(Branch(node.kind, kept), spaces.action, spaces.layout.masked)
    if not own.observation_parts:
        raise UsageError(f"{key} = {keys} leaves the {who} nothing that it can use.")
    return own


def _withheld() -> Leaf:
    return description.unusable(PRIVILEGED)


def _is_withheld(part: Node) -> bool:
    return isinstance(part, Leaf) and part.kind == PRIVILEGED


def _is_mask(part: Node) -> bool:
    return any(leaf.use == "mask" for _, leaf in description.leaves(part))
