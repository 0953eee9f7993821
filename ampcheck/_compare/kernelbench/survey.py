"""What a problem makes at some sizes, and what judging it would cost. Nothing is allocated."""

import contextlib
import itertools
import math
import operator
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from ampcheck._compare.kernelbench.meta import OnMeta, Op, Shape, TooLong
from ampcheck._compare.kernelbench.plan import assumption
from ampcheck._compare.kernelbench.problem import listed_by
from ampcheck._compare.kernelbench.source import Source, as_setting, seed_all
from ampcheck._compare.reach import positional_names
from ampcheck._errors import line_in

# Costs are in elements. An op costs as much as 512 of those, and 256 multiplications as one.
_OP, _PRODUCTS = 2**9, 256
_MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}
_ALONG_AN_AXIS = {"_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cumprod", "logcumsumexp"}
_PICKING = {"index", "index_select", "gather", "embedding"}
_INCIDENTAL = {"clone", "_to_copy", "_unsafe_view", *_MATRIX_PRODUCTS}  # chosen by shape
_SHORTEST_REDUCTION = 12


@dataclass
class Survey:
    """Tensors go by their names, and results as in `mm#2`."""

    inputs: dict[str, Shape] = field(default_factory=dict)
    weights: dict[str, Shape] = field(default_factory=dict)
    results: dict[str, Shape] = field(default_factory=dict)
    reductions: dict[str, int] = field(default_factory=dict)  # their lengths
    products: set[str] = field(default_factory=set)  # the reductions that are contractions
    variables: dict[str, Any] = field(default_factory=dict)  # module-level numbers and shapes
    cost: int = 0
    largest: int = 0  # elements in one tensor
    is_assumed: bool = True
    is_too_long: bool = False
    # What ended it early: a mistake, or an op that needs values. A real run will tell which.
    error: str | None = None

    @classmethod
    def of(cls, source: Source, seed: int, assume: str | None) -> "Survey":
        found, mode = cls(), OnMeta()
        try:
            with mode.entered():
                found._follow(source, seed, assume, mode)
        except TooLong:
            found.is_too_long = True
        except (Exception, SystemExit) as error:
            found.error = f"{type(error).__name__} at {line_in(str(source.path), error)}"
        found._count(mode)
        return found

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return self.inputs | self.weights | self.results

    @cached_property
    def extents(self) -> dict[tuple[str, str, int], int]:
        """All that a kernel may know of the sizes: lengths, strides, and numbers of rows."""
        found = {(name, "reduced", 0): length for name, length in self.reductions.items()}
        for name, shape in self.shapes.items():
            for kind, lengths in [
                ("length", shape),
                ("rows", itertools.accumulate(shape, operator.mul)),
                ("stride", itertools.accumulate(reversed(shape), operator.mul)),
            ]:
                found |= {(name, kind, at): length for at, length in enumerate(lengths)}
            found[name, "elements", 0] = math.prod(shape)
        return found

    def stands_for(self, stated: "Survey") -> bool:
        """Whether it is the same computation, with no axis or reduction shrunk to nothing."""
        if self.error not in (None, stated.error) or self.is_assumed < stated.is_assumed:
            return False
        is_whole = not any(x.error or x.is_too_long for x in (self, stated))
        if self.weights.keys() != stated.weights.keys() or (is_whole and self._ops != stated._ops):
            return False
        for name in self.shapes.keys() & stated.shapes:
            pairs = zip(self.shapes[name], stated.shapes[name], strict=False)
            if any(new < min(old, 2) for new, old in pairs):
                return False
        return all(
            self.reductions.get(name, 1) >= min(length // 2, _SHORTEST_REDUCTION)
            for name, length in stated.reductions.items()
            if name in self.results and name not in stated.products
        )

    @property
    def _ops(self) -> set[str]:
        return {name.partition("#")[0] for name in self.results} - _INCIDENTAL

    def _follow(self, source: Source, seed: int, assume: str | None, mode: OnMeta) -> None:
        seed_all(seed)
        found = source.run("Model", "get_init_inputs", "get_inputs")
        self.variables = {n: x for n in found if (x := as_setting(found[n])) is not None}
        inputs = listed_by(found, "get_inputs")
        self.inputs = {f"arg{at}": _shape(x) for at, x in enumerate(inputs) if torch.is_tensor(x)}
        model = found["Model"](*listed_by(found, "get_init_inputs"))
        positional = positional_names(model)
        names = [positional.get(at, f"arg{at}") for at in range(len(inputs))]
        given = zip(names, inputs, strict=True)
        self.inputs = {name: _shape(x) for name, x in given if torch.is_tensor(x)}
        with contextlib.suppress(Exception):  # a real run words the mistake
            self.is_assumed = not assume or bool(assumption(assume, names)(*inputs))
        try:
            mode.call(model, inputs)
        finally:  # a lazy module has its weights only now
            own = itertools.chain(model.named_parameters(), model.named_buffers())
            self.weights = {n: _shape(x) for n, x in own if not torch.nn.parameter.is_lazy(x)}

    def _count(self, mode: OnMeta) -> None:
        seen, work = Counter[str](), _OP * len(mode.ops)
        for op in mode.ops:
            seen[op.name] += 1
            if not op.results:
                continue
            self.results[name := f"{op.name}#{seen[op.name]}"] = op.results[0]
            if op.name == "native_group_norm":  # its groups and their channels are axes to a kernel
                channels, _, groups = op.arguments[4:7]
                self.results[f"{name} groups"] = groups, channels // groups
            if length := _contracted(op):
                is_transposed = op.name == "convolution" and op.arguments[6]
                steps = math.prod(op.operands[0] if is_transposed else op.results[0])
                work += steps * length // _PRODUCTS
                self.products.add(name)
            if (length := length or _reduced(op)) > 1:
                self.reductions[name] = length
        counts = list(map(math.prod, self.shapes.values()))
        self.largest = max([mode.largest, *counts])
        self.cost = max(work + sum(counts), self.largest)


def _shape(x: Any) -> Shape:
    return tuple(x.shape)


def _contracted(op: Op) -> int:
    """The terms in each sum of a product or a convolution. 0 for another op."""
    if op.name == "convolution":
        return math.prod(op.operands[1][1:])
    return op.operands[-2][-1] if op.name in _MATRIX_PRODUCTS else 0


def _reduced(op: Op) -> int:
    """The elements that go into one result, or into one of a norm's statistics."""
    if not (op.operands and op.operands[0]) or op.name in _PICKING or op.name.startswith("new_"):
        return 0
    if op.name in _ALONG_AN_AXIS:
        return int(op.operands[0][op.arguments[1]])
    return math.prod(op.operands[0]) // min(filter(None, map(math.prod, op.results)), default=1)
