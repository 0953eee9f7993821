"""One part of a sweep, as a task for an executor."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampcheck._audit.selection import Selection
from ampcheck._errors import InputError
from ampcheck._formats import FORMATS, Array, widen
from ampcheck._judge.measure import Request, measure
from ampcheck._judge.rules import TensorInfo, decide
from ampcheck._judge.scope import as_judged
from ampcheck._judge.squares import Squares
from ampcheck._ops import OPS
from ampcheck._oracle.distances import distance
from ampcheck._oracle.oracles import evidence_for
from ampcheck._oracle.reference import Reference
from ampcheck._precision import Precision
from ampcheck._results import Verdict
from ampcheck._sweep.record import EQUAL, NOT_FINITE, ROUNDED, VALUES, Finding, Found, Pair, Sweep
from ampcheck._sweep.screen import Rows, Screened, screen_rows
from ampcheck._tensors import OUT
from ampcheck._usercode import CodeRef, digest_of
from ampcheck._worker.client import worker_for

_ROWS_PER_CALL = 32
_JUDGED_AT_ONCE = 2**16
_WIDEST_CLASS = 16  # 2¹⁶ ULPs and more are one class


@dataclass(frozen=True)
class Slab:
    selection: Selection
    sweep: Sweep
    kernel: CodeRef | None
    number: int

    def run(self) -> tuple[Found, dict[str, Any], dict[str, str]] | Verdict:
        """What it found, the library's description, and the modules that the kernel imported."""
        sweep = self.sweep
        if digest_of([self.kernel]) != sweep.digest:
            raise InputError(
                "the kernel's file or ampcheck's version is another where the sweep ran"
            )
        worker = worker_for(sweep.backend, self.selection.threads or 0, self.selection.timeout)
        found, rows = Found(slabs=(self.number,)), sweep.values // sweep.slabs
        for first in range(self.number * rows, (self.number + 1) * rows, _ROWS_PER_CALL):
            reply = worker.run(screen_rows, self._call(first))
            if isinstance(reply, Verdict):
                return reply
            found += self._correct(reply)
            for start in range(0, len(reply.suspects), _JUDGED_AT_ONCE):
                part = slice(start, start + _JUDGED_AT_ONCE)
                found += self._judged(reply.suspects[part], reply.got[part])
        worker.describe_again()
        return found, worker.descriptions[sweep.place], worker.modules

    def _call(self, first: int) -> Rows:
        op, last = OPS[self.sweep.op], min(first + _ROWS_PER_CALL, self.sweep.values)
        attrs = {name: each.default for name, each in op.attrs.items()}
        where = self.sweep.place, op.name, self.sweep.dtype
        return Rows(*where, tuple(op.inputs), attrs, kernel=self.kernel, first=first, last=last)

    def _reference(self, numbers: Array) -> Reference:
        op = dataclasses.replace(OPS[self.sweep.op], differentiable=False)
        fmt = FORMATS[self.sweep.dtype]
        operands = (fmt.patterns()[each] for each in np.divmod(numbers, VALUES))
        inputs = dict(zip(op.inputs, operands, strict=True))
        return Reference(
            op, inputs, self._call(0).attrs, Precision.of(fmt, inputs), lambda *_: None
        )

    def _correct(self, screened: Screened) -> Found:
        ulps, number, got = screened.worst
        numbers = np.array([-number])
        worst = _pair(self._reference(numbers), numbers, 0, got, ulps) if ulps >= 0 else None
        histogram = {EQUAL: screened.equal, ROUNDED: screened.rounded}
        squares = self._own(screened.squares)
        return Found(histogram=histogram, worst=worst, caveats=screened.caveats, squares=squares)

    def _own(self, squares: Squares | None) -> dict[int, Squares]:
        return {self.number: squares} if squares else {}

    def _judged(self, numbers: Array, got: Array) -> Found:
        """The full judge, for the pairs that are not correctly rounded."""
        reference = self._reference(numbers)
        evidence = evidence_for(reference, OUT)
        figures = measure(got, evidence, Request(got.shape, (0,)))
        judged, fmt = evidence.judged, evidence.format
        seen, expected = widen(as_judged(got, evidence)), widen(reference.tight[OUT].value)
        with np.errstate(all="ignore"):
            ulps = distance(seen, expected, fmt) / fmt.ulp(expected)
            ulps[np.isinf(seen) & (np.abs(expected) <= fmt.largest)] = np.inf
            if got.dtype == bool:
                ulps = np.ones(got.shape)
            powers = np.ceil(np.log2(ulps[judged])).clip(0, _WIDEST_CLASS + 1)
        powers[np.isinf(ulps[judged])] = -1
        powers[ulps[judged] == 0] = -2  # an overflow, as a narrow format stores it
        histogram = {
            {-1: NOT_FINITE, -2: ROUNDED}.get(power) or str(2 ** int(power)): int(count)
            for power, count in zip(*np.unique(powers, return_counts=True), strict=True)
        }

        def pair(at: int) -> Pair:
            return _pair(reference, numbers, at, seen[at], ulps[at])

        # These pairs are picked by their error, so the finding speaks of no figure of the whole.
        verdict = decide(
            dataclasses.replace(figures, squares=None),
            TensorInfo(got.shape, fmt, reference.precision.working),
        )
        if reason := figures.misses.reason:
            alone = Verdict.of(reason, format=fmt.name)
            verdict = dataclasses.replace(verdict, findings=alone.findings)
        return Found(
            histogram=histogram,
            outside=verdict.outside or 0,
            unjudged=verdict.unjudged or 0,
            worst=pair(int(np.argmax(np.where(judged, ulps, -1)))) if judged.any() else None,
            finding=Finding.of(verdict, pair(*verdict.worst.index))
            if verdict.is_finding and verdict.worst
            else None,
            squares=self._own(figures.squares),
        )


def _pair(reference: Reference, numbers: Array, at: int, got: float, ulps: float) -> Pair:
    x, y = (float(each[at]) for each in reference.wide_inputs.values())
    expected = float(reference.tight[OUT].value[at])
    return Pair(int(numbers[at]), x, y, float(got), expected, float(ulps))
