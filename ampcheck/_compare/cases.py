"""An example call, and the cases that are made from it."""

import functools
import inspect
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ampcheck._compare.domains import Domain, Draw, domains_of
from ampcheck._compare.inventory import as_input, values_of
from ampcheck._compare.matching import Match
from ampcheck._compare.sides import Side
from ampcheck._compare.storages import Storages
from ampcheck._compare.variations import VARIATIONS, NewLayout, NewValues, varied
from ampcheck._errors import InputError
from ampcheck._formats import Array, Format, format_of
from ampcheck._layouts import (
    Layout,
    by_storage,
    is_contiguous,
    laid_out,
    overlaps,
    placement,
    strides_of,
)
from ampcheck._ops import Op
from ampcheck._ops.registry import UserFormula
from ampcheck._places import device_at, place_of_device
from ampcheck._spec.cases import Case, Tensor
from ampcheck._spec.schema import Cotangent, Values
from ampcheck._tensors import named_outputs
from ampcheck._usercode import LiveCode

EXAMPLE = "example"
CASES = [EXAMPLE, *VARIATIONS]
_SMALL = 2**20  # elements in all tensors
_MOST_TRIALS = 16  # runs of the reference on a changed constant. An optimizer has hundreds


@dataclass(frozen=True)
class Example:
    name: str
    reference: Side
    match: Match
    gradients: bool
    seed: int = 0
    may_overwrite: Collection[str] = ()
    may_cache_weights: bool = False  # even those that are trained, which an optimizer would change

    @functools.cached_property
    def code(self) -> LiveCode:
        """The reference, as a function of `tensors` by position."""
        function = self.reference.reach.function
        return LiveCode(self.reference.function(), getattr(function, "forward", function))

    @functools.cached_property
    def tensors(self) -> dict[str, Any]:
        return {name: self.reference.reach.tensors[name].tensor for name in self.match.inputs}

    @functools.cached_property
    def arrays(self) -> dict[str, Array]:
        return {name: values_of(x) for name, x in self.tensors.items()}

    @functools.cached_property
    def storages(self) -> Storages:
        return Storages.of(self.tensors, self.arrays)

    @functools.cached_property
    def place(self) -> str:
        if self.tensors.keys() <= self._in_float64:
            raise InputError("there is no fp16, bf16, fp32 or integer tensor to run the kernel on")
        # Beside those on a GPU, a step count or the lengths of sequences may be on the host.
        places = sorted({str(x.device) for x in self.tensors.values()} - {"cpu"})
        if len(places) > 1:
            raise InputError(f"the tensors are on {' and '.join(places)}. Put them on one device.")
        return place_of_device(places[0]) if places else "cpu"

    @property
    def formats(self) -> list[Format]:
        """Those that tell the dtype under test. A constant's does so only if no other does."""
        names = [name for name in self.tensors if name not in self._in_float64]
        own = [name for name in names if name in self._arguments or name in self.match.varied]
        found = (
            [fmt for name in each if (fmt := format_of(self.arrays[name]))] for each in (own, names)
        )
        return next(filter(None, found), [])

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
        kept = [name for name in self._domains if name in self._arguments and name not in changed]
        found = {name: f"it holds {self._domains[name].kind}" for name in kept}
        found |= dict.fromkeys(self._in_float64 & self._arguments.keys(), "it is in float64")
        reach = self.reference.reach
        names = {id(each.tensor): name for name, each in reach.tensors.items()}
        for name, each in reach.tensors.items():
            if each.place.in_arguments and not (name in self.tensors or each.place.in_library):
                found.setdefault(name, "it is a tensor of a subclass with its own ops")
        return found | {
            reach.label(place): f"it is the same tensor as {names[id(x)]}"
            for place, x in reach.repeats
        }

    @functools.cached_property
    def _arguments(self) -> dict[str, Any]:
        found = self.reference.reach.tensors
        return {name: x for name, x in self.tensors.items() if found[name].place.is_argument}

    @functools.cached_property
    def _in_float64(self) -> set[str]:
        return {name for name, x in self.tensors.items() if x.dtype is torch.float64}

    @functools.cached_property
    def _trained(self) -> tuple[str, ...]:
        """The tensors whose gradients are audited."""
        given = (name for name, target in self.match.inputs.items() if target)
        return tuple(name for name in given if self.tensors[name].requires_grad and self.gradients)

    @functools.cached_property
    def _op(self) -> Op:
        parameter = inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY)
        parameters = dict.fromkeys(self.tensors, parameter)
        formula = UserFormula(self.code.given, tuple(parameters), parameters, device_at(self.place))
        return Op(self.name, formula, mutates=None)

    @functools.cached_property
    def _domains(self) -> dict[str, Domain]:
        own = (self._arguments.keys() | self.match.varied) - self._in_float64
        arrays = {name: x for name, x in self.arrays.items() if name in own}
        held = (name for name in self.match.varied - self._arguments.keys())
        learned = {*self._trained, *(name for name in held if self.tensors[name].requires_grad)}
        arguments = dict.fromkeys(name for name in self._arguments if name in own)
        trials = iter(range(_MOST_TRIALS))

        def takes(name: str, number: float) -> bool:
            return next(trials, None) is not None and self._takes(name, number)

        return domains_of(arrays, arguments, learned, takes)

    def _takes(self, name: str, number: float) -> bool:
        copies = {key: as_input(x).clone() for key, x in self.tensors.items()}
        try:
            copies[name][(-1,) * copies[name].ndim] = number
            with torch.no_grad():
                results = list(named_outputs(self.code.given(*copies.values())).values())
        except Exception:
            return False
        # An optimizer has its results in its arguments. A mask's own -inf is none.
        results += [
            x for key, x in copies.items() if key != name and np.isfinite(self.arrays[key]).all()
        ]
        return all(x.float().isfinite().all() for x in results)

    def _layouts(self, variation: NewLayout) -> dict[str, str]:
        """The variation's layout, for the arguments on which it makes a difference."""
        shapes = {name: self.arrays[name].shape for name in self._arguments}
        return {
            name: variation.layout
            for at, (name, shape) in enumerate(shapes.items())
            if variation.only is None or (variation.only == at and len(shapes) > 1)
            if variation.layout and self.arrays[name].size
            if name not in self.storages.overlapping and name not in self._in_float64
            if not is_contiguous(shape, strides_of(shape, variation.layout))
        }

    def _case(self, name: str, draws: Mapping[str, Draw], layouts: Mapping[str, str]) -> Case:
        inputs, own = {}, self.storages.layouts | dict(layouts)
        for key in draws:
            # New values cannot share memory, as an expanded tensor's do.
            if overlaps(shape := self.arrays[key].shape, strides_of(shape, own[key])):
                own[key] = "contiguous"
        values = functools.partial(self._values, name, draws, own)
        for key, x in self.arrays.items():
            dtype = fmt.name if (fmt := format_of(x)) else x.dtype.name
            inputs[key] = Tensor(x.shape, Values(), dtype, own[key], functools.partial(values, key))
        changing = {*self._arguments, *(() if self.may_cache_weights else self._trained)}
        changing -= self.storages.overlapping | self._in_float64
        return Case(
            *(name, name, 0, self._op, inputs, {}, _cotangent("contiguous"), (), None, {}, None),
            gradients=self._trained,
            constants=frozenset(self.arrays.keys() - changing),
            is_variation=name != EXAMPLE,
            may_overwrite=frozenset([*self.may_overwrite, *self.match.rebound]),
        )

    def _values(
        self, case: str, draws: Mapping[str, Draw], layouts: Mapping[str, Layout], name: str
    ) -> Array:
        def drawn(name: str) -> Array:
            if name not in draws:
                return self.arrays[name]
            key = [self.seed % 2**64, zlib.crc32(f"{case}/{name}".encode())]
            return varied(self.arrays[name], draws[name], np.random.default_rng(key))

        if not draws or name not in self.storages.overlapping:
            return drawn(name)
        # Where tensors overlap, they all get the values of the last that has new ones.
        group = next(each for each in by_storage(self.arrays, layouts) if name in each)
        placed = {x: placement(drawn(x), layouts[x]) for x in sorted(group, key=draws.__contains__)}
        return placed[name].within(laid_out([*placed.values()])).copy()


def _cotangent(layout: str) -> Cotangent:
    values = {"constant": 1} if layout == "expanded" else {}
    return Cotangent.model_validate({"layout": layout, **values})
