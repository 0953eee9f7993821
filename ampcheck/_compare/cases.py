"""The spec that a comparison amounts to: the example, and its variations."""

import functools
import inspect
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ampcheck._audit.selection import dtype_under_test, format_named
from ampcheck._backends.registry import to_numpy
from ampcheck._compare.domains import Domain, Draw, domains_of
from ampcheck._compare.variations import VARIATIONS, NewLayout, NewValues, varied
from ampcheck._formats import Array, Format, Shape, format_of
from ampcheck._layouts import is_contiguous, overlaps, strides_of
from ampcheck._ops import Op
from ampcheck._ops.user_formula import UserFormula
from ampcheck._spec.cases import Case, Tensor
from ampcheck._spec.schema import Cotangent, Values
from ampcheck._torch.tensors import pytree, strides_in_elements

EXAMPLE = "example"
CASES = [EXAMPLE, *VARIATIONS]
_SMALL = 2**20  # elements in all tensors


@dataclass(frozen=True)
class Example:
    reference: Callable[..., Any]  # it takes the arguments and then the state, by position
    arguments: Mapping[str, Any]  # PyTorch tensors by name
    state: Mapping[str, Any]  # parameters and buffers
    trained: Collection[str]  # those whose gradients are audited
    seed: int
    constants: Collection[str] = ()  # what a kernel may take to be the same in every call

    @functools.cached_property
    def arrays(self) -> dict[str, Array]:
        return {name: to_numpy(x) for name, x in {**self.arguments, **self.state}.items()}

    def tested_format(self, autocast: Any = None, stated: Any = None) -> Format:
        """The dtype under test: autocast's, or that of the tensors."""
        formats = list(filter(None, map(format_of, self.arrays.values())))
        return dtype_under_test([format_named(autocast)] if autocast else formats, stated)

    def op(self, name: str, device: str) -> Op:
        parameter = inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY)
        parameters = dict.fromkeys(self.arrays, parameter)
        formula = UserFormula(self.reference, tuple(parameters), parameters, device)
        return Op(name, formula, mutates=None)

    def cases(self, op: Op, names: Collection[str]) -> list[Case]:
        """Without those that would only repeat the example."""
        found = [self._case(op, EXAMPLE)] if EXAMPLE in names else []
        for name, variation in VARIATIONS.items():
            if name not in names:
                continue
            if isinstance(variation, NewValues):
                if draws := variation.draws(self._domains):
                    case = self._case(op, name, draws=draws)
                    gradients = case.gradients if variation.gradients else ()
                    extreme = variation.is_extreme
                    found.append(replace(case, made_up=True, extreme=extreme, gradients=gradients))
            elif self._changes(variation) and not self._costs_too_much(variation):
                case = self._case(op, name, layouts=self._layouts(variation))
                found.append(replace(case, cotangent=_cotangent(variation.cotangent)))
        return found

    @functools.cached_property
    def _domains(self) -> dict[str, Domain]:
        weights = {*self.trained, *(name for name, x in self.state.items() if x.requires_grad)}
        arguments, state = ({n: self.arrays[n] for n in x} for x in (self.arguments, self.state))
        return domains_of(arguments, state, weights, self._takes_zero)

    def _takes_zero(self, name: str) -> bool:
        tensors = {**self.arguments, **self.state}
        copies = {key: x.detach().clone() for key, x in tensors.items()}
        copies[name][(-1,) * copies[name].ndim] = 0
        try:
            with torch.no_grad():
                results = pytree.tree_leaves(self.reference(*copies.values()))
        except Exception:
            return False
        return all(x.float().isfinite().all() for x in results if x is not None)

    def _changes(self, variation: NewLayout) -> bool:
        if not variation.layout:
            return bool(self.trained)
        is_new = variation.only is None or len(self.arguments) > 1
        return is_new and bool(self._layouts(variation))

    def _costs_too_much(self, variation: NewLayout) -> bool:
        """Each case costs a run of the reference, so a large example strides all or nothing."""
        is_partial = (variation.layout == "strided") != (variation.cotangent == "strided")
        return is_partial and sum(x.size for x in self.arrays.values()) > _SMALL

    def _layouts(self, variation: NewLayout) -> dict[str, str]:
        """The variation's layout, for the arguments on which it makes a difference."""
        shapes = {name: self.arrays[name].shape for name in self.arguments}
        return {
            name: variation.layout
            for at, (name, shape) in enumerate(shapes.items())
            if variation.layout and variation.only in (None, at) and self.arrays[name].size
            if not is_contiguous(shape, strides_of(shape, variation.layout))
        }

    def _case(
        self, op: Op, name: str, draws: Mapping[str, Draw] = {}, layouts: Mapping[str, str] = {}
    ) -> Case:
        inputs = {}
        for key, tensor in {**self.arguments, **self.state}.items():
            x = self.arrays[key]
            fmt, layout = format_of(x), layouts.get(key) or _layout_of(tensor, x.shape)
            if key in draws and not isinstance(layout, str) and overlaps(x.shape, layout):
                layout = "contiguous"  # new values cannot share memory, as an expanded tensor's do
            make = functools.partial(self._values, name, key, draws.get(key))
            inputs[key] = Tensor(x.shape, Values(), fmt.name if fmt else x.dtype.name, layout, make)
        fields: dict[str, Any] = {"attrs": {}, "tolerances": (), "dtypes": None, "out_dtypes": {}}
        return Case(
            *(name, name, 0, op, inputs),
            cotangent=_cotangent("contiguous"),
            length=None,
            gradients=tuple(key for key in self.arrays if key in self.trained),
            constants=tuple(self.constants),
            tentative=name != EXAMPLE,
            **fields,
        )

    def _values(self, case: str, name: str, draw: Draw | None) -> Array:
        if draw is None:
            return self.arrays[name]
        key = [self.seed % 2**64, zlib.crc32(f"{case}/{name}".encode())]
        return varied(self.arrays[name], draw, np.random.default_rng(key))


def no_such_case(name: object) -> str:
    """Why an example has no case of this name."""
    if isinstance(VARIATIONS[str(name)], NewLayout):
        return f"the case {name!r} would change no layout, or is only for smaller examples"
    return f"no argument looks like arbitrary data, so there is no case {name!r}"


def _cotangent(layout: str) -> Cotangent:
    values = {"constant": 1} if layout == "expanded" else {}
    return Cotangent.model_validate({"layout": layout, **values})


def _layout_of(x: Any, shape: Shape) -> str | Shape:
    dense = tuple(int(np.prod(shape[axis + 1 :])) for axis in range(x.ndim))
    return "contiguous" if (strides := strides_in_elements(x)) == dense else strides
