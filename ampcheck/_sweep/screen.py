"""Runs in the worker, so that only the pairs that are not correctly rounded cross the pipe."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import FORMATS, Array, bits_of, format_of, widen
from ampcheck._judge.scope import wrong_dtype, wrong_shape
from ampcheck._judge.squares import Squares
from ampcheck._ops import OPS
from ampcheck._results import Verdict
from ampcheck._results.wording import worded
from ampcheck._sweep.record import EQUAL, ROUNDED, VALUES, Found, Pair
from ampcheck._tensors import OUT
from ampcheck._worker.execute import execute
from ampcheck._worker.messages import Call
from ampcheck.backend import Backend


@dataclass(frozen=True, kw_only=True)
class Rows(Call):
    """Runs a binary op on each x from the bits `first` up to `last`, with every y.

    The worker makes the inputs itself.
    """

    slab: int
    first: int
    last: int


def screen_rows(backend: Backend, call: Rows) -> tuple[Found, Array, Array] | Verdict:
    """The record of the correctly rounded pairs, then the numbers and results of the others."""
    op, fmt = OPS[call.op], FORMATS[call.dtype]
    bits = bits_of(patterns := fmt.patterns())
    # Whole operands and no broadcast, since that is the path that every kernel has.
    operands = (
        np.repeat(bits[call.first : call.last], len(bits)),
        np.tile(bits, call.last - call.first),
    )
    inputs = {name: each.view(fmt.dtype) for name, each in zip(op.inputs, operands, strict=True)}
    answer = execute(backend, dataclasses.replace(call, inputs=inputs))
    if isinstance(answer, Verdict):
        return answer
    got, values = answer.tensors[OUT], widen(patterns)
    sample = op.formula(np.ones(1), np.ones(1), **call.attrs)
    misfit = answer.fault or wrong_shape(got.shape, operands[0].shape)
    if misfit := misfit or wrong_dtype(got, sample, fmt):
        return misfit
    caveats = {str(x.reason): worded(x) for x in answer.findings if x.reason.is_caveat}
    found, suspects = Found(caveats=caveats), []
    with np.errstate(all="ignore"):
        for number, row in enumerate(got.reshape(-1, len(bits))):
            right, others = _screen(call, call.first + number, values, row)
            found += right
            suspects.append(number * len(bits) + others)
    at = np.concatenate(suspects)
    return found, (call.first + at // len(bits)) * VALUES + at % len(bits), got[at]


def _screen(call: Rows, x: int, values: Array, row: Array) -> tuple[Found, Array]:
    """The record of one row's correctly rounded results, and where the others are."""
    op, fmt, got = OPS[call.op], FORMATS[call.dtype], widen(row)
    expected = widen((op.exact or op.formula)(values[x : x + 1], values, **call.attrs))
    errors = got - expected
    ulps = np.abs(errors)
    ulps /= fmt.ulp(expected)
    # Under half an ULP is the nearest value. Ties, NaN and inf need a closer look.
    rest = np.flatnonzero(~(ulps < 0.5))
    seen, nearest = got[rest], fmt.nearest(expected[rest])
    # Where a NaN may be an accident of the formula, the judge decides whether the pair counts.
    both_nan = np.isnan(seen) & np.isnan(nearest) & op.defines_nan
    right = (seen == nearest) | both_nan
    equal = int(np.count_nonzero(got == expected) + np.count_nonzero(both_nan))
    histogram = {EQUAL: equal, ROUNDED: int(len(got) - equal - np.count_nonzero(~right))}
    ulps[rest] = np.where(right, np.where(ulps[rest] == 0.5, 0.5, 0), -1)
    y = int(np.argmax(ulps))
    worst = Pair(x * VALUES + y, *map(float, (values[x], values[y], got[y], expected[y], ulps[y])))
    uncounted = rest[~(right & np.isfinite(nearest))]
    errors[uncounted] = expected[uncounted] = 0
    error, exact, overlap = map(float, (errors @ errors, expected @ expected, errors @ expected))
    total = Squares(len(got) - len(uncounted), error, exact, overlap, rounding=error)
    squares = {call.slab: total} if format_of(row) else {}  # a comparison has none
    found = Found(histogram=histogram, worst=worst if worst.ulps >= 0 else None, squares=squares)
    return found, rest[~right]
