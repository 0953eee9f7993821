"""A function of one 16-bit number has 65,536 results, so large cases look them up."""

import numpy as np

from ampcheck._formats import Array, format_of, widen
from ampcheck._ops import Variant
from ampcheck._oracle.arithmetic import Arithmetic
from ampcheck._oracle.bounds import Bounds
from ampcheck._oracle.budgets import near_a_jump
from ampcheck._oracle.reference import Reference, Tensors, directly
from ampcheck._oracle.values import Provenance
from ampcheck._tensors import is_gradient

# A gradient and its bound are proportional to the cotangent, until a step underflows.
_LEAST_COTANGENT, _MOST_COTANGENT = 2.0**-40, 2.0**40


class Table:
    """A `Method` for one case's blocks. It looks up the tight bound, and computes the rest."""

    def __init__(self, whole: Reference) -> None:
        ((name, x),) = whole.inputs.items()
        fmt = format_of(x)
        assert fmt

        def for_cotangent(size: float) -> Reference:
            constant = whole.but(draw_cotangent=lambda _, shape, __: np.full(shape, size))
            return constant.but(inputs={name: fmt.patterns()})

        every = for_cotangent(1.0)
        self._attrs, self._estimates = whole.attrs, every.tight
        # Find the inputs near a discontinuity once, since doing it in every block would be slow.
        self._jumps = {name: near_a_jump(every, name) for name in self._estimates}
        self._proportional = np.ones(2**16, bool)
        for tensor in filter(is_gradient, self._estimates):
            unit = self._estimates[tensor]
            for size in (_LEAST_COTANGENT, _MOST_COTANGENT):
                other = for_cotangent(size).tight[tensor]
                self._proportional &= np.isfinite(unit.value + unit.error)
                self._proportional &= other.value == size * unit.value
                self._proportional &= np.isclose(other.error, size * unit.error, 1e-9, 0)

    @staticmethod
    def suits(reference: Reference) -> bool:
        arrays = list(reference.inputs.values())
        is_16_bits = len(arrays) == 1 and format_of(arrays[0]) and arrays[0].itemsize == 2
        return bool(is_16_bits and reference.op.pointwise)

    def __call__(self, block: Reference, arithmetic: Arithmetic, variant: Variant) -> Tensors:
        if not (arithmetic == Bounds(block.precision) and block.attrs == self._attrs):
            return directly(block, arithmetic, variant)
        (x,) = block.inputs.values()
        at, found = x.view(np.uint16).astype(np.intp), {}
        for name, each in self._estimates.items():
            if is_gradient(name) and not block.wants_gradients:
                continue
            value, error = (_look_up(column, at) for column in (each.value, each.error))
            if is_gradient(name):
                cotangent = widen(block.cotangent)
                size = np.abs(cotangent)
                least = size.min() or size.min(where=size != 0, initial=1)
                usual = least >= _LEAST_COTANGENT and size.max() <= _MOST_COTANGENT
                if not (usual and _look_up(self._proportional, at).all()):
                    return directly(block, arithmetic, variant)
                value *= cotangent
                error *= size
            jumps = self._jumps[name]
            is_smooth = jumps is None or not _look_up(jumps, at).any()
            provenance = each.provenance & ~Provenance.JUMP if is_smooth else each.provenance
            found[name] = each.but(value=value, error=error, provenance=provenance)
        return found


def _look_up(column: Array, at: Array) -> Array:
    return np.asarray(np.take(column, at, mode="wrap"))  # wrap skips the check of the bounds
