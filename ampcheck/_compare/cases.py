"""An example call, and the cases that are made from it."""

import functools
import inspect
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ampcheck._compare.contract import Contract
from ampcheck._compare.flatten import Added, Binding, Target
from ampcheck._compare.inventory import as_input, values_of
from ampcheck._compare.matching import Match
from ampcheck._compare.sides import Side
from ampcheck._compare.storages import Storages
from ampcheck._compare.variations import VARIATIONS, NewLayout, NewValues, varied
from ampcheck._errors import InputError
from ampcheck._formats import Array, Format, format_of
from ampcheck._layouts import (
    Layout,
    View,
    by_storage,
    in_order_of,
    is_contiguous,
    laid_out,
    overlaps,
    placement,
    strides_of,
)
from ampcheck._memo import Memo
from ampcheck._ops import Op
from ampcheck._ops.registry import UserFormula
from ampcheck._oracle.pytorch.runs import tensors_for
from ampcheck._places import device_at, place_of_device
from ampcheck._search.domains import Domain, Draw, Kind, domains_of
from ampcheck._search.subject import Input
from ampcheck._spec.cases import Case, Tensor
from ampcheck._spec.schema import Cotangent, Values
from ampcheck._tensors import named_outputs
from ampcheck._usercode import LiveCode
from ampcheck._worker.perturbations import perturbations_of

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
    contract: Contract = Contract()  # noqa: RUF009  (it is frozen)
    may_cache_weights: bool = False  # even those that are trained, which an optimizer would change
    memo: Memo = Memo()  # noqa: RUF009  (it is frozen) Of this reference alone

    @functools.cached_property
    def code(self) -> LiveCode:
        """The reference, as a function of `tensors` by position."""
        function = self.reference.reach.function
        return LiveCode(
            self.reference.function(self.match.ours), getattr(function, "forward", function)
        )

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
        own = [name for name in names if name in self.arguments or name in self.match.varied]
        found = (
            [fmt for name in each if (fmt := format_of(self.arrays[name]))] for each in (own, names)
        )
        return next(filter(None, found), [])

    def case(self, name: str) -> Case | None:
        """None if it would only repeat another."""
        variation = VARIATIONS.get(name)
        if isinstance(variation, NewValues):
            draws = variation.draws(self.domains)
            case = replace(self._case(name, draws, {}), made_up=True, extreme=variation.is_extreme)
            return replace(case, gradients=self._trained * variation.gradients) if draws else None
        if isinstance(variation, NewLayout):
            layouts = self._layouts(variation)
            case = replace(self._case(name, {}, layouts), cotangent=_cotangent(variation.cotangent))
            if variation.cotangent != "expanded":
                case = replace(case, values_of=self.given_case)
            return case if (layouts if variation.layout else self._trained) else None
        return self.given_case

    @functools.cached_property
    def given_case(self) -> Case:
        return self._case(EXAMPLE, {}, {})

    def allows_case(self, case: Case) -> bool:
        if not self.contract.assume:
            return True
        arrays = {name: x.make() for name, x in case.inputs.items() if x.make}
        return self.allows(Input(arrays), case.layouts())

    def varied_in(self, case: str) -> tuple[str, ...]:
        """The tensors for whose other values a case was made."""
        if not isinstance(variation := VARIATIONS.get(case), NewValues):
            return ()
        chosen = variation.candidates(self.domains)[variation.position :][:1]
        return tuple(chosen if variation.is_extreme else variation.draws(self.domains))

    def omitted_cases(self) -> dict[str, str]:
        """Why each was left out that applies. Every case costs a run of the reference."""
        growing = NewValues("", factor=32).candidates(self.domains)
        names = [f"large_{n}" for n in range(2, len(growing) + 1)]
        names += [
            f"strided_{n + 1}" for n, x in enumerate(self.arguments.values()) if x.numel() > 1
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
        changed = {name for each in variations for name in each.draws(self.domains)}
        kept = [name for name in self.domains if name in self.arguments and name not in changed]
        found = {name: f"it holds {self.domains[name].kind}" for name in kept}
        found |= dict.fromkeys(self.arguments.keys() & self.contract.keep, "`keep` names it")
        found |= dict.fromkeys(self._in_float64 & self.arguments.keys(), "it is in float64")
        reach = self.reference.reach
        for name, each in reach.tensors.items():
            if each.place.in_arguments and not (name in self.tensors or each.place.in_library):
                found.setdefault(name, "it is a tensor of a subclass with its own ops")
        return found | {
            reach.label(place): f"it is the same tensor as {reach.name_of(x)}"
            for place, x in reach.repeats
        }

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        found = self.reference.reach.tensors
        return {name: x for name, x in self.tensors.items() if found[name].place.is_argument}

    @functools.cached_property
    def _in_float64(self) -> set[str]:
        return {name for name, x in self.tensors.items() if x.dtype is torch.float64}

    @functools.cached_property
    def _trained(self) -> tuple[str, ...]:
        """The tensors whose gradients are audited."""
        given = (name for name, target in self.match.inputs.items() if target and target.is_trained)
        return tuple(name for name in given if self.tensors[name].requires_grad and self.gradients)

    @functools.cached_property
    def _op(self) -> Op:
        return Op(self.name, self.formula(self.match.ours, self.tensors), mutates=None)

    def formula(self, binding: Binding, names: Iterable[str], instead: Any = None) -> UserFormula:
        parameters = dict.fromkeys(names, inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY))
        function = self.reference.function(binding, instead)
        return UserFormula(function, tuple(parameters), parameters, device_at(self.place))

    def memo_for(self, binding: Binding, purpose: str) -> Memo:
        """For the reference's runs under that binding."""
        return self.memo.within(purpose, binding, self.place)

    def bindings(self, given: Input) -> tuple[Binding, Binding]:
        """How the reference and the kernel take an input of the search."""
        added = {name: Added(at) for at, name in enumerate(given.arrays) if name not in self.arrays}
        resized = {
            n for n, x in given.arrays.items() if n not in added and x.shape != self.arrays[n].shape
        }
        inputs, found = self.match.inputs, []
        for side, binding in enumerate((self.match.ours, self.match.theirs)):
            targets = (
                inputs.get(name) if side else None if name in added else Target(name)
                for name in given.arrays
            )
            settings = [
                (*address, value)
                for name, value in ({**given.scalars} | added).items()
                if (address := self.match.settable.addresses[name][side])
            ]
            own = (
                x and replace(x, is_resized=name in resized)
                for name, x in zip(given.arrays, targets, strict=True)
            )
            is_held = any(name not in self.arguments for name in resized) or any(
                not self.match.settable.scalars[n].is_argument
                for n in given.scalars.keys() & self.match.settable.scalars
            )
            found.append(
                replace(binding, targets=(*own,), settings=(*settings,), resizes_weights=is_held)
            )
        return found[0], found[1]

    def layouts_for(self, given: Input) -> dict[str, Layout]:
        """The example's while no size differs, and else its order of the axes in memory."""
        shapes = {name: x.shape for name, x in given.arrays.items()}
        found: dict[str, Layout] = dict.fromkeys(shapes, "contiguous")
        for name in shapes.keys() & self.arrays.keys():
            layout, example = self.storages.layouts[name], self.arrays[name]
            strides = strides_of(example.shape, layout)
            if name in self.storages.overlapping or (
                given.arrays[name] is example and not isinstance(layout, View)
            ):
                found[name] = layout
            elif len(shapes[name]) != example.ndim or is_contiguous(example.shape, strides):
                continue
            elif not overlaps(example.shape, strides):
                found[name] = in_order_of(shapes[name], strides)
        return found | {name: x for name, x in given.layouts.items() if name in shapes}

    def allows(self, given: Input, layouts: Mapping[str, Layout] | None = None) -> bool:
        """Whether `assume` holds. It does not where it raises, as on an argument that is None."""
        try:
            return not self.contract.assume or self.assumed(
                given, layouts or self.layouts_for(given)
            )
        except Exception:
            return False

    def assumed(self, given: Input, layouts: Mapping[str, Layout]) -> bool:
        formula = self.formula(self.bindings(given)[0], given.arrays, self.contract.holds_for)
        own = {name: "strided" if x == "huge_stride" else x for name, x in layouts.items()}
        return bool(formula(**tensors_for(given.arrays, own, device_at(self.place))))

    def telling_arrays(self) -> dict[str, Array]:
        """The example's, with other values where its own could hide a fault, as ones do."""
        normal = VARIATIONS["normal"]
        assert isinstance(normal, NewValues)
        real = {
            n
            for n, x in self.domains.items()
            if x.is_data and x.kind in (Kind.RANDOM, Kind.UNIFORM)
        }
        draws = {name: x for name, x in normal.draws(self.domains).items() if name not in real}
        return {
            name: self._values("normal", draws, self.storages.layouts, name) for name in self.arrays
        }

    def searched_case(self, name: str, given: Input, binding: Binding, has_gradients: bool) -> Case:
        """Only gross faults count, since a few elements tell little about a kernel's noise."""
        layouts = self.layouts_for(given)
        inputs = {key: _tensor(x, layouts[key], lambda x=x: x) for key, x in given.arrays.items()}  # type: ignore[misc]
        return replace(
            self._case(name, {}, {}),
            op=Op(self.name, self.formula(binding, inputs), mutates=None),
            inputs=inputs,
            gradients=tuple(key for key in self._trained if key in inputs and has_gradients),
            made_up=True,
            extreme=True,
            memo=self.memo_for(binding, "case"),
        )

    @functools.cached_property
    def domains(self) -> dict[str, Domain]:
        own = (self.arguments.keys() | self.match.varied) - self._in_float64
        arrays = {name: x for name, x in self.arrays.items() if name in own}
        held = (name for name in self.match.varied - self.arguments.keys())
        learned = {*self._trained, *(name for name in held if self.tensors[name].requires_grad)}
        arguments = dict.fromkeys(name for name in self.arguments if name in own)
        trials, memo = iter(range(_MOST_TRIALS)), self.memo_for(self.match.ours, "takes")

        def takes(name: str, number: float) -> bool:
            tried = functools.partial(self._takes, name, number)
            return next(trials, None) is not None and memo.get((name, number), tried)

        found = domains_of(arrays, arguments, learned, takes)
        return found | {n: Domain(found[n].kind) for n in found.keys() & self.contract.keep}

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
        shapes = {name: self.arrays[name].shape for name in self.arguments}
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
            inputs[key] = _tensor(x, own[key], functools.partial(values, key))
        changing = {*self.arguments, *(() if self.may_cache_weights else self._trained)}
        changing -= {*self.storages.overlapping, *self._in_float64, *self.contract.keep}

        def allows(arrays: Mapping[str, Array]) -> bool:
            return self.allows(Input(arrays), own)

        if self.contract.assume and name == EXAMPLE:  # its series of calls has other values too
            tried = perturbations_of({key: x for key, x in self.arrays.items() if key in changing})
            changing = changing if all(allows(self.arrays | each) for each in tried) else set()
        return Case(
            *(name, name, 0, self._op, inputs, {}, _cotangent("contiguous"), (), None, {}, None),
            gradients=self._trained,
            constants=frozenset(self.arrays.keys() - changing),
            is_variation=name != EXAMPLE,
            checks_logic=name == "normal",  # the example's own values may hide a fault, as ones do
            allows=allows,
            may_overwrite=frozenset([*self.may_overwrite, *self.match.writable]),
            memo=self.memo_for(self.match.ours, "case"),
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


def _tensor(x: Array, layout: Layout, make: Callable[[], Array]) -> Tensor:
    return Tensor(
        x.shape, Values(), fmt.name if (fmt := format_of(x)) else x.dtype.name, layout, make
    )


def _cotangent(layout: str) -> Cotangent:
    values = {"constant": 1} if layout == "expanded" else {}
    return Cotangent.model_validate({"layout": layout, **values})
