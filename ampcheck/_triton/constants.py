"""A kernel's float constants as its source has them. In the IR they are rounded to their types."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np

from ampcheck._formats import FP32, SPELLINGS, USUAL, Format


@dataclass
class Constants:
    written: set[tuple[float, Format]] = field(default_factory=set)
    _found: set[tuple[float, Format]] = field(default_factory=set)
    _has_strangers: bool = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """A context in which the constants that Triton's compiler makes are noted."""
        from triton.language.semantic import TritonSemantic

        make = TritonSemantic.scalar_constant

        def noted(semantic: Any, value: Any, dtype: Any) -> Any:
            made, fmt = make(semantic, value, dtype), SPELLINGS.get(dtype.name)
            if fmt in USUAL and math.isfinite(number := float(getattr(value, "value", value))):
                self.written.add((number, fmt))
            return made

        with patch.object(TritonSemantic, "scalar_constant", noted):
            yield

    def unrounded(self, value: float, fmt: Format) -> float:
        """What was written for a constant of the IR, which may have been cast since."""
        cast = {(x, to) for x, to in self.written if fmt.nearest(to.nearest(x)) == value}
        sources = {each for each in cast if each[1] is fmt} or cast
        numbers = sorted(x for x, _ in sources)
        if numbers and np.isclose(numbers[0], numbers[-1], 2 * FP32.unit_roundoff, 0):
            self._found |= sources
            return numbers[0]
        self._has_strangers |= fmt is not FP32 and not sources and 0 < abs(value) < math.inf
        return value

    @property
    def are_all_known(self) -> bool:
        """False if the compiler has folded or merged constants that it had rounded to 16 bits."""
        lost = (to is not FP32 and to.nearest(x) != x for x, to in self.written - self._found)
        return not (self._has_strangers or any(lost))
