"""One case in one precision: a formula and its inputs, ready to be run in any arithmetic."""

import dataclasses
import math
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ampcheck._formats import Array, Format, Shape, bits_of, format_of, widen
from ampcheck._ops import Op, Variant
from ampcheck._ops.registry import result_shape
from ampcheck._oracle.arithmetic import Arithmetic
from ampcheck._oracle.bounds import Bounds
from ampcheck._oracle.evaluate import Evaluation, plain_outputs
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.near_ties import TieBreaks
from ampcheck._oracle.probing import probe_cuts
from ampcheck._oracle.regions import Cuts, cuts_of, scratch_size
from ampcheck._oracle.tie_breaking import TieBreaking
from ampcheck._oracle.values import Estimate, Provenance
from ampcheck._precision import Precision
from ampcheck._tensors import OUT, cotangent_name, is_gradient, mutated_name

THE_FORMULA = Variant()
# A case is cut into blocks if its inputs, result and largest intermediate have more elements.
LARGE = 2**21

Tensors = dict[str, Estimate]  # every output and gradient
# How a reference computes its tensors: `directly`, or by table, on a GPU, in parts or untraced.
Method = Callable[["Reference", Arithmetic, Variant], Tensors]


def directly(reference: "Reference", arithmetic: Arithmetic, variant: Variant) -> Tensors:
    run = reference.evaluation(arithmetic, variant)
    tensors = run.outputs
    if reference.wants_gradients and (cotangents := reference.incoming(arithmetic, tensors)):
        tensors |= run.gradients(cotangents, reference.wrt)
    return {name: arithmetic.estimate(data) for name, data in tensors.items()}


