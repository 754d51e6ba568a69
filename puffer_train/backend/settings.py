"""The continuous settings, as data on the device, so that changing one compiles nothing."""

import math

import torch
from torch import Tensor

# The order of `struct Settings` in csrc/settings.h.
NAMES = (
    "clip_coef",
    "vf_clip_coef",
    "vf_coef",
    "ent_coef",
    "learning_rate",
    "vector_learning_rate",
    "momentum",
    "max_grad_norm",
    "gamma",
    "gae_lambda",
    "vtrace_rho_clip",
    "vtrace_c_clip",
    "reward_clip",
    "prio_alpha",
    "prio_beta",
)


class Settings:
    """The values in force: rates are after annealing, and a limit that is off is infinite."""

    def __init__(self, device: torch.device) -> None:
        self.data = torch.zeros(len(NAMES), device=device)

    def __getitem__(self, name: str) -> Tensor:
        """A 0-d view."""
        return self.data[NAMES.index(name)]

    def __setitem__(self, name: str, value: float | None) -> None:
        self[name].fill_(math.inf if value is None else value)

    @property
    def loss_coefficients(self) -> Tensor:
        """`clip_coef`, `vf_clip_coef`, `vf_coef` and `ent_coef`."""
        return self.data[:4]
