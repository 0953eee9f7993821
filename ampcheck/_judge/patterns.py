"""Which elements of a failed tensor are wrong, and how they relate to the right ones.

This decides no verdict. A relation is stated only if it leaves no more than rounding unexplained.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
from numpy.linalg import norm

from ampcheck._formats import Array

Relation = dict[str, Any]  # its `kind`, and the blanks of that sentence in `_results/wording.py`
Spans = Mapping[int, list[range]]  # by axis, for those along which the fault is confined
Guesses = Iterator[tuple[Relation, Array, Any]]  # each with what it makes of a part, and that part

_MOST_SPANS = 3  # along one axis
_LEFT_OVER = 3  # times a sound kernel's error: what a relation may leave unexplained
_CLEARLY = 4  # times that leftover: the error that it must explain
_LEAST_LINE = 8  # elements, for a row or a column to have a factor or an offset of its own


@dataclass(frozen=True)
class Pattern:
    spans: Spans
    facts: Mapping[str, Any] = field(default_factory=dict)
    count: int = 0  # of the wrong elements, where those stand out from the rest


@dataclass(frozen=True)
class Compared:
    """A whole tensor beside its exact values. Both are 0 where it is not judged."""

    got: Array
    exact: Array
    outside: Array  # the elements beyond their budget

    @np.errstate(all="ignore")
    def pattern(self, usual: float, pooled: Spans) -> Pattern:
        """`usual` is the relative error of a sound kernel, and `pooled` where errors stand out."""
        if not (finite := np.isfinite(self.got + self.exact))[self.outside].all():
            return Pattern(_spans_of(self.outside))
        got, exact = (np.where(finite, x, 0) for x in (self.got, self.exact))
        wrong, error = self.outside, got - exact
        relation = _first_of(
            chain(_by_values(got, exact), _by_places(got, exact)), got, exact, usual
        )
        # Elements that have just made it past their budget are no picture of the fault.
        is_apart = _is_rounding(got[~wrong], exact[~wrong], usual / 2)
        is_apart &= bool(norm(error[wrong]) > norm(error[~wrong]))
        spans, facts = (_spans_of(wrong), _triangle(wrong)) if is_apart else (pooled, {})
        count = int(wrong.sum()) if is_apart and (spans or wrong.mean() <= 0.5) else 0
        if spans:
            part = np.ix_(*(_indices(spans.get(at), n) for at, n in enumerate(got.shape)))
            if (size := norm(exact[part])) > 0 and 2 * exact[part].size <= exact.size:
                facts["local_rel_l2"] = float(norm(error[part]) / size)
            relation = relation or _within(got[part], exact[part], usual, _by_values, _by_places)
        elif count:
            relation = relation or _within(got[wrong], exact[wrong], usual, _by_values)
        relation = relation or _first_of(_by_lines(got, exact), got, exact, usual)
        return Pattern(spans, facts | ({"relation": relation} if relation else {}), count)


def explains(guess: Array, got: Array, exact: Array, usual: float) -> bool:
    """Whether `got` is that guess but for rounding, and clearly not the exact result."""
    is_clear = norm(got - exact) > _CLEARLY * max(norm(got - guess), usual * norm(exact) / 2)
    return bool(is_clear and _is_rounding(got, guess, usual))


def _is_rounding(got: Array, exact: Array, usual: float) -> bool:
    return bool(norm(got - exact) <= _LEFT_OVER * max(usual, 2**-40) * norm(exact))


def _first_of(guesses: Guesses, got: Array, exact: Array, usual: float) -> Relation | None:
    holding = (x for x, guess, part in guesses if explains(guess, got[part], exact[part], usual))
    return next(holding, None)


def _within(
    got: Array, exact: Array, usual: float, *kinds: Callable[..., Guesses]
) -> Relation | None:
    """The relation in a part of the tensor."""
    found = _first_of(chain(*(each(got, exact) for each in kinds)), got, exact, usual)
    return found and found | {"is_local": True}


def _by_values(got: Array, exact: Array) -> Guesses:
    if not got.any() or np.ptp(got) == 0 < np.ptp(exact):
        yield {"kind": "constant", "value": float(got.flat[0]) + 0.0}, got, ...
    if got.size > 1:  # any one number is a multiple of another
        factor = float(np.vdot(got, exact) / np.vdot(exact, exact))
        yield {"kind": "factor", "factor": factor}, factor * exact, ...
        offset = float(np.mean(got - exact))
        yield {"kind": "offset", "offset": offset}, exact + offset, ...


def _by_places(got: Array, exact: Array) -> Guesses:
    """The right values, elsewhere."""
    for axis, length in reversed(list(enumerate(got.shape))):
        before = (slice(None),) * axis
        if length > 1:
            first = np.broadcast_to(exact[(*before, slice(1))], got.shape)
            yield {"kind": "repeated", "axis": axis}, first, ...
            yield {"kind": "reversed", "axis": axis}, np.flip(exact, axis), ...
        for steps in (each for each in (1, -1, 2, -2) if 2 * abs(each) < length):
            part = (*before, slice(max(steps, 0), length + min(steps, 0)))
            moved = np.roll(exact, steps, axis)[part]
            yield {"kind": "shifted", "axis": axis, "steps": steps}, moved, part
    if got.ndim > 1:
        yield {"kind": "transposed"}, exact.swapaxes(-1, -2).reshape(got.shape), ...
    if got.size >= _LEAST_LINE:
        in_order = np.empty(got.size)
        in_order[np.argsort(got, None)] = np.sort(exact, None)
        # Any two samples of one distribution are alike once sorted, so each value must match.
        if np.allclose(in_order, got.ravel(), rtol=2**-7, atol=0):
            yield {"kind": "permuted"}, in_order.reshape(got.shape), ...


def _by_lines(got: Array, exact: Array) -> Guesses:
    """As from a wrong statistic of each row, or a wrong weight or bias of each column."""
    lines = {"row": (-1,), "column": tuple(range(got.ndim - 1))} if got.ndim > 1 else {}
    for line, axes in lines.items():
        squares = np.sum(exact * exact, axes, keepdims=True)
        if 1 < squares.size <= got.size / _LEAST_LINE:
            factors = np.nan_to_num(np.sum(got * exact, axes, keepdims=True) / squares, nan=1)
            offsets = np.mean(got - exact, axes, keepdims=True)
            for kind, x, guess in (
                ("factors", factors, factors * exact),
                ("offsets", offsets, exact + offsets),
            ):
                ends = {"least": float(x.min()), "most": float(x.max())}
                yield {"kind": kind, "line": line, **ends}, guess, ...


def _spans_of(wrong: Array) -> Spans:
    found = {}
    for axis, length in enumerate(wrong.shape if wrong.any() else ()):
        hit = np.asarray(wrong.any(tuple(at for at in range(wrong.ndim) if at != axis)))
        at, runs = np.flatnonzero(hit), runs_of(hit, 1, length)
        steps = np.unique(np.diff(at))
        if len(at) > _MOST_SPANS and len(steps) == 1 and steps[0] > 1:
            found[axis] = [range(at[0], at[-1] + 1, steps[0])]
        elif len(at) == sum(map(len, runs)) < length and (2 * len(at) <= length or not runs[1:]):
            found[axis] = runs
    return found


def runs_of(hot: Array, width: int, length: int) -> list[range]:
    """The ranges of these slices, which are `width` long. One range stands for too many."""
    edges = (np.flatnonzero(np.diff(hot, prepend=False, append=False)) * width).tolist()
    if len(edges) > 2 * _MOST_SPANS:
        edges = [edges[0], edges[-1]]
    return [range(a, min(b, length)) for a, b in zip(edges[::2], edges[1::2], strict=True)]


def _indices(spans: list[range] | None, length: int) -> list[int]:
    return [at for each in spans or [range(length)] for at in each]


def _triangle(wrong: Array) -> dict[str, Any]:
    """The side of the diagonal, if all wrong elements lie on one and are too many for chance."""
    if wrong.ndim < 2 or wrong.shape[-1] != wrong.shape[-2] or wrong.sum() < _LEAST_LINE:
        return {}
    rows, columns = np.nonzero(wrong)[-2:]
    sides = {"on": rows == columns, "above": rows < columns, "below": rows > columns}
    is_spread = len(set(rows)) > 1 < len(set(columns))
    return next(({"diagonal": side} for side, x in sides.items() if is_spread and x.all()), {})
