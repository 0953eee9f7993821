"""Precision as data: in which format each tensor is stored, and in which sums are made."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from ampcheck._errors import InputError
from ampcheck._formats import BF16, FORMATS, FP32, Array, Format, format_of
from ampcheck._tensors import OUT, input_name, is_gradient


@dataclass(frozen=True, eq=False)
class Precision:
    tested: Format  # the dtype under test
    inputs: Mapping[str, Format]  # the float ones
    outputs: Mapping[str, Format]  # those that are not in the dtype under test
    accumulator: Format = FP32  # of products, sums and all else inside a sound kernel

    @classmethod
    def of(
        cls, tested: Format, inputs: Mapping[str, Array], outputs: Mapping[str, Format] = {}
    ) -> Self:
        for name, x in inputs.items():
            # A format that is not modelled would be taken for an integer, and misjudged.
            if not format_of(x) and x.dtype.kind not in "iub":
                raise InputError(unknown_dtype(name, x.dtype.name))
        formats = {name: fmt for name, x in inputs.items() if (fmt := format_of(x))}
        return cls(tested, formats, outputs)

    @functools.cached_property
    def working(self) -> Format:
        """What an eager kernel's steps round to. Steps in 8 bits would excuse any fault."""
        usual = (self.tested.stored, self.format_of(OUT).stored, BF16)
        return next(fmt for fmt in usual if not fmt.is_quantized)

    @property
    def declared(self) -> Format:
        """What `rounded` rounds to. A kernel scales a value into a narrow range first."""
        if not self.tested.is_quantized:
            return self.tested
        return dataclasses.replace(self.accumulator, precision=self.tested.precision)

    @property
    def is_low(self) -> bool:
        """Whether the dtype under test has fewer digits than the accumulator."""
        return self.tested.precision < self.accumulator.precision

    def format_of(self, tensor: str) -> Format:
        """An output's format, or a gradient's, which is that of its input."""
        if is_gradient(tensor):
            return self.inputs[input_name(tensor)]
        return self.outputs.get(tensor, self.tested.stored)

    def is_wide(self, fmt: Format) -> bool:
        return fmt.precision > self.working.precision


def unknown_dtype(name: str, dtype: str) -> str:
    return f"{name} is {dtype}, which ampcheck cannot judge. It knows {', '.join(FORMATS)}."
