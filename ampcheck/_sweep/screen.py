"""Runs in the worker, so that only the pairs that are not correctly rounded cross the pipe."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import FORMATS, Array, Format, bits_of, format_of, widen
from ampcheck._judge.scope import wrong_dtype, wrong_shape
from ampcheck._judge.squares import Squares
from ampcheck._ops import OPS, Op
from ampcheck._results import Verdict
from ampcheck._results.wording import worded
from ampcheck._sweep.record import VALUES
from ampcheck._tensors import OUT
from ampcheck._worker.execute import execute
from ampcheck._worker.messages import Call
from ampcheck.backend import Backend


@dataclass(frozen=True, kw_only=True)
class Rows(Call):
    """Runs a binary op on each x from the bits `first` up to `last`, with every y.

    The worker makes the inputs itself. The reply is a Screened.
    """

    first: int
    last: int


@dataclass
class Screened:
    equal: int = 0  # to the float64 result
    rounded: int = 0  # correctly, and not equal
    worst: tuple[float, int, float] = (-1, 0, 0)  # among those: ULPs, minus its number, got
    suspects: Array = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    got: Array = dataclasses.field(default_factory=lambda: np.zeros(0))  # for the suspects
    squares: Squares | None = None  # of the correctly rounded; None for a comparison
    caveats: dict[str, str] = dataclasses.field(default_factory=dict)


def screen_rows(backend: Backend, call: Rows) -> Screened | Verdict:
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
    found, suspects = Screened(caveats=caveats), []
    found.squares = Squares() if format_of(got) else None
    with np.errstate(all="ignore"):
        for number, row in enumerate(got.reshape(-1, len(bits))):
            x = call.first + number
            expected = (op.exact or op.formula)(values[x : x + 1], values, **call.attrs)
            suspects.append(number * len(bits) + _screen(found, x, widen(row), expected, op, fmt))
    at = np.concatenate(suspects)
    numbers = (call.first + at // len(bits)) * VALUES + at % len(bits)
    return dataclasses.replace(found, suspects=numbers, got=got[at])


def _screen(found: Screened, x: int, got: Array, expected: Array, op: Op, fmt: Format) -> Array:
    """Counts one row's correctly rounded results, and returns where the others are."""
    expected = widen(expected)
    errors = got - expected
    ulps = np.abs(errors)
    ulps /= fmt.ulp(expected)
    # Under half an ULP is the nearest value. Ties, NaN and inf need a closer look.
    rest = np.flatnonzero(~(ulps < 0.5))
    seen, nearest = got[rest], fmt.nearest(expected[rest])
    # Where a NaN may be an accident of the formula, the judge decides whether the pair counts.
    both_nan = np.isnan(seen) & np.isnan(nearest) & op.defines_nan
    right = (seen == nearest) | both_nan
    equal = np.count_nonzero(got == expected) + np.count_nonzero(both_nan)
    found.equal += int(equal)
    found.rounded += int(len(got) - equal - np.count_nonzero(~right))
    ulps[rest] = np.where(right, np.where(ulps[rest] == 0.5, 0.5, 0), -1)
    y = int(np.argmax(ulps))
    found.worst = max(found.worst, (float(ulps[y]), -(x * VALUES + y), float(got[y])))
    if found.squares:
        uncounted = rest[~(right & np.isfinite(nearest))]
        errors[uncounted] = expected[uncounted] = 0
        error, exact, overlap = map(
            float, (errors @ errors, expected @ expected, errors @ expected)
        )
        found.squares += Squares(len(got) - len(uncounted), error, exact, overlap, rounding=error)
    return np.asarray(rest[~right])
