"""A function of one 16-bit number has 65,536 results, so large cases look them up."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np

from ampcheck._formats import Array, format_of, widen
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.reference import Estimate, Reference, Shortcut
from ampcheck._tensors import is_gradient

# A gradient and its bound are proportional to the cotangent, until a step underflows.
_LEAST_COTANGENT, _MOST_COTANGENT = 2.0**-40, 2.0**40


class Table:
    def __init__(self, whole: Reference) -> None:
        ((name, x),) = whole.inputs.items()
        fmt = format_of(x)
        assert fmt

        def for_cotangent(size: float) -> dict[str, Estimate]:
            return dataclasses.replace(
                whole,
                inputs={name: fmt.patterns()},
                draw_cotangent=lambda shape: np.full(shape, size),
            ).tight

        self.estimates = for_cotangent(1.0)
        self.proportional = np.ones(2**16, bool)
        for tensor in filter(is_gradient, self.estimates):
            unit = self.estimates[tensor]
            for size in (_LEAST_COTANGENT, _MOST_COTANGENT):
                other = for_cotangent(size)[tensor]
                self.proportional &= np.isfinite(unit.value + unit.error)
                self.proportional &= other.value == size * unit.value
                self.proportional &= np.isclose(other.error, size * unit.error, 1e-9, 0)

    @staticmethod
    def suits(reference: Reference) -> bool:
        arrays = list(reference.inputs.values())
        is_16_bits = len(arrays) == 1 and format_of(arrays[0]) and arrays[0].itemsize == 2
        return bool(is_16_bits and reference.op.pointwise)

    def serving(self, block: Reference) -> Reference:
        return _Tabulated(**block.fields(), table=self, plain=block)


@dataclass(frozen=True)
class _Tabulated(Shortcut):
    table: Table = field(kw_only=True)

    @lazy
    def tight(self) -> dict[str, Estimate]:
        (x,) = self.inputs.values()
        at, found = x.view(np.uint16).astype(np.intp), {}
        for name, each in self.table.estimates.items():
            if is_gradient(name) and self.wrt == ():
                continue
            value, error = (_looked_up(column, at) for column in (each.value, each.error))
            if is_gradient(name):
                cotangent = widen(self.cotangent)
                size = np.abs(cotangent)
                least = size.min() or size.min(where=size != 0, initial=1)
                usual = least >= _LEAST_COTANGENT and size.max() <= _MOST_COTANGENT
                if not (usual and _looked_up(self.table.proportional, at).all()):
                    return self.plain.tight
                value *= cotangent
                error *= size
            found[name] = Estimate(value, error)
        return found


def _looked_up(column: Array, at: Array) -> Array:
    return np.asarray(np.take(column, at, mode="wrap"))  # wrap skips the check of the bounds
