"""What experiments ask about a call: how wrong it is, and how its kernel fares on other inputs."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ampcheck._explain.axes import Axis, axes_of
from ampcheck._explain.judged_call import JudgedCall
from ampcheck._formats import BF16, FP16, FP32, Array, format_of
from ampcheck._oracle.distances import DerivedBudget, distance, same
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.twins import TwinKind, eager_twins, result_of
from ampcheck._results import Element, Reason, Verdict
from ampcheck._tensors import is_cotangent
from ampcheck._worker.messages import Answer

Observations = Iterator[str]  # what an experiment yields: sentences that point to its cause

_RERUNS = 6
RUNS_IF_VARYING = 100


class Cause(NamedTuple):
    title: str
    evidence: str


class Trial(JudgedCall):
    """A call, and the further ones around it. Each is made once, when it is first needed."""

    @lazy
    def axes(self) -> list[Axis]:
        return axes_of(self)

    def cut_to(self, length: int) -> "Trial":
        trial = self
        for axis in self.axes:
            trial = axis.cut(trial, 0, min(axis.length(trial), length)) or trial
        return trial

    def scaled(self, factor: float) -> "Trial":
        return self.with_values(lambda name, x: x if is_cotangent(name) else x * factor)

    @lazy
    def ordinary(self) -> "Trial":
        return self.drawn()

    def drawn(self, positive: bool = False, seed: int = 0) -> "Trial":
        """The same shapes, filled with random values of order 1."""
        rng = np.random.default_rng(seed)
        return self.with_values(
            lambda _, x: rng.uniform(0.5, 1.5, x.shape) if positive else rng.normal(0, 1, x.shape)
        )

    def draws(self, positive: bool = False) -> list["Trial"]:
        """Trials on ordinary values: several, if one has too few results to say anything."""
        count = 1 if math.prod(self.shape) >= 64 else 8
        return [self.drawn(positive, seed) for seed in range(count)]

    @property
    def worst_elements(self) -> list[Element]:
        return [self.verdict.worst, *self.verdict.next_worst] if self.verdict.worst else []

    @property
    def worst(self) -> Element:
        return self.worst_elements[0]

    @lazy
    def tight_budget(self) -> Array:
        assert self.got is not None
        return DerivedBudget(self.expected, self.bound.error, self.result_format).budget(self.got)

    @lazy
    def outside(self) -> Array:
        """The elements beyond their budget."""
        assert self.got is not None
        value, error = self.bound.value.ravel(), self.bound.error.ravel()
        used = DerivedBudget(value, error, self.result_format).used(self.got.ravel())
        return np.asarray((used.reshape(self.got.shape) > 1) & self.evidence.judged)

    @lazy
    def wrong(self) -> Array:
        """The elements beyond their budget. If only the pool objects, those not rounded rightly."""
        if self.outside.any() or self.verdict.reason == Reason.OVER_TOLERANCE:
            return self.outside
        rounded = self.result_format.nearest(self.expected)
        return np.asarray(self.evidence.judged & (self.got != rounded))

    def error_norm(self, got: Array | None = None) -> float:
        """The L2 error over that of the result, where there is one. NaN if the kernel gave none."""
        got, fmt = self.got if got is None else got, self.result_format
        if got is None:
            return np.nan
        counted = self.evidence.defined() & (np.abs(self.expected) <= fmt.largest)
        gaps = np.nan_to_num(np.abs(got - self.expected)[counted], nan=np.inf, posinf=np.inf)
        size = max(float(np.linalg.norm(self.expected[counted])), fmt.smallest_normal)
        return float(np.linalg.norm(gaps) / size)

    def twin_errors(self, kinds: Callable[[Reference, str], list[TwinKind]]) -> list[float]:
        twins = [] if self.reference.approximate else kinds(self.reference, self.tensor)
        return [self.error_norm(result_of(kind, self.reference, self.tensor)) for kind in twins]

    @lazy
    def excess(self) -> float:
        """The kernel's error as a multiple of what rounding after each step costs."""
        if self.got is None:
            return np.nan
        errors = self.twin_errors(eager_twins)
        errors.append(self.error_norm(self.expected + self.tight_budget / 2))
        return self.error_norm() / max([x for x in errors if 0 < x < np.inf], default=1e-300)

    def relative_error(self, element: Element) -> float:
        """One element's relative error, which is infinite where there is no finite result."""
        if self.got is None:
            return np.inf
        got, expected = self.got[element.index], self.expected[element.index]
        error = 0.0 if got == expected else abs(got - expected) / abs(expected)
        return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))

    @lazy
    def reruns(self) -> list[Array]:
        runs = [self.got, *(self.but().got for _ in range(_RERUNS))]
        return [run for run in runs if run is not None]

    @lazy
    def varies(self) -> bool:
        """Whether runs on the same bits differ by enough of the error to be its cause."""
        if self.got is None or not self.worst_elements or not self.wrong.any():
            return False
        values = np.array([run[self.wrong] for run in self.reruns])
        error = np.abs(values[0] - self.expected[self.wrong])
        moved = ~same(values, values[0]).all(axis=0) & ~(np.ptp(values, axis=0) < error / 2)
        return bool(moved.mean() >= 0.25)

    @property
    def can_widen(self) -> bool:
        """Whether a run in fp32 makes sense: not where the operands or results are quantised."""
        formats = [self.format, *self.original.precision.outputs.values()]
        return self.format.stored is not FP32 and not any(f.is_quantized for f in formats)

    @lazy
    def wide(self) -> "Trial":
        return self.in_format(FP32) if self.can_widen else self

    @lazy
    def in_fp32(self) -> Verdict | None:
        """The verdict on the kernel's fp32 result, rounded once. None if it has no such result."""
        is_known = self.can_widen and not self.hangs and not self._stays_narrow()
        return self.rounded_once(self.varies) if is_known else None

    def rounded_once(self, varies: bool) -> Verdict | None:
        """The verdict on `wide`, rounded once. For a kernel that varies, the worst of many runs."""
        verdicts = []
        for run in [self.wide, *(self.wide.but() for _ in range((RUNS_IF_VARYING - 1) * varies))]:
            tensors, fault = run.returned.tensors, run.returned.fault
            if self.tensor in tensors and format_of(tensors[self.tensor]) in (None, FP32):
                rounded = {
                    name: self.own_reference.format_of(name).round(x) if format_of(x) else x
                    for name, x in tensors.items()
                }
                verdicts.append(self.verdict_on(Answer(rounded, fault.findings if fault else ())))
        return max(verdicts, key=lambda verdict: verdict.badness, default=None)

    def _stays_narrow(self) -> bool:
        """Whether the kernel takes fp32 only to cast it down, as its results' few digits show."""
        if self.wide.ordinary.got is None or self.wide.ordinary.expected.dtype.kind != "f":
            return False
        trials = [self.wide.ordinary, *self.wide.draws()[1:]]
        pairs = [(t.got.ravel(), t.expected.ravel()) for t in trials if t.got is not None]
        got, expected = (np.concatenate(each) for each in zip(*pairs, strict=True))
        for fmt in (FP16, BF16) if self.result_format is not FP32 else ():
            inexact = np.isfinite(got) & (fmt.nearest(expected) != FP32.nearest(expected))
            telling = np.unique(got[inexact & (np.abs(got) > 0)])
            if len(telling) > 3 and (fmt.nearest(telling) == telling).all():
                return True
        return False

    @property
    def cured_by_fp32(self) -> bool:
        return bool(self.in_fp32 and self.in_fp32.measured) and not self.shared_by_fp32

    @lazy
    def shared_by_fp32(self) -> bool:
        """Whether the fault is there with no 16-bit number involved."""
        if self.in_fp32 is None or not self.in_fp32.is_finding:
            return self.format.stored is FP32
        if self.varies or self.wide.got is None or not self.worst_elements or self.op.values_at:
            return True
        # fp32 may have a lesser fault of its own, in other elements.
        worst, fmt = self.worst, self.result_format
        results = np.array([worst.got, fmt.nearest(self.wide.got[worst.index])])
        narrow, wide = distance(results, np.full(2, worst.expected), fmt)
        return bool(wide > 0 and wide >= narrow / 2)
