"""The dot product of NVIDIA's tensor cores, bit for bit.

They add a block of exact products to the accumulator, and truncate where other hardware rounds. So
a long sum of positive terms comes out low. The figures reproduce the results that Faizan A. Khattak
and Mantas Mikaitis recorded on these cards (north-numerical-computing/MATLAB-tensor-core).
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import FP32, TF32, Array
from ampcheck._oracle.values import Provenance, Value

_LEAST_SHARED_EXPONENT = -133
_NO_EXPONENT = -1000  # of a zero, which takes no part
# fp8 tensor cores keep so few bits that a sound kernel adds their sums into fp32 this often.
PROMOTION = 128


@dataclass(frozen=True)
class TensorCore:
    block: int  # products that are added at once
    fraction_bits: int  # kept of each, below the block's largest exponent
    promotion: int | None = None  # terms after which the kernel adds the sum into fp32

    def dot(
        self, a: Array, b: Array, start: Array, least_exponent: int = FP32.min_exponent
    ) -> Array:
        """start + Σ a·b over the last axis. `least_exponent` is that of the operands' format."""
        if self.promotion:
            a, b = (_in_blocks(x, self.promotion, 0.0) for x in (a, b))
            each = dataclasses.replace(self, promotion=None)
            return np.asarray(start + each.dot(a, b, np.zeros(a.shape[:-1]), least_exponent).sum(0))
        products = _in_blocks(a * b.astype(np.float64), self.block, 0.0)
        # A product is not normalised, and a subnormal has the format's least exponent.
        exponents = sum(np.maximum(_exponent(x), least_exponent) for x in (a, b))
        exponents = np.where((a == 0) | (b == 0), _NO_EXPONENT, exponents)
        largest = _in_blocks(exponents, self.block, _NO_EXPONENT).max(axis=-1)
        largest = np.maximum(largest, _LEAST_SHARED_EXPONENT)
        total, kept = start.astype(np.float64), min(self.fraction_bits, 23) + 1
        for terms, exponent in zip(products, largest, strict=True):
            shift = self.fraction_bits - np.maximum(exponent, _exponent(total))
            aligned = np.trunc(np.ldexp(terms, shift[..., None])).sum(axis=-1)
            fraction, power = np.frexp(aligned + np.trunc(np.ldexp(total, shift)))
            total = np.ldexp(np.trunc(np.ldexp(fraction, kept)), power - kept - shift)
        return total


def _in_blocks(terms: Array, block: int, fill: float) -> Array:
    """[blocks, ..., terms of a block]"""
    widths = [*[(0, 0)] * (terms.ndim - 1), (0, -terms.shape[-1] % block)]
    padded = np.pad(terms, widths, constant_values=fill)
    return np.moveaxis(padded.reshape(*terms.shape[:-1], -1, block), -2, 0).copy()


def _exponent(x: Array) -> Array:
    return np.where(x == 0, _NO_EXPONENT, np.frexp(x)[1] - 1)


_AMPERE = {"fp16": TensorCore(8, 24), "bf16": TensorCore(8, 24), TF32.name: TensorCore(4, 24)}
_HOPPER = {"fp16": TensorCore(16, 25), "bf16": TensorCore(16, 25), TF32.name: TensorCore(8, 25)}

# By card, oldest first, and by the operands' format.
CARDS = {
    "V100": {"fp16": TensorCore(4, 23)},
    "A100": _AMPERE,
    "Ada": _AMPERE | {"fp8": TensorCore(16, 13)},
    "H100": _HOPPER | {"fp8": TensorCore(32, 13)},
    "B200": _HOPPER,
}


def least_accurate(format_name: str) -> TensorCore | None:
    """The oldest card that takes the format. Every later one loses less."""
    return next((cores[format_name] for cores in CARDS.values() if format_name in cores), None)


FP8_CORE = dataclasses.replace(CARDS["Ada"]["fp8"], promotion=PROMOTION)


def takes_fp8(operands: Sequence[Value]) -> bool:
    """Whether a product may run on fp8 tensor cores. fp4 fits them too."""
    return all(Provenance.QUANTIZED in each.provenance for each in operands)


def trunc_tf32(x: Array) -> Array:
    """What bare tensor cores do to an fp32 operand."""
    return np.asarray(x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def round_tf32(x: Array) -> Array:
    """What libraries do to it first. Ties go away from zero."""
    return trunc_tf32(np.asarray(x.view(np.uint32) + np.uint32(0x1000)))


TO_TF32 = round_tf32, trunc_tf32
