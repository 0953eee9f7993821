"""The part of a reproducer that makes the tensors, in memory as the audit had them."""

import math
import re
import textwrap
from typing import Any

import numpy as np

from ampcheck._errors import InputError
from ampcheck._explain.experiments.memory import depends_on
from ampcheck._explain.script.spelling import source
from ampcheck._explain.script.templates import templates_for
from ampcheck._explain.shrink import period_of
from ampcheck._explain.trial import Trial
from ampcheck._formats import SPELLINGS, Array, format_of, widen
from ampcheck._layouts import INT32_RANGE, extent, far_rows
from ampcheck._oracle.lazy import lazy
from ampcheck._results import Reason
from ampcheck._tensors import OUT, cotangent_name, is_cotangent
from ampcheck._worker.guards import guard_size

WHOLE_WORDS: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
_RESERVED = "mmap.mmap(-1, {bytes}, mmap.MAP_PRIVATE | getattr(mmap, 'MAP_NORESERVE', 0x4000))"
# The script's own names, which an input of a user's op may have too.
_TAKEN = {"kernel", "cotangent", "result", "gradients", "output", "leaves", "each", "out", "before"}
_TAKEN |= {"view", "got", "expected", "compiled", "pullback", "sys", "reserved", "mmap"}


def variable(name: str) -> str:
    """The script's name for an input or a cotangent."""
    if is_cotangent(name):
        return re.sub(r"\W", "_", name.removeprefix("the ").replace(f" of {OUT}", ""))
    return f"{name}_" if name in _TAKEN else name


class Tensors:
    def __init__(self, trial: Trial) -> None:
        call, unused = trial.call, (*trial.returned.unchecked, *trial.returned.detached)
        self.trial, self._call = trial, call
        has_kernel = bool(call.kernel or call.kernel_grad)
        self.templates = templates_for(trial.backend, trial.place, has_kernel)
        # By output, the cotangents that reached the kernel's backward.
        self.cotangents = {name: x for name, x in call.cotangents.items() if name not in unused}
        self.arrays = trial.inputs | {cotangent_name(n): x for n, x in self.cotangents.items()}
        self._index = int(trial.place.partition(":")[2] or 0)
        self.device = self.templates.devices[trial.place != "cpu"].format(index=self._index)
        self._shows_writes = trial.verdict.reason == Reason.WROTE_OUTSIDE

    def dtype(self, dtype: np.dtype[Any]) -> str:
        library = self.templates.library
        if not hasattr(np, dtype.name) and self.templates.dtype.startswith("numpy"):
            return f"ml_dtypes.{dtype.name}"
        if library == "torch" and (fmt := SPELLINGS.get(dtype.name)) and fmt.bits < 8:
            raise InputError("--script cannot spell PyTorch's packed fp4 tensors")
        # JAX has no 64-bit integers unless it is told to.
        narrowed = library == "jax" and dtype.name == "int64"
        return self.templates.dtype.format(name="int32" if narrowed else dtype.name)

    @lazy
    def statements(self) -> str:
        lines = [self.templates.setup.format(device=self.device, index=self._index)]
        for key, x in self.arrays.items():
            name = variable(key)
            if len(values := _listed(x)) > 24:
                text, values = f"{name} = {values}", name
                lines += textwrap.wrap(text, 100, subsequent_indent="    ", **WHOLE_WORDS)
            fields = {"shape": list(x.shape), "dtype": self.dtype(x.dtype), "device": self.device}
            lines.append(f"{name} = {self.templates.tensor.format(values=values, **fields)}")
            if self._needs_memory(key):
                lines.append(self._placed(key))
        return "\n".join(lines).lstrip()

    @property
    def written_outside(self) -> str:
        """An expression for how many elements around the tensors have changed."""
        terms, count = [], f"{self.templates.library}.count_nonzero"
        for key in filter(self._needs_memory, self.arrays):
            name, shape, strides = variable(key), self.arrays[key].shape, self.trial.strides(key)
            own = f"{name}.flatten()[:1]" if extent(shape, strides) == 1 else name
            changed = "" if far_rows(shape, strides) else f" != {self._fill(key)}"
            terms.append(f"int({count}({name}_memory{changed})) - int({count}({own}{changed}))")
        return "sum([\n" + "".join(f"    {term},\n" for term in terms) + "])"

    def _needs_memory(self, key: str) -> bool:
        """Whether the fault may need the tensor's layout, or what lies around it."""
        if not (self.templates.full and self.arrays[key].size):
            return False
        return key in self.trial.odd_layouts or self._shows_writes or depends_on(self.trial, [key])

    def _placed(self, key: str) -> str:
        """Statements that move a tensor into its layout, between guards."""
        x, name, strides = self.arrays[key], variable(key), self.trial.strides(key)
        memory, span = f"{name}_memory", extent(x.shape, strides)
        guard, is_far = guard_size(x.shape, strides), far_rows(x.shape, strides)
        start = (INT32_RANGE if is_far else guard) + (self.trial.layouts.get(key) == "offset")
        size = start + span + guard
        if is_far:
            made = f"reserved = {_RESERVED.format(bytes=size * x.itemsize)}\n"
            made += f"{memory} = {self.templates.reserved.format(x=name)}"
        else:
            filled = str(self.templates.full).format(x=name, size=size, fill=self._fill(key))
            made = f"{memory} = {filled}"
        view = self.templates.view.format(
            x=name,
            memory=memory,
            shape=list(x.shape),
            strides=list(strides),
            start=start,
            itemsize=x.itemsize,
            byte_strides=[each * x.itemsize for each in strides],
            byte_start=start * x.itemsize,
        )
        if span == 1:
            return f"{made}\n{memory}[{start}] = {name}.flatten()[0]\n{name} = {view}"
        return f"{made}\nview = {view}\nview[...] = {name}\n{name} = view"

    def _fill(self, key: str) -> str:
        if not format_of(x := self.arrays[key]):
            return repr(np.array(-3).astype(x.dtype).item())
        # A NaN would hide most writes, since it stays NaN under arithmetic.
        return str(7 + list(self.arrays).index(key)) if self._shows_writes else "nan"


def _listed(x: Array) -> str:
    """A Python list of x's values. What repeats is written once."""
    period = period_of(x)
    values = source((widen(period) if format_of(x) else period).tolist())
    if len(period) == x.size:
        return values
    repeated = f"{values} * {math.ceil(x.size / len(period))}"
    if x.size % len(period):
        return f"({repeated})[:{x.size}]"
    return repeated if len(repeated) < 80 else f"({repeated})"  # so that it can be wrapped
