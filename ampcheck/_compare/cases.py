"""The spec that a comparison amounts to: the example, and its variations."""

import functools
import inspect
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampcheck._audit.selection import dtype_under_test, format_named
from ampcheck._backends.registry import to_numpy
from ampcheck._compare.variations import (
    VARIATIONS,
    Draw,
    Variation,
    constants,
    free_inputs,
    varied,
    with_noise,
)
from ampcheck._formats import Array, Format, Shape, format_of
from ampcheck._layouts import is_contiguous, overlaps, strides_of
from ampcheck._ops import Op
from ampcheck._ops.user_formula import UserFormula
from ampcheck._spec.cases import Case, Tensor
from ampcheck._spec.schema import Cotangent, Values
from ampcheck._torch.tensors import strides_in_elements

EXAMPLE = "example"
CASES = [EXAMPLE, *VARIATIONS]
_SMALL = 2**20  # elements in all tensors


@dataclass(frozen=True)
class Example:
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

    def op(self, name: str, reference: Callable[..., Any], device: str) -> Op:
        """`reference` takes the arguments and then the state, by position."""
        parameter = inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY)
        parameters = dict.fromkeys(self.arrays, parameter)
        return Op(name, UserFormula(reference, tuple(parameters), parameters, device), mutates=None)

    def cases(self, op: Op, names: Collection[str]) -> list[Case]:
        """Without those that would only repeat the example."""
        found = [self._case(op, EXAMPLE, {}, None)] if EXAMPLE in names else []
        for name, variation in VARIATIONS.items():
            if name in names and self._applies(variation):
                found.append(self._case(op, name, self._draws(variation), variation))
        return found

    @functools.cached_property
    def _free(self) -> list[str]:
        return free_inputs({name: self.arrays[name] for name in self.arguments})

    def _draws(self, variation: Variation) -> dict[str, Draw]:
        chosen = self._free[variation.position :][:1]
        draws = dict.fromkeys(self._free if chosen else [], variation.others)
        draws |= dict.fromkeys(chosen, variation.chosen)
        if variation.constants:
            weights = {*self.trained, *(n for n, x in self.state.items() if x.requires_grad)}
            draws |= dict.fromkeys(constants(self.arrays, self._free, weights), with_noise)
        return {} if variation.keeps_values else draws

    def _applies(self, variation: Variation) -> bool:
        if not variation.keeps_values:
            return bool(self._draws(variation))
        if not variation.layout:
            return bool(self.trained) and (
                variation.cotangent_layout == "expanded" or self._is_small
            )
        is_wanted = variation.only is None or (self._is_small and len(self.arguments) > 1)
        return is_wanted and bool(self._laid_out(variation))

    @property
    def _is_small(self) -> bool:
        """Each case costs a run of the reference, so a large example gets fewer."""
        return sum(x.size for x in self.arrays.values()) <= _SMALL

    def _laid_out(self, variation: Variation) -> list[str]:
        """The arguments on which the variation's layout makes a difference."""
        shapes = {name: self.arrays[name].shape for name in self.arguments}
        return [
            name
            for at, (name, shape) in enumerate(shapes.items())
            if variation.layout and variation.only in (None, at) and self.arrays[name].size
            if not is_contiguous(shape, strides_of(shape, variation.layout))
        ]

    def _case(
        self, op: Op, name: str, draws: Mapping[str, Draw], variation: Variation | None
    ) -> Case:
        inputs, laid_out = {}, self._laid_out(variation) if variation else []
        for key, x in self.arrays.items():
            fmt, layout = format_of(x), _layout_of({**self.arguments, **self.state}[key], x.shape)
            if variation and variation.layout and key in laid_out:
                layout = variation.layout
            elif key in draws and not isinstance(layout, str) and overlaps(x.shape, layout):
                layout = "contiguous"  # new values cannot share memory, as an expanded tensor's do
            make = functools.partial(self._values, name, key, draws.get(key))
            inputs[key] = Tensor(x.shape, Values(), fmt.name if fmt else x.dtype.name, layout, make)
        trained = tuple(key for key in self.arrays if key in self.trained)
        gradients = trained if not variation or variation.gradients else ()
        fields: dict[str, Any] = {"attrs": {}, "tolerances": (), "dtypes": None, "out_dtypes": {}}
        return Case(
            name,
            name,
            0,
            op,
            inputs,
            cotangent=_cotangent(variation.cotangent_layout if variation else "contiguous"),
            length=None,
            gradients=gradients,
            constants=tuple(self.constants),
            tentative=variation is not None,
            made_up=bool(variation and not variation.keeps_values),
            extreme=bool(variation and variation.is_extreme),
            **fields,
        )

    def _values(self, case: str, name: str, draw: Draw | None) -> Array:
        if draw is None:
            return self.arrays[name]
        key = [self.seed % 2**64, zlib.crc32(f"{case}/{name}".encode())]
        return varied(self.arrays[name], draw, np.random.default_rng(key))


def no_such_case(name: object) -> str:
    """Why an example has no case of this name."""
    if VARIATIONS[str(name)].keeps_values:
        return f"the case {name!r} would change no layout, or is only for smaller examples"
    return f"no argument looks like arbitrary data, so there is no case {name!r}"


def _cotangent(layout: str) -> Cotangent:
    values = {"constant": 1} if layout == "expanded" else {}
    return Cotangent.model_validate({"layout": layout, **values})


def _layout_of(x: Any, shape: Shape) -> str | Shape:
    dense = tuple(int(np.prod(shape[axis + 1 :])) for axis in range(x.ndim))
    return "contiguous" if (strides := strides_in_elements(x)) == dense else strides
