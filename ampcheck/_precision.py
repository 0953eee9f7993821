"""Precision as data: in which format each tensor is stored, and in which sums are made."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from ampcheck._errors import InputError
from ampcheck._formats import FORMATS, FP32, Array, Format, format_of
from ampcheck._tensors import input_name, is_gradient


@dataclass(frozen=True, eq=False)
class Precision:
    working: Format  # the dtype under test, to which a kernel's steps may round
    inputs: Mapping[str, Format]  # the float ones
    outputs: Mapping[str, Format]  # those that are not in `working`
    accumulator: Format = FP32  # of products, sums and all else inside a sound kernel

    @classmethod
    def of(
        cls, working: Format, inputs: Mapping[str, Array], outputs: Mapping[str, Format] = {}
    ) -> Self:
        for name, x in inputs.items():
            # A format that is not modelled would be taken for an integer, and misjudged.
            if not format_of(x) and x.dtype.kind not in "iub":
                raise InputError(unknown_dtype(name, x.dtype.name))
        formats = {name: fmt for name, x in inputs.items() if (fmt := format_of(x))}
        return cls(working, formats, outputs)

    def format_of(self, tensor: str) -> Format:
        """A gradient has its input's format."""
        if is_gradient(tensor):
            return self.inputs[input_name(tensor)]
        return self.outputs.get(tensor, self.working)

    def is_wide(self, fmt: Format) -> bool:
        return fmt.precision > self.working.precision


def unknown_dtype(name: str, dtype: str) -> str:
    return f"{name} is {dtype}, which ampcheck cannot judge. It knows {', '.join(FORMATS)}."
