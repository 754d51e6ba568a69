"""The name of the processor that a run computes on."""


class Device(str):
    """ "cpu" or "cuda:N". It needs no torch, and torch takes it as it takes any device's name."""

    __slots__ = ()

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    @property
    def index(self) -> int:  # type: ignore[override]
        return int(self.partition(":")[2] or 0)


CPU = Device("cpu")
