"""How far the fused GPU engine may be from float64, derived from where its kernels round.

Counting roundings along a path bounds nothing useful: sums cancel, equal inputs round alike, and
the slopes of relu and of MinGRU's candidate jump at 0. So the errors are carried through the
network itself. `Rounding` computes in float64, but rounds to bfloat16's 8 bits wherever the kernels
do, on a grid that is stretched at random. Each such run is one that a right kernel might have
given, and their spread about the exact result is the tolerance. No kernel's output has a say in it.

| source of error                    | size                       | where it is counted |
| ---------------------------------- | -------------------------- | ------------------- |
| inputs, activations and squares    | 2⁻⁸ of each                | `Rounding`          |
| a gated delta layer's projection   | 2⁻⁸ of each                | `Rounding`          |
| their gradients, and the products' | 2⁻⁸ of each                | `Rounding`          |
| a block's share of a gradient      | 2⁻⁸ of each                | `Rounding`          |
| tanh.approx in every sigmoid       | 2⁻¹¹ of tanh, all one way  | `Rounding`          |
| float32 sums, ex2, lg2, rcp, rsqrt | 2⁻²² at most for each      | `FLOAT32`           |

The last row is 2¹⁴ times smaller than the first, so the order in which tensor cores add does not
matter. It shows only in results that no rounding reaches, such as the share of clipped rows.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import torch

from puffer_train.ops import reference
from puffer_train.policy.arithmetic import Arithmetic

TANH = 2.0**-11
FLOAT32 = 64 * 2.0**-22  # no result is more than 64 float32 operations past its last rounding
BUNDLE = 4  # sequences: a block takes this many at least
RUNS = 48
# A Gaussian vector's length passes its root mean square by this many of its largest deviation
# with a chance below exp(−5² / 2). A single number is thus allowed six deviations, which with 48
# runs to measure them a right kernel passes once in four million.
MARGIN = 5


def is_delta_projection(weight):
    """A gated delta layer's first matrix has, for a head, 32 rows each of q, k and v, and 2."""
    return len(weight) == 98 * -(-weight.shape[1] // 32)


class Rounding(Arithmetic):
    def __init__(self, seed):
        self.random, self.normed = torch.Generator().manual_seed(seed), None
        tanh_error = TANH if seed % 2 else -TANH

        def with_rough_gates(operator, place):
            def call(*arguments):
                # What moves tanh(x / 2) by a share e of itself is a change of e · sinh(x) in x.
                combined = arguments[place].data
                combined += tanh_error * combined.sinh()
                return operator(*arguments)

            return call

        own = {
            "rmsnorm": self.rmsnorm,
            "mingru_scan": with_rough_gates(reference.mingru_scan, 0),
            "mingru_gate": with_rough_gates(reference.mingru_gate, 1),
        }
        super().__init__(SimpleNamespace(**vars(reference) | own))

    def rmsnorm(self, x, weight, eps):
        squares = self.stored(x).square()
        squares.data = self.rounded(squares.data)
        inverse = (squares.mean(-1, keepdim=True) + eps).rsqrt()
        self.normed = x * self.with_rounded_gradient(inverse.expand_as(x))
        return self.normed

    def linear(self, x, weight):
        if x is not self.normed:  # a layer multiplies first and divides by the norm afterwards
            self.stored(x)
        sequences, steps, width = x.shape
        bundles = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -sequences % BUNDLE))
        bundles = bundles.view(-1, BUNDLE * steps, width)
        # A block has one bundle, or several whose shares add up before they are rounded.
        whole = self.with_rounded_gradient(weight.T)
        shares = self.with_rounded_gradient(whole.expand(len(bundles), -1, -1))
        product = (bundles @ shares).view(-1, steps, len(weight))[:sequences]
        product = product.clone()
        if x is self.normed and is_delta_projection(weight):
            return self.stored(product)
        return self.with_rounded_gradient(product)

    def rounded(self, x):
        stretch = 2 ** torch.rand((), generator=self.random).item()
        return (x * stretch).bfloat16().double() / stretch

    def stored(self, x):
        x.data.copy_(self.rounded(x.data))
        return self.with_rounded_gradient(x)

    def with_rounded_gradient(self, x):
        if x.requires_grad:
            x.register_hook(self.rounded)
        return x


@dataclass
class Expected:
    exact: torch.Tensor
    errors: torch.Tensor  # (RUNS, *exact.shape)

    @property
    def bound(self):
        """On the length of the error as a whole."""
        rows = self.errors.reshape(RUNS, -1)
        variances = torch.linalg.eigvalsh(rows @ rows.T / RUNS).clamp(min=0)
        return variances.sum().sqrt() + MARGIN * variances[-1].sqrt() + FLOAT32 * self.exact.norm()

    @property
    def bounds(self):
        """On each element's error."""
        return (1 + MARGIN) * self.errors.square().mean(0).sqrt() + FLOAT32 * self.exact.abs()


def expectations(compute):
    """`compute(arithmetic)` gives float64 tensors by name."""
    exact, runs = compute(Arithmetic()), [compute(Rounding(seed)) for seed in range(RUNS)]
    return {
        name: Expected(x, torch.stack([run[name] - x for run in runs])) for name, x in exact.items()
    }


def assert_within_rounding(found, expected, each_element=False):
    """Prints every tensor's error beside its bound, and names all that pass it. NaN fails."""
    faults = []
    for name, tensor in found.items():
        exact, bound = expected[name].exact, expected[name].bound
        error, size = tensor.cpu().double() - exact, exact.norm()
        line = f"{name}: error {error.norm() / size:.1e}, bound {bound / size:.1e}"
        within = error.norm() <= bound
        if each_element:
            bounds = expected[name].bounds
            line += f", worst element at {(error.abs() / bounds).nan_to_num().max():.2f} of its own"
            within &= (error.abs() <= bounds).all()
        print(line)
        faults += [] if within else [line]
    assert not faults, "beyond rounding, relative to each tensor's length:\n" + "\n".join(faults)
