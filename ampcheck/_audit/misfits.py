"""Judges the values of a tensor of the wrong dtype or shape, so that one fault hides no other."""

import math

import numpy as np

from ampcheck._formats import Array, widen
from ampcheck._judge.judge import Judge
from ampcheck._results import Reason, Verdict


def with_values_judged(judge: Judge, name: str, got: Array, verdict: Verdict) -> Verdict:
    """Such a verdict gets the figures that the tensor has once it is cast or reshaped."""
    if verdict.reason == Reason.WRONG_SHAPE and got.size == math.prod(shape := judge.shape(name)):
        got = got.reshape(shape)
        values = with_values_judged(judge, name, got, judge.verdicts([{name: got}])[0][name])
        return values.plus(*verdict.findings)
    if verdict.reason != Reason.WRONG_DTYPE or not np.can_cast(got.dtype, np.float64):
        return verdict
    wide = widen(got)
    with np.errstate(all="ignore"):
        # The reference may be too large to hold whole, so the judge says which type is due.
        for cast in (judge.reference.format_of(name).round, _integers, _booleans):
            values = judge.verdicts([{name: cast(wide)}])[0][name]
            if values.reason != verdict.reason:
                return values.plus(*verdict.findings)
    return verdict


def _integers(values: Array) -> Array:
    return values.astype(np.int64)


def _booleans(values: Array) -> Array:
    return values.astype(bool)
