"""Comparing an operator with its definition in float64."""

from dataclasses import dataclass

import torch

from puffer_train import ops

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
TOLERANCE = {F32: 1e-5, BF16: 1e-2, F16: 2e-3}


@dataclass
class Backend:
    name: str

    @property
    def device(self):
        return torch.device("cuda:0" if self.name == "cuda" else "cpu")

    def size(self, real, emulated):
        """The emulator runs a thread at a time, so it gets the smaller of two sizes."""
        return emulated if self.name == "emulated" else real

    def normal(self, *shape, dtype=F32, scale=1.0, mean=0.0, layout="dense"):
        return self.place((torch.randn(shape) * scale + mean).to(dtype), layout)

    def flags(self, *shape, chance, layout="dense"):
        return self.place(torch.rand(shape) < chance, layout)

    def place(self, x, layout="dense"):
        """On the device: dense; sliced from wider rows at an odd offset; or transposed."""
        x = x.to(self.device)
        if layout == "transposed":
            order = list(reversed(range(x.dim())))
            return x.permute(order).contiguous().permute(order)
        if layout == "sliced":
            filler = torch.nan if x.is_floating_point() else 1
            wider = x.new_full([size + 3 for size in x.shape], filler)
            return wider[tuple(slice(1, size + 1) for size in x.shape)].copy_(x)
        return x


def exact(x):
    """A copy on the CPU, with floats in float64."""
    if not isinstance(x, torch.Tensor):
        return x
    return x.detach().to("cpu", torch.float64 if x.is_floating_point() else x.dtype, copy=True)


def assert_near(found, expected, tolerance, what=""):
    """By relative L2 error. NaN fails."""
    assert found.shape == expected.shape, what
    error, size = (exact(found) - exact(expected)).norm(), exact(expected).norm()
    assert error <= tolerance * size, f"{what}: off by {error / size:.2e}"


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_matches_float64(name, arguments, wrt, dtype=F32, upstream_layout="dense", used=None):
    """The results, and the gradients of the arguments named in `wrt` under random upstream ones."""
    given = {k: v.detach().requires_grad_() if k in wrt else v for k, v in arguments.items()}
    wide = {k: exact(v).requires_grad_() if k in wrt else exact(v) for k, v in arguments.items()}
    found = as_tuple(getattr(ops, name)(**given))
    expected = as_tuple(getattr(ops.reference, name)(**wide))
    for number, pair in enumerate(zip(found, expected, strict=True)):
        assert_near(*pair, TOLERANCE[dtype], f"result {number}")
    if not wrt:
        return found
    used = used or [number for number, result in enumerate(expected) if result.requires_grad]
    place = Backend(found[0].device.type).place
    upstream = [
        place(torch.randn(found[i].shape).to(found[i].dtype), upstream_layout) for i in used
    ]
    gradients = torch.autograd.grad([found[i] for i in used], [given[k] for k in wrt], upstream)
    true = torch.autograd.grad(
        [expected[i] for i in used],
        [wide[k] for k in wrt],
        [exact(x) for x in upstream],
        materialize_grads=True,
    )
    for key, gradient, expectation in zip(wrt, gradients, true, strict=True):
        assert_near(gradient, expectation, TOLERANCE[dtype], f"gradient of {key}")
    return found
