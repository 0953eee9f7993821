"""One call of the kernel under suspicion, on inputs of our choosing, and the verdict on it."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ampcheck._audit.calls import call_for
from ampcheck._audit.plan import Check
from ampcheck._audit.references import reference_for
from ampcheck._audit.verdicts import judge_for, left_out_of, verdicts_on
from ampcheck._formats import FP32, Array, Format, Shape, format_of, widen
from ampcheck._judge.scope import as_judged, in_due_format, wrong_dtype
from ampcheck._layouts import Layout, described_layout, placement
from ampcheck._machine import cores
from ampcheck._ops import Op
from ampcheck._oracle.blocks import blocks_of
from ampcheck._oracle.budgets import sound_bound
from ampcheck._oracle.distances import DerivedBudget
from ampcheck._oracle.evidence import Evidence, TwinRuns
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.oracles import evidence_for
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.ties import with_ties_like
from ampcheck._oracle.values import Estimate
from ampcheck._precision import Precision
from ampcheck._results import Element, Reason, Verdict
from ampcheck._tensors import cotangent_name, input_name, is_cotangent, is_gradient
from ampcheck._worker.execute import execute
from ampcheck._worker.messages import Answer, Call

_TWIN_RUNS = TwinRuns(sound=4)
_NO_REFERENCE = Verdict.of(Reason.REFUSED_INPUT, "The reference takes no such inputs.")


@dataclass(frozen=True)
class JudgedCall:
    check: Check
    backend: str
    place: str
    tensor: str
    original: Reference
    format: Format
    arrays: Mapping[str, Array]  # the inputs, and for a gradient the cotangents
    attrs: Mapping[str, Any]
    layouts: Mapping[str, Layout]
    tuning: int = 0  # the choice of autotune configurations

    @classmethod
    def of(cls, check: Check, backend: str, place: str, tensor: str) -> Self:
        """The case as the audit ran it."""
        check.worker(backend).start(check.format.name)
        reference = reference_for(check)
        incoming = reference.cotangents if is_gradient(tensor) else {}
        arrays = {**reference.inputs, **{cotangent_name(name): x for name, x in incoming.items()}}
        fields = (check.format, arrays, check.case.attrs, check.case.layouts(incoming))
        return cls(check, backend, place, tensor, reference, *fields)

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_arrays(self, changed: Mapping[str, Array]) -> Self:
        return self.but(arrays={**self.arrays, **changed})

    def with_values(self, change: Callable[[str, Array], Any]) -> Self:
        """The call with each float array replaced by `change(name, values in float64)`."""
        floats = ((name, x, fmt) for name, x in self.arrays.items() if (fmt := format_of(x)))
        return self.with_arrays({n: fmt.as_input(change(n, widen(x))) for n, x, fmt in floats})

    def in_format(self, fmt: Format) -> Self:
        """The call in another format. What is in fp32 already stays there."""
        narrow = (name for name, x in self.arrays.items() if format_of(x) not in (None, FP32))
        return self.but(format=fmt).with_arrays({n: fmt.round(self.arrays[n]) for n in narrow})

    def laid_out(self, names: Iterable[str], layout: str = "contiguous") -> Self:
        changed = dict.fromkeys(names, layout)
        return self.but(layouts={**self.layouts, **changed}) if changed else self

    @property
    def odd_layouts(self) -> dict[str, str]:
        """By tensor, in words, the layouts that are not contiguous."""
        odd = ((name, each) for name, each in self.layouts.items() if each != "contiguous")
        return {name: "with " * (not isinstance(x, str)) + described_layout(x) for name, x in odd}

    def strides(self, name: str) -> Shape:
        x, position = self.arrays[name], list(self.arrays).index(name)
        return placement(
            x, self.layouts.get(name, "contiguous") if x.size else "", position
        ).strides

    @property
    def op(self) -> Op:
        return self.original.op

    @property
    def inputs(self) -> dict[str, Array]:
        return {name: x for name, x in self.arrays.items() if not is_cotangent(name)}

    @lazy
    def own_reference(self) -> Reference:
        """The reference for these inputs, before it follows any choice that the kernel made."""

        def draw_cotangent(output: str, shape: Shape, _: Format) -> Array | None:
            given = self.arrays.get(cotangent_name(output))
            return None if given is None else np.resize(given, shape)

        given = self.original
        is_same = self.format is given.precision.tested
        outputs = {
            name: fmt if fmt is FP32 or is_same or self.attrs.get("to") else self.format
            for name, fmt in given.precision.outputs.items()
        }
        return given.but(
            op=dataclasses.replace(given.op, differentiable=is_gradient(self.tensor)),
            inputs=self.inputs,
            attrs=self.attrs,
            precision=Precision.of(self.format, self.inputs, outputs),
            draw_cotangent=draw_cotangent,
        )

    @lazy
    def reference(self) -> Reference:
        own = self.own_reference
        if is_gradient(self.tensor) and isinstance(self.answer, Answer):
            left_out = left_out_of(self.answer, self.check.case)
            own = own.without_cotangents(left_out) if left_out else own
            return with_ties_like(own, self.answer.tensors)
        if self.op.scales and isinstance(self.answer, Answer):
            return own.with_scales_like(self.answer.tensors)
        return own

    @lazy
    def has_reference(self) -> bool:
        return self._reference_runs()

    def _reference_runs(self) -> bool:
        """Whether the reference runs on these inputs. It may insist on a dtype or a length."""
        try:
            return not self.op.in_pytorch or bool(self.own_reference.tight)
        except Exception:
            return False

    @lazy
    def bound(self) -> Estimate:
        """The true values, and how far a sound kernel may be from each."""
        evidence = self.evidence
        if evidence.is_bound or not evidence.is_float:
            return sound_bound(self.reference, self.tensor)
        with np.errstate(all="ignore"):
            error = evidence.spread(next(evidence.budgets(_TWIN_RUNS)).error)
        return evidence.estimate.but(error=np.where(evidence.judged, error, np.inf))

    @lazy
    def evidence(self) -> Evidence:
        return evidence_for(self.reference, self.tensor)

    @lazy
    def call(self) -> Call:
        case = dataclasses.replace(self.check.case, attrs=dict(self.attrs))
        check = dataclasses.replace(self.check, case=case, format=self.format)
        return dataclasses.replace(
            call_for(check, self.own_reference, self.place),
            layouts=dict(self.layouts),
            tuning=self.tuning,
            inference=call_for(self.check, self.original, self.place).inference,
            cotangents=dict(self.own_reference.cotangents) if is_gradient(self.tensor) else {},
        )

    def ask_kernel(self, **changes: Any) -> Answer | Verdict:
        call = dataclasses.replace(self.call, **changes)
        return self.check.worker(self.backend).run(execute, call)

    @lazy
    def answer(self) -> Answer | Verdict:
        return self.ask_kernel() if self.has_reference else _NO_REFERENCE

    @property
    def returned(self) -> Answer:
        """The answer, which is empty if the kernel gave none."""
        return self.answer if isinstance(self.answer, Answer) else Answer({})

    @property
    def hangs(self) -> bool:
        return self.verdict.reason == Reason.TIMEOUT

    @lazy
    def verdict(self) -> Verdict:
        return self.verdict_on(self.answer)

    def verdict_on(self, answer: Answer | Verdict) -> Verdict:
        if isinstance(answer, Verdict):
            return answer
        check = dataclasses.replace(self.check, format=self.format)
        judge = dataclasses.replace(judge_for(check, self.own_reference, cores()), profiled=False)
        # Tied gradients are judged together, and so are values and their scales.
        names = answer.tensors if self.op.tie_groups or self.op.scales else ()
        (verdicts,) = verdicts_on(judge, check.case, [dict.fromkeys([self.tensor, *names], answer)])
        return verdicts[self.tensor]

    @lazy
    def got(self) -> Array | None:
        """The kernel's tensor in float64. None unless it returned one that can be compared."""
        tensor = self.returned.tensors.get(self.tensor)
        if tensor is None or tensor.shape != self.expected.shape:
            return None
        tensor = in_due_format(tensor, self.reference, self.tensor)
        if wrong_dtype(tensor, self.expected, self.result_format):
            return None
        return as_judged(widen(tensor), self.evidence)

    @property
    def expected(self) -> Array:
        return self.reference.tight[self.tensor].value

    @property
    def result_format(self) -> Format:
        return self.own_reference.format_of(self.tensor)

    @property
    def shape(self) -> Shape:
        """The shape of the tensor in question."""
        if is_gradient(self.tensor):
            return self.arrays[input_name(self.tensor)].shape
        reference = self.own_reference
        is_ruled = reference.op.shape and self.tensor in reference.op.outputs
        return reference.out_shape if is_ruled else reference.outputs[self.tensor].shape

    def budget_at(self, element: Element) -> float | None:
        """One element's budget, unless it is exact. Of a large case, only its block is computed."""
        index = element.index
        reference, corner = self.reference, [0] * len(index)
        if reference.is_large and reference.cuts and not reference.op.tie_groups:
            for block in blocks_of(reference, [self.tensor]):
                region = block.regions[self.tensor] or (slice(None),) * len(index)
                spans = [range(n)[s] for n, s in zip(self.shape, region, strict=True)]
                if all(map(operator.contains, spans, index)):
                    reference, corner = block.make(), [each.start for each in spans]
                    break
        bound = self.bound if reference is self.reference else sound_bound(reference, self.tensor)
        if bound.value.dtype.kind != "f":
            return None
        at = tuple(map(operator.sub, index, corner))
        value, error, got = np.array([[bound.value[at]], [bound.error[at]], [element.got]])
        return float(DerivedBudget(value, error, self.result_format).budget(got)[0])

    @property
    def size(self) -> int:
        result = math.prod(self.own_reference.out_shape) if self.has_reference else 0
        return max([result, *(x.size for x in self.arrays.values())])
