"""The scaling of observations as a module. The learner adapts its numbers."""

import numpy as np
import torch
from torch import Tensor, nn

from puffer_train.policy.initial import Scaling


class ObservationScaler(nn.Module):
    """Its buffers are those of `schema.OBSERVATION_SCALING`."""

    center: Tensor
    scale: Tensor
    limit: Tensor

    def __init__(self, kind: str | None, scaled: np.ndarray) -> None:
        super().__init__()
        self.kind = kind
        for name, array in Scaling.initial(kind, scaled).arrays().items():
            persistent = Scaling.table[name].saved_in is not None
            self.register_buffer(name, torch.from_numpy(array), persistent=persistent)

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.center) * self.scale).clamp(-self.limit, self.limit)
