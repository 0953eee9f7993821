"""A Reference whose formula is in PyTorch. Each run is made once, when it is first needed."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._errors import InputError
from ampcheck._formats import FP32, Array, Format, Shape, format_of, widen
from ampcheck._layouts import Layout
from ampcheck._memo import Memo, elements_in
from ampcheck._ops import Variant
from ampcheck._ops.registry import UserFormula
from ampcheck._oracle.arithmetic import Arithmetic
from ampcheck._oracle.distances import norm
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.near_ties import Order, TieBreaks
from ampcheck._oracle.pytorch.choices import (
    Choices,
    Crossing,
    Follower,
    Kind,
    KinkCrosser,
    Recorder,
    TieBreaker,
    TieFinder,
    UndefinedCasts,
)
from ampcheck._oracle.pytorch.exact import Nudge
from ampcheck._oracle.pytorch.operands import Lineage
from ampcheck._oracle.pytorch.runs import Problem, Values
from ampcheck._oracle.pytorch.unaided import NeedsTwin, NoChoices
from ampcheck._oracle.reference import Method, Reference, Tensors
from ampcheck._oracle.tensor_cores import TO_TF32, trunc_tf32
from ampcheck._oracle.twin import Twin
from ampcheck._oracle.values import Estimate
from ampcheck._tensors import is_gradient

# Of a sum of positive terms, tensor cores lose this share for each term.
_TRUNCATION = 2.0**-25
_NUDGES = 2.0**-30, 2.0**-36
_ANY_INTEGERS = 1, 127

Arrays = dict[str, Array]


def _by_running(reference: Reference, arithmetic: Arithmetic, _: Variant) -> Tensors:
    """Every twin is the code as written, and there are no bounds."""
    assert isinstance(reference, TorchReference)
    if not isinstance(arithmetic, Twin):
        return reference.exact
    found = reference.twin(arithmetic.seed).tensors
    return {name: Estimate(x, np.broadcast_to(0.0, x.shape)) for name, x in found.items()}


def _zeroed(x: Array, where: Array | bool) -> Array:
    return np.where(where, np.zeros((), x.dtype), x)


def _has_nan(tensors: Mapping[str, Array], counts: Callable[[str], bool] = bool) -> bool:
    return any(counts(name) and (x != x).any() for name, x in tensors.items())


def _tried(problem: Problem, choices: Choices, cotangents: Mapping[str, Array]) -> Arrays:
    """An exact run on other inputs or choices. It is empty if the code refuses them."""
    try:
        return dataclasses.replace(problem, is_trial=True).exact(choices, cotangents).tensors
    except InputError:
        return {}


@dataclass(frozen=True, eq=False)
class TorchReference(Reference):
    method: Method = _by_running
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    made_up: bool = False  # the inputs are none that the user gave
    memo: Memo = Memo()  # noqa: RUF009  (it is frozen) For the formula's results on other inputs
    _twins: dict[int, Values] = field(default_factory=dict, init=False)
    _earlier_twins: dict[int, Values] = field(default_factory=dict, init=False)  # other kernels'
    _with_operands: dict[int, Values] = field(default_factory=dict, init=False)
    _across: dict[Crossing, list[Arrays]] = field(default_factory=dict, init=False)
    _unsound: dict[int, set[str]] = field(default_factory=dict, init=False)
    _nudged: dict[frozenset[str], list[Arrays]] = field(default_factory=dict, init=False)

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
            value = self._exact.get(name)
            if value is None or value.shape != twins.shape:
                raise InputError(f"its {name} has another shape in float64 than in its own types")
            found[name] = Estimate(value, np.broadcast_to(0.0, value.shape), truncation=truncation)
        return found

    @lazy
    def unaided(self) -> Values | None:
        """The exact run of the outputs, if it can be made without a twin. It is not made again."""
        try:
            return self._problem.exact(NoChoices(), {})
        except (NeedsTwin, InputError):  # a twin has better words for what is wrong
            return None

    def twin(self, seed: int) -> Values:
        """The code as written. A seed other than 0 gives other roundings, √2 times as large."""
        if seed in self._earlier_twins:
            self._twins[seed] = self._earlier_twins.pop(seed)
        if seed not in self._twins:
            ties = self._plain[1]
            choices = Follower(ties.operands) if ties.most_tied > 1 else Choices()
            is_known = seed == 0 and ties.most_tied == 1 and not self._nans
            found = self._first[0] if is_known else self._later.twin(seed, choices, self._drawn)
            self._twins[seed] = found
        return self._twins[seed]

    def afresh(self) -> "TorchReference":
        for seed in self._twins.keys() - {0}:
            self._earlier_twins[seed] = self._twins.pop(seed)
        self._runs.clear()
        return self

    @np.errstate(all="ignore")
    def runs_as(self, other: "TorchReference") -> bool:
        """Whether the code as written gives the other's results, but for the order of its sums."""
        ours, theirs = self._first[0].tensors, other._first[0].tensors

        def is_alike(name: str) -> bool:
            x, y, exact = ours[name], theirs[name], other._exact[name]
            if x.shape != y.shape or x.dtype.kind != "f":
                return np.array_equal(x, y)
            finite = np.isfinite(y) & np.isfinite(exact)
            is_near = norm((x - y)[finite]) <= 2 * norm((y - exact)[finite])
            return is_near and np.array_equal(x[~finite], y[~finite], equal_nan=True)

        return ours.keys() == theirs.keys() and all(map(is_alike, ours))

    @property
    def has_one_answer(self) -> bool:
        return not self.choices.operands

    @property
    def elements(self) -> int:
        results = elements_in(self._first[0].tensors)
        return self.size + results + sum(int(x.numel()) for _, x in self.choices.operands)

    def with_rounded_operands(self, tensor: str, seed: int) -> Arrays:
        return self._operand_run(tensor, seed).tensors

    def lineage(self, tensor: str) -> Lineage:
        return self._operand_run(tensor, 0).lineages[tensor]

    def _operand_run(self, tensor: str, seed: int) -> Values:
        """Backward is most of its cost, and only a gradient needs that."""
        if tensor not in self._with_operands.get(seed, Values()).tensors:
            cotangents = self.cotangents if is_gradient(tensor) else {}
            self._with_operands[seed] = self._later.exact(Choices(), cotangents, seed)
        return self._with_operands[seed]

    @property
    def has_ties_in_a_rounding(self) -> bool:
        return self._plain[1].is_in_a_rounding

    @property
    def choices(self) -> Recorder:
        return self._first[1]

    @lazy
    def cotangents(self) -> Mapping[str, Array]:
        """No gradient flows into what has several right answers, so a weight's stays sharp."""
        undecided = self.output_tie_breaks.changed if self.output_tie_breaks else {}
        return {name: _zeroed(x, undecided.get(name, False)) for name, x in self._past_nans.items()}

    @lazy
    def _past_nans(self) -> Arrays:
        drawn = self._first[0].cotangents
        return {name: _zeroed(x, self._nans.get(name, False)) for name, x in drawn.items()}

    @lazy
    def _nans(self) -> Arrays:
        """The NaNs in each tensor, if some are in a gradient and none is in an input."""
        if self.extreme or not _has_nan(self._first[0].tensors, is_gradient):
            return {}
        exact = _tried(self._known, Choices(), self._first[0].cotangents)
        is_accident = _has_nan(exact, is_gradient) and not _has_nan(self.wide_inputs)
        return {name: x != x for name, x in exact.items() if is_accident}

    @lazy
    def undefined(self) -> Arrays:
        """The elements of each tensor that depend on a cast of NaN or inf to an integer."""
        rounded = (x for kind, x in self.choices.operands if kind is Kind.ROUND)
        found: Arrays = {}
        for value in () if all(x.isfinite().all() for x in rounded) else _ANY_INTEGERS:
            for name, x in _tried(self._later, UndefinedCasts(value), self.cotangents).items():
                if (usual := self._exact.get(name)) is not None and usual.shape == x.shape:
                    is_float = x.dtype.kind == "f"
                    same = np.isclose(x, usual, 1e-12, 0, True) if is_float else x == usual
                    found[name] = ~same | found.get(name, False)
        return found

    def lost(self, gradient: str) -> Array | None:
        return self._plain[0].lost.get(gradient)

    @lazy
    def output_tie_breaks(self) -> TieBreaks | None:
        values, ties = self._plain
        return self._tie_breaks(values.tensors, {}) if ties.changes_values else None

    @lazy
    def tie_breaks(self) -> TieBreaks | None:
        has_ties = self._plain[1].most_tied > 1
        return self._tie_breaks(self._exact, self.cotangents) if has_ties else None

    def _tie_breaks(self, plain: Arrays, cotangents: Mapping[str, Array]) -> TieBreaks:
        def run(order: Order) -> Arrays:
            return _tried(self._later, TieBreaker(self.choices.operands, order), cotangents)

        return TieBreaks(plain, run, self._plain[1].most_tied, self.format_of)

    def across(self, crossing: Crossing) -> list[Arrays]:
        """Exact runs in which operands cross the kinks upward, and downward. Empty without any."""
        if crossing not in self._across:
            sides = (1, -1) if self.choices.has(Kind.KINK, Kind.POOL, Kind.ROUND) else ()
            crossers = (KinkCrosser(self.choices.operands, crossing, side) for side in sides)
            self._across[crossing] = [_tried(self._later, x, self.cotangents) for x in crossers]
        return self._across[crossing]

    @lazy
    def at_kinks(self) -> list[Arrays]:
        """The runs with the slope of each side. A side at which an output jumps is no kink's."""

        def is_continuous(run: Arrays) -> bool:
            return all(
                name in run
                and run[name].shape == x.shape
                and np.allclose(run[name], x, 1e-9, 1e-60, True)
                for name, x in self._exact.items()
                if not is_gradient(name)
            )

        return [each if is_continuous(each) else self._exact for each in self.across(Crossing.AT)]

    @lazy
    def kinked(self) -> list[str]:
        """The gradients that depend on the slope at a kink."""
        gradients = ((name, x) for name, x in self.at_kinks[0].items() if is_gradient(name))
        return [name for name, x in gradients if not np.allclose(x, self._exact[name], 1e-9, 0)]

    @lazy
    def in_tf32(self) -> list[Arrays]:
        """Where fp32 is under test: the code with each way to narrow a product's operands."""
        if self.precision.is_low or not self._first[0].has_products:
            return []
        problems = (dataclasses.replace(self._later, to_tf32=each) for each in TO_TF32)
        return [each.twin(0, Choices(), self._drawn).tensors for each in problems]

    @lazy
    def terms(self) -> Arrays:
        """The size of each element's terms: how far it moves as the inputs move, each by a share.

        Where two such shares disagree, the element jumps, and that says nothing of its terms.
        """
        one, other = (
            {
                name: np.abs(x - self._exact[name]) / nudge
                for name, x in self._scaled(1, nudge).items()
            }
            for nudge in _NUDGES
        )
        both = one.keys() & other.keys()
        return {n: np.where(np.isclose(one[n], other[n], 0.1, 0), one[n], 0) for n in both}

    def uncancelled(self, tensor: str) -> Array:
        """The size that the tensor would have if its terms did not cancel.

        `terms` is too large where the function is steep. Random signs tell the two apart.
        """
        terms = self.terms.get(tensor, np.zeros(self._exact[tensor].shape))
        return np.asarray(np.fmin(terms, np.abs(self._with_random_signs.get(tensor, np.inf))))

    @lazy
    def _with_random_signs(self) -> Arrays:
        return self._scaled(0, 1)

    def _scaled(self, mean: float, spread: float) -> Arrays:
        """The float tensors, with each input and cotangent times `mean` ± `spread`."""
        random = np.random.default_rng(0)
        return self._times(lambda _, x: mean + spread * random.choice([-1.0, 1.0], x.shape))

    @property
    def quantizes(self) -> bool:
        return self._first[0].quantizes or super().quantizes

    def as_written(self, tensor: str) -> Array:
        return self.twin(0).tensors[tensor]

    def nudged(self, tensor: str, unread: Collection[str]) -> list[Array]:
        """The two runs move in opposite directions, so that one crosses any step that is near."""

        def run(side: int) -> Arrays:
            random = np.random.default_rng(0)

            def nudge(shape: Shape, fmt: Format | None) -> Array:
                steps = random.uniform(1, 3, shape) * random.choice([-side, side], shape)
                return np.asarray(1 + (fmt or FP32).unit_roundoff * steps)

            def factor(name: str, x: Array) -> Array:
                return nudge(x.shape, format_of(x) if name in unread else None)

            return self._times(factor, nudge)

        if (key := frozenset(unread)) not in self._nudged:
            self._nudged[key] = [run(1), run(-1)]
        return [each[tensor] for each in self._nudged[key] if tensor in each]

    def _times(self, factor: Callable[[str, Array], Array], nudge: Nudge | None = None) -> Arrays:
        """The float tensors, with each input and cotangent times its factor."""

        def scaled(arrays: Mapping[str, Array]) -> Arrays:
            return {
                name: np.asarray(widen(x) * factor(name, x))
                if (fmt := format_of(x)) and not fmt.is_quantized
                else x
                for name, x in arrays.items()
            }

        problem = dataclasses.replace(
            self._later, inputs=scaled(self.inputs), layouts={}, nudge=nudge
        )
        found = _tried(problem, Choices(), scaled(self.cotangents))
        floats = {name: x.shape for name, x in self._exact.items() if x.dtype.kind == "f"}
        return {name: x for name, x in found.items() if floats.get(name) == x.shape}

    @lazy
    def largest_input(self) -> tuple[int, int]:
        """The most elements that an input has, and the longest axis."""
        arrays = self.inputs.values()
        return max([1, *(x.size for x in arrays)]), max([1, *(n for x in arrays for n in x.shape)])

    @lazy
    def overflows(self) -> bool:
        """Whether some output is truly NaN or inf, or too large for its dtype."""
        floats = (item for item in self.outputs.items() if item[1].dtype.kind == "f")
        return not all(np.isfinite(self.format_of(name).nearest(x)).all() for name, x in floats)

    @lazy
    def is_meaningless(self) -> bool:
        """Whether a value that we have planted gives a NaN. An inf beside it then says no more."""
        return self.made_up and not self._has_finite_inputs and _has_nan(self.outputs)

    def unsound_tensors(self) -> set[str]:
        """Those on which the code as written overflows or is far off, in the runs made so far."""
        seeds = {0, *self._twins}
        for seed in seeds - self._unsound.keys():
            tensors = self.twin(seed).tensors.items()
            self._unsound[seed] = {name for name, x in tensors if self._is_unsound(name, x, seed)}
        return {name for seed in seeds for name in self._unsound[seed]}

    @np.errstate(all="ignore")
    def _is_unsound(self, name: str, value: Array, seed: int) -> bool:
        exact, fmt = self._exact.get(name), self.format_of(name)
        if exact is None or exact.dtype.kind != "f" or exact.shape != value.shape:
            return False
        ties = self.tie_breaks if is_gradient(name) else self.output_tie_breaks
        rounded = fmt.nearest(value)
        finite = np.isfinite(exact) & np.isfinite(rounded)
        usable = finite & ~ties.changed[name] if ties and name in ties.changed else finite
        gross = max(thresholds.GROSS_ERROR, fmt.unit_roundoff) * math.sqrt(2 if seed else 1)
        if norm((rounded - exact)[usable]) > gross * norm(exact[usable]):
            return True
        return not (finite | (rounded == exact)).all() and self._has_finite_inputs

    @lazy
    def _has_finite_inputs(self) -> bool:
        return all(np.isfinite(x).all() for x in self.wide_inputs.values())

    def _drawn(self, name: str, *_: object) -> Array | None:
        return self.cotangents.get(name)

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
        sizes = {name: x.size for name, x in self.inputs.items()}
        cut = dataclasses.replace(self._known, inputs=inputs, wrt=(), layouts={}, capacity=sizes)
        key = inputs, sizes, self.precision.tested.name, self.mutated, repr(cut.dtype_reads)
        return self.memo.get(key, lambda: cut.exact(Choices(), {}).tensors, elements_in)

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
        # Bare tensor cores cut the operands off. A kernel that rounds them instead does better.
        to_tf32 = trunc_tf32 if self.precision.tested.rounds_operands else None
        return Problem(*given, wrt, self.precision, self.op.mutates or (), to_tf32=to_tf32)

    @lazy
    def _first(self) -> tuple[Values, Recorder]:
        """The twin that shows what the code returns, changes and chooses."""
        choices = Recorder()

        def draw(name: str, shape: Shape, fmt: Format) -> Array | None:
            return self.draw_cotangent(name, shape, self.precision.outputs.get(name, fmt))

        most_calls = math.inf
        if self.extreme and not self._has_finite_inputs:
            # A loop that waits for a value to get small never ends on an inf that we planted.
            zeroed = {
                name: np.where(np.isfinite(widen(x)), x, fmt.as_input(0))
                if (fmt := format_of(x))
                else x
                for name, x in self.inputs.items()
            }
            finite = dataclasses.replace(self._problem, inputs=zeroed, is_trial=self.made_up)
            most_calls = 10 * finite.twin(0, Choices(), draw).calls + 1000
        problem = dataclasses.replace(self._problem, is_trial=self.made_up)
        return problem.twin(0, choices, draw, most_calls), choices

    @lazy
    def _known(self) -> Problem:
        reads = self._first[0].dtype_reads
        return dataclasses.replace(self._problem, mutates=self.mutated, dtype_reads=reads)

    @lazy
    def _later(self) -> Problem:
        return dataclasses.replace(self._known, drops_nans=bool(self._nans))

    @lazy
    def _plain(self) -> tuple[Values, TieFinder]:
        ties = TieFinder(self.choices.operands)
        known = None if self._past_nans or self.mutated else vars(self).get("unaided")
        return known or self._later.exact(ties, self._past_nans), ties

    @lazy
    def _exact(self) -> Arrays:
        if self.cotangents and self.output_tie_breaks and self.output_tie_breaks.changed:
            return self._later.exact(Choices(), self.cotangents).tensors
        return self._plain[0].tensors
