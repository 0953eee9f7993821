"""An example call, and the cases that are made from it."""

import functools
import inspect
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ampcheck._backends.registry import to_numpy
from ampcheck._compare.domains import Domain, Draw, domains_of
from ampcheck._compare.flatten import Flat
from ampcheck._compare.pairing import Pair
from ampcheck._compare.variations import VARIATIONS, NewLayout, NewValues, varied
from ampcheck._errors import InputError
from ampcheck._formats import Array, Shape, format_of
from ampcheck._layouts import is_contiguous, overlaps, strides_of
from ampcheck._ops import Op
from ampcheck._ops.registry import UserFormula
from ampcheck._spec.cases import Case, Tensor
from ampcheck._spec.schema import Cotangent, Values
from ampcheck._torch.tensors import pytree, strides_in_elements
from ampcheck._usercode import LiveCode

EXAMPLE = "example"
CASES = [EXAMPLE, *VARIATIONS]
_SMALL = 2**20  # elements in all tensors


@dataclass(frozen=True)
class Example:
    name: str
    reference: Flat
    # The reference's weights that each case has as inputs. None: the kernel lacks that one.
    weights: Mapping[str, Pair | None]
    seed: int
    gradients: bool
    may_overwrite: Collection[str] = ()
    may_cache_weights: bool = False  # even those that are trained, which an optimizer would change

    @functools.cached_property
    def code(self) -> LiveCode:
        """The reference, as a function of `tensors` by position."""
        own, function = [Pair(name, name) for name in self.weights], self.reference.function
        return LiveCode(self.reference.taking(own), getattr(function, "forward", function))

    @functools.cached_property
    def tensors(self) -> dict[str, Any]:
        return self._arguments | {name: self.reference.state[name] for name in self.weights}

    @functools.cached_property
    def arrays(self) -> dict[str, Array]:
        return {name: to_numpy(x) for name, x in self.tensors.items()}

    @functools.cached_property
    def place(self) -> str:
        if not self.tensors:
            raise InputError("there is no fp16, bf16, fp32 or integer tensor to run the kernel on")
        # PyTorch lets a 0-d tensor on the CPU meet any other, as an optimizer's step count does.
        places = sorted({str(x.device) for x in self.tensors.values() if x.ndim or not x.is_cpu})
        if len(places) > 1:
            raise InputError(f"the tensors are on {' and '.join(places)}. Put them on one device.")
        return places[0] if places else "cpu"

    def case(self, name: str) -> Case | None:
        """None if it would only repeat another."""
        variation = VARIATIONS.get(name)
        if isinstance(variation, NewValues):
            draws = variation.draws(self._domains)
            case = replace(self._case(name, draws, {}), made_up=True, extreme=variation.is_extreme)
            return replace(case, gradients=self._trained * variation.gradients) if draws else None
        if isinstance(variation, NewLayout):
            layouts = self._layouts(variation)
            case = replace(self._case(name, {}, layouts), cotangent=_cotangent(variation.cotangent))
            return case if (layouts if variation.layout else self._trained) else None
        return self._case(name, {}, {})

    def omitted_cases(self) -> dict[str, str]:
        """Why each was left out that applies. Every case costs a run of the reference."""
        growing = NewValues("", factor=32).candidates(self._domains)
        names = [f"large_{n}" for n in range(2, len(growing) + 1)]
        names += [
            f"strided_{n + 1}" for n, x in enumerate(self._arguments.values()) if x.numel() > 1
        ]
        found = {name: "there are too many arguments" for name in names if name not in CASES}
        if sum(x.size for x in self.arrays.values()) > _SMALL:
            costly = [name for name in (*names, "cotangent_strided") if "strided" in name]
            why = f"the example has over {_SMALL:,} elements"
            found |= {name: why for name in costly if name in CASES and self.case(name)}
        return found

    def unvaried(self) -> dict[str, str]:
        """For each tensor argument that has the same values in every case, why."""
        variations = (x for x in VARIATIONS.values() if isinstance(x, NewValues))
        changed = {name for each in variations for name in each.draws(self._domains)}
        kept = [name for name in self._arguments if name not in changed]
        found = {name: f"it holds {self._domains[name].kind}" for name in kept}
        return found | self.reference.arguments.not_inputs

    @property
    def _arguments(self) -> dict[str, Any]:
        return self.reference.arguments.tensors

    @functools.cached_property
    def _trained(self) -> tuple[str, ...]:
        """The tensors whose gradients are audited."""
        names = (name for name, x in self.tensors.items() if x.requires_grad and self.gradients)
        return tuple(name for name in names if self.weights.get(name, True))

    @functools.cached_property
    def _op(self) -> Op:
        parameter = inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY)
        parameters = dict.fromkeys(self.tensors, parameter)
        formula = UserFormula(self.code.given, tuple(parameters), parameters, self.place)
        return Op(self.name, formula, mutates=None)

    @functools.cached_property
    def _domains(self) -> dict[str, Domain]:
        learned = {*self._trained, *(n for n in self.weights if self.tensors[n].requires_grad)}
        return domains_of(self.arrays, self._arguments, learned, self._takes)

    def _takes(self, name: str, number: float) -> bool:
        copies = {key: x.detach().clone() for key, x in self.tensors.items()}
        try:
            copies[name][(-1,) * copies[name].ndim] = number
            with torch.no_grad():
                results = pytree.tree_leaves(self.code.given(*copies.values()))
        except Exception:
            return False
        # An optimizer has its results in its arguments. A mask's own -inf is none.
        results += [
            x for key, x in copies.items() if key != name and np.isfinite(self.arrays[key]).all()
        ]
        return all(x.float().isfinite().all() for x in results if x is not None)

    def _layouts(self, variation: NewLayout) -> dict[str, str]:
        """The variation's layout, for the arguments on which it makes a difference."""
        shapes = {name: self.arrays[name].shape for name in self._arguments}
        return {
            name: variation.layout
            for at, (name, shape) in enumerate(shapes.items())
            if variation.only is None or (variation.only == at and len(shapes) > 1)
            if variation.layout and self.arrays[name].size
            if not is_contiguous(shape, strides_of(shape, variation.layout))
        }

    def _case(self, name: str, draws: Mapping[str, Draw], layouts: Mapping[str, str]) -> Case:
        inputs = {}
        for key, x in self.arrays.items():
            fmt, layout = format_of(x), layouts.get(key) or _layout_of(self.tensors[key], x.shape)
            if key in draws and not isinstance(layout, str) and overlaps(x.shape, layout):
                layout = "contiguous"  # new values cannot share memory, as an expanded tensor's do
            make = functools.partial(self._values, name, key, draws.get(key))
            inputs[key] = Tensor(x.shape, Values(), fmt.name if fmt else x.dtype.name, layout, make)
        cached = (key for key in self.weights if self.may_cache_weights or key not in self._trained)
        return Case(
            *(name, name, 0, self._op, inputs, {}, _cotangent("contiguous"), (), None, {}, None),
            gradients=self._trained,
            constants=tuple(cached),
            is_variation=name != EXAMPLE,
            may_overwrite=tuple(self.may_overwrite),
        )

    def _values(self, case: str, name: str, draw: Draw | None) -> Array:
        if draw is None:
            return self.arrays[name]
        key = [self.seed % 2**64, zlib.crc32(f"{case}/{name}".encode())]
        return varied(self.arrays[name], draw, np.random.default_rng(key))


def _cotangent(layout: str) -> Cotangent:
    values = {"constant": 1} if layout == "expanded" else {}
    return Cotangent.model_validate({"layout": layout, **values})


def _layout_of(x: Any, shape: Shape) -> str | Shape:
    dense = tuple(int(np.prod(shape[axis + 1 :])) for axis in range(x.ndim))
    return "contiguous" if (strides := strides_in_elements(x)) == dense else strides
