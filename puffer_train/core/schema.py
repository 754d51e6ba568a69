"""Observations and actions as the trainer sees them: flat rows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """The widths of one agent's rows.

    An observation is `features` float32 numbers and `pixels` bytes. An action is float32: one
    index per discrete head, then the continuous values as sampled, where ±1 stands for the bounds.
    A policy's head is every discrete head's logits, then the continuous means. A mask has one flag
    per logit, true where the action is legal.
    """

    features: int
    heads: tuple[int, ...] = ()
    continuous: int = 0
    masked: bool = False
    pixels: int = 0

    @property
    def logits(self) -> int:
        return sum(self.heads)

    @property
    def head_size(self) -> int:
        return self.logits + self.continuous

    @property
    def action_size(self) -> int:
        return len(self.heads) + self.continuous
