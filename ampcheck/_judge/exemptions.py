"""Elements that are off their true value, and yet are another right answer or have an excuse."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array
from ampcheck._oracle.conventions import conventions
from ampcheck._oracle.distances import distance
from ampcheck._oracle.evidence import Alternative, Evidence, Excuse
from ampcheck._results.reasons import Reason, in_order

# Their errors are not rounding, and stay out of the pools.
_UNPOOLED = (Reason.FLUSHED, Reason.SCALE_FLOOR, Reason.OUT_OF_RANGE, Reason.CANCELLATION)


def against_nearest(evidence: Evidence, got: Array, alternatives: Iterable[Alternative]) -> Array:
    """`got`, moved to be as far from the true value as it is from the nearest right answer."""
    exact, fmt, moved = evidence.tight.expected, evidence.format, got
    right = evidence.tight.nearest if evidence.is_float else exact
    for each in alternatives:
        beyond = distance(got, each.value, fmt) - each.room
        is_nearer = each.where & (beyond < distance(moved, exact, fmt)) & (moved != right)
        if np.count_nonzero(is_nearer) <= each.most and is_nearer.any():
            rest = exact + np.copysign(beyond, got - each.value)
            rest = np.where(np.isfinite(exact), rest, moved)
            moved = np.where(is_nearer, np.where(beyond <= 0, right, rest), moved)
    return moved


@dataclass(frozen=True)
class Excused:
    last: Excuse | None  # the gravest that was needed, with the elements that needed it
    without: Array  # the elements that have none
    unpooled: Array


def excused(evidence: Evidence, got: Array, outside: Array) -> Excused:
    """Tries each excuse on the elements still outside, from the mildest."""
    unpooled, last = np.zeros(got.shape, bool), None
    strict = unpooled if (tied := evidence.shares_a_gradient) is None else outside & tied
    pending = outside & ~strict
    if evidence.is_float and pending.any() and (known := evidence.shortcut(got, pending)):
        return Excused(known, strict, unpooled)
    shared = conventions(evidence, got) if evidence.is_float else {}
    for reason, excuse in in_order({**shared, **evidence.own_excuses(got)}):
        if not pending.any():
            break
        if (covered := pending & (covers := excuse())).any():
            last, pending = Excuse(reason, covered), pending & ~covered
            if reason in (*_UNPOOLED, Reason.INEXACT_REFERENCE):
                unpooled = unpooled | (covered if reason in _UNPOOLED else covers)
    if last and evidence.is_float and not pending.any():
        near = evidence.near_a_jump(last.reason)
        unpooled = unpooled if near is None else unpooled | near
    return Excused(last, pending | strict, unpooled)
