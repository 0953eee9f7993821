"""A Reference whose formula is in PyTorch."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ampcheck._errors import InputError
from ampcheck._formats import Array, Format, Shape, format_of, widen
from ampcheck._ops import Variant
from ampcheck._ops.user_formula import UserFormula
from ampcheck._oracle.arithmetic import Arithmetic
from ampcheck._oracle.empirical import EmpiricalReference
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.pytorch.choices import Kind, Recorder, Tipper
from ampcheck._oracle.pytorch.runs import Problem, Values
from ampcheck._oracle.reference import Method, Reference, Tensors
from ampcheck._oracle.twin import Twin
from ampcheck._oracle.values import Estimate
from ampcheck._tensors import is_gradient

# Of a sum of positive terms, tensor cores lose this share for each term.
_TRUNCATION = 2.0**-25
_DISCRETE = (Kind.RANK, Kind.ROUND)


def _by_running(reference: Reference, arithmetic: Arithmetic, _: Variant) -> Tensors:
    """Every twin is the code as written. There is no bound: `error` is inf where unjudged."""
    assert isinstance(reference, TorchReference)
    if not isinstance(arithmetic, Twin):
        return reference.exact
    found = reference.twin(arithmetic.seed).tensors
    # A tipped choice can change a shape that depends on the data.
    found = {name: found.get(name, x) for name, x in reference.twin(0).tensors.items()}
    return {
        name: Estimate(x if x.shape == own.shape else own, np.broadcast_to(0.0, own.shape))
        for (name, x), own in zip(found.items(), reference.twin(0).tensors.values(), strict=True)
    }


@dataclass(frozen=True, eq=False)
class TorchReference(EmpiricalReference):
    method: Method = _by_running
    layouts: Mapping[str, str | Shape] = field(default_factory=dict)

    @lazy
    def exact(self) -> Tensors:
        first, _ = self._first
        if self.op.mutates is not None and (others := set(self.mutated) - set(self.op.mutates)):
            raise InputError(f"it changes {min(others)} in place. List that under `mutates`")
        if not first.tensors:
            raise InputError("it returns no tensor, and changes none")
        truncation = _TRUNCATION * first.longest_product
        found = {}
        for name, twins in self.twin(0).tensors.items():
            value = self._exact.tensors.get(name)
            if value is None or value.shape != twins.shape:
                raise InputError(f"its {name} has another shape in float64 than in its own types")
            unjudged = self._tipped.get(name, False) | self._by_accident(name, value, twins)
            error = np.where(unjudged, np.inf, 0.0) if np.any(unjudged) else np.zeros(())
            found[name] = Estimate(
                value, np.broadcast_to(error, value.shape), truncation=truncation
            )
        return found

    def twin(self, seed: int) -> Values:
        if seed == 0:
            return self._twin
        return self._later.twin(seed, Tipper([]), lambda name, *_: self.cotangents.get(name))

    @lazy
    def cotangents(self) -> Mapping[str, Array]:
        """No gradient flows into what follows from a near tie, so the gradients can be judged."""
        return {
            name: np.where(self._tipped_outputs.get(name, False), np.zeros((), x.dtype), x)
            for name, x in self._first[0].cotangents.items()
        }

    @lazy
    def across_kinks(self) -> list[dict[str, Array]]:
        operands = self._first[1].operands
        sides = (1, -1) if any(kind is Kind.KINK for kind, _ in operands) else ()
        tippers = (Tipper(operands, [Kind.KINK], side) for side in sides)
        return [self._later.exact(each, self.cotangents).tensors for each in tippers]

    @lazy
    def mutated(self) -> Sequence[str]:
        return self._first[0].mutated

    @property
    def is_differentiable(self) -> bool:
        return bool(self._first[0].cotangents)

    @property
    def first_label(self) -> str | None:
        return self._first[0].first_label

    @property
    def cuts(self) -> None:
        return None

    def outputs_for(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        problem = dataclasses.replace(self._later, inputs=inputs, wrt=())
        return problem.exact(Tipper([]), {}).tensors

    def format_of(self, tensor: str) -> Format:
        """What the code returns, unless the spec says otherwise."""
        own = None if tensor in self.precision.outputs else self._first[0].formats.get(tensor)
        return own or super().format_of(tensor)

    @lazy
    def _problem(self) -> Problem:
        assert isinstance(self.op.formula, UserFormula)
        floats = [name for name, x in self.inputs.items() if format_of(x)]
        wrt = (floats if self.wrt is None else self.wrt) if self.op.differentiable else ()
        given = self.op.formula, self.inputs, self.layouts, self.attrs
        return Problem(*given, wrt, self.precision, self.op.mutates or ())

    @lazy
    def _first(self) -> tuple[Values, Recorder]:
        """The twin that shows what the code returns, changes and chooses."""
        choices = Recorder()

        def draw(name: str, shape: Shape, fmt: Format) -> Array | None:
            return self.draw_cotangent(name, shape, self.precision.outputs.get(name, fmt))

        most_calls = math.inf
        if self.extreme and not all(np.isfinite(x).all() for x in self.wide_inputs.values()):
            # A loop that waits for a value to get small never ends on an inf that we planted.
            finite = self._with_replaced(self._problem, lambda x: ~np.isfinite(x), 0)
            most_calls = 10 * finite.twin(0, Tipper([]), draw).calls + 1000
        return self._problem.twin(0, choices, draw, most_calls), choices

    @lazy
    def _later(self) -> Problem:
        return dataclasses.replace(
            self._problem, mutates=self.mutated, constants=self._first[0].constants
        )

    @lazy
    def _plain(self) -> tuple[Values, Tipper]:
        first, recorded = self._first
        choices = Tipper(recorded.operands, _DISCRETE)
        return self._later.exact(choices, first.cotangents), choices

    @lazy
    def _exact(self) -> Values:
        redrawn = self._tipped_outputs and self.cotangents
        return self._later.exact(Tipper([]), self.cotangents) if redrawn else self._plain[0]

    @lazy
    def _twin(self) -> Values:
        if not (self._tipped_outputs and self.cotangents):
            return self._first[0]
        return self._later.twin(0, Tipper([]), lambda name, *_: self.cotangents.get(name))

    @lazy
    def _tipped_outputs(self) -> dict[str, Array]:
        return self._changed_by_tipping(self._plain[0], {})

    @lazy
    def _tipped(self) -> dict[str, Array]:
        if not (self._plain[1].near_ties and self.cotangents):
            return self._tipped_outputs
        return self._changed_by_tipping(self._exact, self.cotangents) | self._tipped_outputs

    def _changed_by_tipping(
        self, plain: Values, cotangents: Mapping[str, Array]
    ) -> dict[str, Array]:
        found: dict[str, Array] = {}
        for side in (1, -1) if self._plain[1].near_ties else ():
            tipped = self._later.exact(
                Tipper(self._first[1].operands, _DISCRETE, side), cotangents
            ).tensors
            for name in tipped.keys() & plain.tensors.keys():
                changed = self._differ(name, plain.tensors[name], tipped[name])
                if changed.any():
                    found[name] = changed | found.get(name, False)
        return found

    def _differ(self, name: str, one: Array, other: Array) -> Array:
        """By enough to matter beside a rounding."""
        if one.shape != other.shape or one.dtype.kind != "f":
            return (
                np.asarray(one != other) if one.shape == other.shape else np.ones(one.shape, bool)
            )
        with np.errstate(all="ignore"):
            size = np.abs(one[np.isfinite(one)]).mean() if np.isfinite(one).any() else 0
            return np.asarray(np.abs(one - other) > self.format_of(name).ulp(one) / 8 + 1e-9 * size)

    def _by_accident(self, name: str, value: Array, twins: Array) -> Array | bool:
        """What NaN and inf do differently in sound kernels, and those that the twin alone has."""
        if value.dtype.kind != "f":
            return self._first[1].chose_among_nans
        if np.isfinite(value).all() and np.isfinite(twins).all():
            return False
        fmt = self.format_of(name)
        if is_gradient(name):
            return np.asarray(~(np.isfinite(value) & np.isfinite(twins)))
        overflows = np.isfinite(fmt.nearest(value)) & ~np.isfinite(twins)
        stray_nans = np.isnan(value) & ~self._follow_from_nans.get(name, np.zeros((), bool))
        # One algorithm carries an input's inf through, and another takes inf - inf on the way.
        has_inf = any(np.isinf(x).any() for x in self.wide_inputs.values())
        return np.asarray(overflows | stray_nans | (np.isinf(value) & has_inf))

    @lazy
    def _follow_from_nans(self) -> dict[str, Array]:
        """The elements that truly depend on an input that is NaN, and not by way of 0 times it."""
        if not any(np.isnan(x).any() for x in self.wide_inputs.values()):
            return {}
        low, high = (
            self._with_replaced(self._later, np.isnan, number).exact(Tipper([]), {}).tensors
            for number in (-300, 300)
        )
        return {
            name: (x != high[name]) & ~np.isnan(x + high[name])
            for name, x in low.items()
            if x.shape == high[name].shape
        }

    def _with_replaced(
        self, problem: Problem, where: Callable[[Array], Array], by: float
    ) -> Problem:
        inputs = {
            name: np.where(where(widen(x)), fmt.as_input(by), x) if (fmt := format_of(x)) else x
            for name, x in self.inputs.items()
        }
        return dataclasses.replace(problem, inputs=inputs)
