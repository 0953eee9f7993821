"""A kernel's IR for one signature, and the interpreters that run it."""

import contextlib
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ampcheck._triton import Launches
from ampcheck._triton.constants import Constants
from ampcheck._triton.exact import ExactInterpreter
from ampcheck._triton.exact_gangs import ExactGangInterpreter
from ampcheck._triton.gang_memory import OneAtATime
from ampcheck._triton.gangs import GangInterpreter
from ampcheck._triton.hints import VECTOR_BYTES
from ampcheck._triton.interpreter import Interpreter
from ampcheck._triton.ttir import Module, parse

_TF32_DOT = re.compile(r"tt\.dot .*= tf32\b.* : tensor<[\dx]+f32> \* .*?(?:(#loc\d*)\))?$", re.M)


@dataclass(eq=False)
class Kernel:
    name: str
    text: str
    flushes: bool
    constants: Constants
    dots: set[tuple[str, int]]  # the lines that call `tl.dot`
    library: Path  # a fault is placed at the innermost line outside it
    _interpreters: dict[type, Interpreter] = field(default_factory=dict, init=False)
    _variants: dict[str, "Kernel"] = field(default_factory=dict, init=False)

    @functools.cached_property
    def module(self) -> Module:
        return parse(self.text)

    def launch(self, grid: Sequence[int], arguments: Sequence[Any], launches: Launches) -> float:
        """Returns the highest forecast of its work that was made."""
        if launches.in_gangs:
            with contextlib.suppress(OneAtATime):
                together = ExactGangInterpreter if launches.exact else GangInterpreter
                return self._interpreter(together).launch(grid, arguments, launches)
        alone = ExactInterpreter if launches.exact else Interpreter
        return self._interpreter(alone).launch(grid, arguments, launches)

    def _interpreter(self, kind: Any) -> Interpreter:
        if kind not in self._interpreters:
            last = self.constants if issubclass(kind, ExactInterpreter) else self.flushes
            self._interpreters[kind] = kind(self.name, self.module, self.library, last)
        return self._interpreters[kind]

    @functools.cached_property
    def sees_addresses(self) -> bool:
        return "tt.ptr_to_int" in self.text or "tt.int_to_ptr" in self.text

    @functools.cached_property
    def alignment(self) -> int:
        """The greatest power of two by which its hints can tell one address from another."""
        hinted = " ".join(re.findall(r"tt\.divisibility = dense<(.*?)>", self.text))
        return max([VECTOR_BYTES, *(int(n) & -int(n) for n in re.findall(r"\d+", hinted))])

    @functools.cached_property
    def tf32(self) -> dict[str, str]:
        """By location, each TF32 product: "dot" for a `tl.dot`, "sum" for one made of a sum."""
        lines = {x: next(self.module.lines_of(x), None) for x in _TF32_DOT.findall(self.text)}
        return {x: "dot" if line in self.dots else "sum" for x, line in lines.items()}

    def without_tf32(self, kind: str) -> "Kernel":
        def exact(dot: re.Match[str]) -> str:
            return dot[0].replace("= tf32", "= ieee") if self.tf32[dot[1] or ""] == kind else dot[0]

        if kind in self.tf32.values() and kind not in self._variants:
            self._variants[kind] = replace(self, text=_TF32_DOT.sub(exact, self.text))
        return self._variants.get(kind, self)
