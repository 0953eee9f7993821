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
from ampcheck._ops import OPS
from ampcheck._oracle.distances import distance
from ampcheck._oracle.oracles import evidence_for
from ampcheck._oracle.reference import Reference
from ampcheck._precision import Precision
from ampcheck._results import Verdict
from ampcheck._sweep.record import NOT_FINITE, ROUNDED, VALUES, Finding, Found, Pair, Sweep
from ampcheck._sweep.screen import Rows, screen_rows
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
            what = "the kernel's file or ampcheck's version"
            raise InputError(f"{what} is another where the sweep ran")
        worker = worker_for(sweep.backend, self.selection.threads or 0, self.selection.timeout)
        found, rows = Found(slabs=(self.number,)), sweep.values // sweep.slabs
        for first in range(self.number * rows, (self.number + 1) * rows, _ROWS_PER_CALL):
            reply = worker.run(screen_rows, self._call(first))
            if isinstance(reply, Verdict):
                return reply
            right, suspects, got = reply
            found += right
            for start in range(0, len(suspects), _JUDGED_AT_ONCE):
                part = slice(start, start + _JUDGED_AT_ONCE)
                found += self._judged(suspects[part], got[part])
        worker.describe_again()
        return found, worker.descriptions[sweep.place], worker.modules

    def _call(self, first: int) -> Rows:
        op, last = OPS[self.sweep.op], min(first + _ROWS_PER_CALL, self.sweep.values)
        attrs = {name: each.default for name, each in op.attrs.items()}
        what = self.sweep.place, op.name, self.sweep.dtype, tuple(op.inputs), attrs
        return Rows(*what, kernel=self.kernel, slab=self.number, first=first, last=last)

    def _judged(self, numbers: Array, got: Array) -> Found:
        """The full judge, for the pairs that are not correctly rounded."""
        op = dataclasses.replace(OPS[self.sweep.op], differentiable=False)
        tested, attrs = FORMATS[self.sweep.dtype], self._call(0).attrs
        x, y = (tested.patterns()[each] for each in np.divmod(numbers, VALUES))
        inputs = dict(zip(op.inputs, (x, y), strict=True))
        reference = Reference(op, inputs, attrs, Precision.of(tested, inputs), lambda *_: None)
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
            figures = x[at], y[at], seen[at], expected[at], ulps[at]
            return Pair(int(numbers[at]), *map(float, figures))

        # These pairs are picked by their error, so the finding speaks of no figure of the whole.
        info = TensorInfo(got.shape, fmt, reference.precision.working)
        verdict = decide(dataclasses.replace(figures, squares=None), info)
        if reason := figures.misses.reason:
            alone = Verdict.of(reason, format=fmt.name)
            verdict = dataclasses.replace(verdict, findings=alone.findings)
        element = verdict.worst if verdict.is_finding else None
        return Found(
            histogram=histogram,
            outside=verdict.outside or 0,
            unjudged=verdict.unjudged or 0,
            worst=pair(int(np.argmax(np.where(judged, ulps, -1)))) if judged.any() else None,
            finding=Finding.of(verdict, pair(*element.index)) if element else None,
            squares={self.number: figures.squares} if figures.squares else {},
        )