@dataclass(frozen=True, eq=False)
class Reference:
    op: Op
    inputs: Mapping[str, Array]  # already rounded: the kernel gets these very bits
    attrs: Mapping[str, Any]
    precision: Precision
    # (an output's name, shape, format) -> the gradient that flows into it, or None if none does
    draw_cotangent: Callable[[str, Shape, Format], Array | None]
    wrt: tuple[str, ...] | None = None  # the inputs to differentiate; None: every float one
    method: Method = directly
    # Whether the formula cannot be traced. Then `tight` holds the reference's own error, which a
    # stated tolerance must admit, and there are no budgets and no twins.
    approximate: bool = False
    # Whether a user's formula picks elements by their size, as an argmax or an argsort does.
    chooses: bool = False
    extreme: bool = False  # ampcheck chose the inputs, to provoke gross faults

    _runs: dict[tuple[Arithmetic, Variant], Tensors] = field(default_factory=dict, init=False)
    _running: threading.RLock = field(default_factory=threading.RLock, init=False)

    def run(self, arithmetic: Arithmetic, variant: Variant = THE_FORMULA) -> Tensors:
        """Each run is made once, when it is first asked for."""
        with self._running:
            if (arithmetic, variant) not in self._runs:
                self._runs[arithmetic, variant] = self.method(self, arithmetic, variant)
            return self._runs[arithmetic, variant]

    def afresh(self) -> "Reference":
        """Itself for another kernel, whose verdict must not depend on the runs made so far."""
        return self

    @property
    def has_one_answer(self) -> bool:
        """Whether it is known to make no choice, on which one tensor's verdict would depend."""
        return False

    @property
    def elements(self) -> int:
        """Of the arrays that it holds for one run."""
        return self.size

    def unsound_tensors(self) -> set[str]:
        """Those on which a reference that has types of its own overflows or is far off in them."""
        return set()

    @property
    def quantizes(self) -> bool:
        """Whether it rounds to a quantised format itself."""
        return any(fmt.is_quantized for fmt in self.precision.outputs.values())

    def as_written(self, tensor: str) -> Array | None:
        """The tensor before its last rounding, from a reference that has types of its own."""
        return None

    def nudged(self, tensor: str, unread: Collection[str]) -> list[Array]:
        """The exact tensor on inputs that are moved a little. A formula has its bounds instead.

        `unread` are those that the kernel does without. It may compute them, and not round them.
        """
        return []

    def but(self, **changes: Any) -> "Reference":
        return dataclasses.replace(self, **changes)

    def on(self, tensor: str, changed: Mapping[str, Array]) -> "Reference":
        """The reference for one tensor, with other values for some inputs or cotangents."""
        given = self.cotangents if is_gradient(tensor) else {}
        cotangents = {name: changed.get(cotangent_name(name), x) for name, x in given.items()}
        return self.but(
            op=dataclasses.replace(self.op, differentiable=is_gradient(tensor)),
            inputs={name: changed.get(name, x) for name, x in self.inputs.items()},
            draw_cotangent=lambda output, *_: cotangents.get(output),
        )

    def bounded(self, bounds: Bounds) -> Tensors:
        """The true values, with the bounds of the op's formula."""
        modelled = self.run(bounds)
        if self.op.exact is None:
            return modelled
        # The customary formula sets the budgets, so that a finer reference does not shrink them.
        return {
            name: modelled[name].but(
                value=exact.value,
                error=np.where(
                    np.isfinite(modelled[name].value), modelled[name].error, exact.error
                ),
            )
            for name, exact in self.run(bounds, Variant(self.op.exact)).items()
        }

    @lazy
    def tight(self) -> Tensors:
        """With the error of a kernel that rounds only at the end. It is always computed."""
        return self.bounded(Bounds(self.precision))

    def evaluation(self, arithmetic: Arithmetic, variant: Variant = THE_FORMULA) -> Evaluation:
        inputs = {
            name: arithmetic.given(x, self._provenance_of(x)) if format_of(x) else x
            for name, x in self.inputs.items()
        }
        formula = variant.formula or self.op.formula
        return Evaluation(formula, arithmetic, inputs, self.attrs, variant.backward, self.mutated)

    def incoming(self, arithmetic: Arithmetic, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """The cotangents of those that have one, as the arithmetic's data."""
        return {
            name: self._incoming(arithmetic, outputs[name], self.format_of(name), cotangent)
            for name, cotangent in self.cotangents_of(outputs).items()
        }

    def _incoming(self, arithmetic: Arithmetic, out: Any, fmt: Format, cotangent: Array) -> Any:
        provenance = self._provenance_of(cotangent)
        if isinstance(arithmetic, Bounds):
            # A result that is NaN or overflows has no gradient. A NaN cotangent there spreads to
            # exactly the gradient elements that depend on it.
            values = arithmetic.values(out)
            if not -fmt.largest <= values.min(initial=0) <= values.max(initial=0) <= fmt.largest:
                cotangent = np.where(np.isfinite(fmt.nearest(values)), widen(cotangent), np.nan)
        return arithmetic.given(cotangent, provenance)

    def _provenance_of(self, x: Array) -> Provenance:
        """If all inputs are wider than the dtype under test, a kernel may round them to it."""
        is_wide, fmt = self.precision.is_wide, format_of(x) or self.precision.working
        if not is_wide(fmt):
            return (
                Provenance.NARROW | Provenance.QUANTIZED if fmt.is_quantized else Provenance.NARROW
            )
        has_narrow = not all(map(is_wide, self.precision.inputs.values()))
        return Provenance.WIDE if has_narrow else Provenance.WIDE | Provenance.NARROW

    @property
    def wants_gradients(self) -> bool:
        return self.op.differentiable and self.wrt != ()

    def format_of(self, tensor: str) -> Format:
        """An input that changes in place keeps its format."""
        kept = {
            mutated_name(name): self.precision.inputs.get(name) for name in self.op.mutates or ()
        }
        return kept.get(tensor) or self.precision.format_of(tensor)

    @lazy
    def cotangent(self) -> Array:
        return self.cotangent_for(OUT, self.out_shape)

    def cotangent_for(self, output: str, shape: Shape) -> Array:
        """Zeros if no gradient flows into it."""
        drawn = self.draw_cotangent(output, shape, fmt := self.format_of(output))
        return np.zeros(shape, fmt.dtype) if drawn is None else drawn

    @lazy
    def cotangents(self) -> Mapping[str, Array]:
        """By output, for those that have a gradient."""
        return {OUT: self.cotangent} if self.op.shape else self.cotangents_of(self.outputs)

    def cotangents_of(self, outputs: Mapping[str, Any]) -> dict[str, Array]:
        """An input that changes in place gets none."""
        written = set(map(mutated_name, self.mutated))
        drawn = {
            name: self.draw_cotangent(name, x.shape, self.format_of(name))
            for name, x in outputs.items()
            if x.dtype.kind == "f" and name not in written and self.precision.inputs
        }
        return {name: x for name, x in drawn.items() if x is not None}

    @property
    def is_differentiable(self) -> bool:
        """Whether some output of a user's op has a gradient."""
        return bool(self.cotangents)

    def without_cotangents(self, outputs: Collection[str]) -> "Reference":
        draw = self.draw_cotangent
        return self.but(
            draw_cotangent=lambda name, *rest: None if name in outputs else draw(name, *rest)
        )

    @property
    def mutated(self) -> Sequence[str]:
        """The inputs that the op changes in place."""
        return self.op.mutates or ()

    @property
    def first_label(self) -> str | None:
        """The key of `out`, where the formula returns a mapping and that is known."""
        return None

    @lazy
    def outputs(self) -> Mapping[str, Array]:
        """For their names, shapes and dtypes only, since a large formula is not run whole."""
        if self.op.shape is None and self.is_large and self.cuts:
            return self.cuts.outputs
        return {name: x.value for name, x in self.tight.items() if not is_gradient(name)}

    def outputs_for(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        """The exact outputs for other inputs, with no bounds and no gradients."""
        return plain_outputs(self.op, inputs, self.attrs)

    @lazy
    def output_values(self) -> Mapping[str, Array]:
        in_blocks = self.is_large and self.cuts
        return self.outputs_for(self.inputs) if in_blocks else self.outputs

    @lazy
    def out_shape(self) -> Shape:
        """From the op's shape rule if it has one, which costs nothing."""
        if self.op.shape is None:
            return next(iter(self.outputs.values())).shape
        return result_shape(self.op, self._shapes, self.attrs)

    @lazy
    def size(self) -> int:
        """Of a user's op, only the inputs are known before it runs."""
        inputs = sum(x.size for x in self.inputs.values())
        if self.op.shape is None:
            return inputs
        return inputs + math.prod(self.out_shape) + scratch_size(self.op, self._shapes, self.attrs)

    @property
    def is_large(self) -> bool:
        return self.size > LARGE

    @lazy
    def cuts(self) -> Cuts | None:
        """How the case splits into blocks, or None if it must be judged whole."""
        if self.approximate:
            return None
        return (cuts_of if self.op.shape else probe_cuts)(self.op, self.inputs, self.attrs)

    @lazy
    def tie_breaks(self) -> TieBreaks | None:
        """None if there is no near tie."""
        return self.breaking_ties(nudges=False)

    def breaking_ties(self, nudges: bool) -> TieBreaks | None:
        def run(arithmetic: TieBreaking) -> dict[str, Array]:
            return {name: x.value for name, x in self.method(self, arithmetic, THE_FORMULA).items()}

        plain = run(watch := TieBreaking(self.precision, nudges=nudges))
        if (most_tied := max(watch.tied, default=1)) == 1:
            return None
        return TieBreaks(
            plain,
            lambda order: run(TieBreaking(self.precision, order, nudges)),
            most_tied,
            self.format_of,
        )

    @lazy
    def wide_inputs(self) -> dict[str, Array]:
        return {name: widen(x) if format_of(x) else x for name, x in self.inputs.items()}

    @lazy
    def quantization_error(self) -> float | None:
        with np.errstate(all="ignore"):
            estimate = self.op.quantization_error
            return estimate(self.inputs, self.attrs) if estimate else None

    def with_scales_like(self, got: Mapping[str, Array]) -> "Reference":
        """A quantizer's values are right or wrong for the scales that it returned."""
        if self.op.given_scales is None:
            return self
        return self.but(op=dataclasses.replace(self.op, formula=self.op.given_scales(got)))

    @lazy
    def with_flushed_inputs(self) -> "Reference | None":
        inputs = {name: _flushed(array) for name, array in self.inputs.items()}
        if all(inputs[name] is array for name, array in self.inputs.items()):
            return None
        return self.but(inputs=inputs)

    @lazy
    def with_rounded_scalars(self) -> "Reference | None":
        attrs = {
            name: float(self.precision.working.nearest(x)) if isinstance(x, float) else x
            for name, x in self.attrs.items()
        }
        # Rounding an attribute to inf or 0 is no excuse. For a scalar operand it is one, because
        # type promotion is documented to do that.
        lost = any(
            new != self.attrs[name] and (new == 0 or np.isinf(new))
            for name, new in attrs.items()
            if isinstance(new, float) and name not in self.op.inputs
        )
        return None if lost or attrs == self.attrs else self.but(attrs=attrs)

    @property
    def _shapes(self) -> dict[str, Shape]:
        return {name: x.shape for name, x in self.inputs.items()}


def _flushed(array: Array) -> Array:
    """With subnormals flushed to zero. Working on the bits avoids a float64 copy."""
    fmt = format_of(array)
    if fmt is None or fmt.is_quantized:  # no hardware flushes those
        return array
    bits = bits_of(array)
    sign = bits.dtype.type(1 << (8 * array.itemsize - 1))
    magnitude = bits & ~sign
    subnormal = (magnitude > 0) & (magnitude < 1 << (fmt.precision - 1))
    return np.where(subnormal, bits & sign, bits).view(array.dtype) if subnormal.any() else array
