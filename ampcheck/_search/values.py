"""The values that the reference's structure calls for, and NaN where it does not look."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampcheck._formats import Array, format_of, widen
from ampcheck._search.domains import Kind, Random, normalisation
from ampcheck._search.resizing import renormalised
from ampcheck._search.subject import Input, Subject, Trace, is_same

_RANKS = re.compile("topk|sort|kthvalue|median|^(a|arg|cum|f|adaptive_)?(max|min)")
_SOFTMAXES = re.compile("softmax|logsumexp|logaddexp|logcumsumexp|cross_entropy|attention")
_EXPONENTIALS, _SPREADS = re.compile("^exp(?!and)"), re.compile("^var|^std|_norm$")
_MOST_TENSORS = 3
WITH_OPTIONS = ("large", "zeros")  # alone, they are among the cases that are always run
# A score below the finite numbers that kernels take for -inf, such as -5e4, but above -1e6.
LOWEST, _LOWEST_SCORE = "lowest", -(2.0**17)
LOWEST_ULP = float(np.spacing(np.float32(-_LOWEST_SCORE)))

Change = Callable[[Array, Random], Array]  # on float64 values, or on a mask's own


@dataclass(frozen=True)
class Pattern:
    tensors: tuple[str, ...]
    name: str
    words: str
    changes: tuple[Change, ...]  # one for each tensor
    is_finite: bool = True  # if not, it runs forward only

    def applied(self, given: Input, random: Random) -> Input | None:
        for name, change in zip(self.tensors, self.changes, strict=True):
            if (x := given.arrays.get(name)) is None or not x.size:
                return None
            fmt = format_of(x)
            found = change(np.array(widen(x) if fmt else x, ndmin=1), random).reshape(x.shape)
            given = given.but(name, fmt.as_input(found) if fmt else found)
        return given


def patterns_of(subject: Subject, trace: Trace) -> Iterator[Pattern]:
    """Of one tensor's, the likeliest to show a bug come first."""
    free = (name for name in subject.arguments if name not in subject.fixed)
    domains = {name: subject.domains[name] for name in free if name in subject.domains}
    data = [name for name, each in domains.items() if each.is_data]
    ranks, has_exp, has_spread, has_softmax = (
        any(map(each.search, trace.ops)) for each in (_RANKS, _EXPONENTIALS, _SPREADS, _SOFTMAXES)
    )
    has_softmax |= has_exp and (ranks or {"sum", "log"} <= {*trace.ops})  # it is written out
    has_exp |= has_softmax
    has_mean = has_spread or "mean" in trace.ops
    is_fp32 = all(subject.arrays[name].dtype == np.float32 for name in data)
    has_range = is_fp32 or all(subject.arrays[name].dtype.name == "bfloat16" for name in data)
    thresholds = sorted(x for x in trace.thresholds if np.isfinite(x))[:4]
    around = functools.partial(_around, thresholds)
    for count, name, words, change, is_finite in (
        (_MOST_TENSORS * (ranks or has_exp), "far_below", "is far below zero", _far_below, True),
        (2 * ranks, "ties", "has many equal values", _ties, True),
        (has_softmax, "masked", "begins with a long run of -inf", _masked, False),
        (2 * bool(thresholds), "thresholds", f"is at and around {thresholds}", around, True),
        (has_spread or ranks, "constant", "has rows that are all one number", _constant, True),
        (has_softmax, "masked_row", "has a row of -inf", _masked_row, False),
        (ranks, "nan", "has a NaN as its last element", _last(np.nan), False),
        (ranks and not has_exp, "inf", "has inf as its last element", _last(np.inf), False),
        (1, "large", "is 32 times as large", lambda x, _: 32 * x, True),
        (1, "zeros", "has a row of zeros", functools.partial(_row_of, 0), True),
        (has_mean and is_fp32, "far_off", "has a mean of 8192 deviations", _far_off, False),
    ):
        yield from (Pattern((x,), name, words, (change,), is_finite) for x in data[:count])
    for name, domain in domains.items():
        yield from _structured(name, subject.arrays[name], domain.kind)
        is_signed = domain.kind in (Kind.ONE_SIGN, Kind.UNIFORM) and not domain.is_data
        if is_signed and subject.arrays[name].shape in trace.thresholds.get(0, ()):
            yield Pattern((name,), "some_zeros", "has some zeros", (_zeros,), False)
    if has_softmax and data[1:]:
        yield Pattern(
            (*data[:2],), "opposed", "have products far below zero", (_far_above, _opposite)
        )
    if has_softmax and has_range and data:
        yield _lowest(data, trace.has_products)
    signed = [name for name, x in domains.items() if x.is_data or x.kind is Kind.ONE_SIGN]
    pairs = itertools.combinations(signed[:6], 2)
    alike = [(a, b) for a, b in pairs if subject.arrays[a].shape == subject.arrays[b].shape]
    for pair in [each for each in alike if {*each} <= {*data}][:1]:
        yield Pattern(pair, "both_zero", "are both 0 in the same places", (_zeros, _zeros))
    for pair in alike[: _MOST_TENSORS * (has_softmax and not trace.has_products)]:
        yield Pattern(pair, "minus_inf", "are both -inf in one place", (_minus_inf,) * 2, False)
    likely = [n for n, x in domains.items() if _is_distribution(subject.arrays[n], x.kind)]
    if len(likely) == 2:
        changes = tuple(functools.partial(_sparse, subject.arrays[name]) for name in likely)
        yield Pattern(
            (*likely,), "both_zero", "have the probability 0 in the same places", changes, False
        )


def _structured(name: str, x: Array, kind: Kind) -> Iterator[Pattern]:
    if _is_distribution(x, kind):
        yield Pattern((name,), "sparse", "has probabilities of 0", (functools.partial(_sparse, x),))
        yield Pattern(
            (name,), "peaked", "has dominant probabilities", (functools.partial(_peaked, x),)
        )
    elif x.dtype.kind in "iu" and x.itemsize == 1 and np.ptp(widen(x)) > 128:
        ends = np.array([np.iinfo(x.dtype).min, np.iinfo(x.dtype).max], x.dtype)
        yield Pattern((name,), "ends", f"has only {ends}", (lambda x, r: r.choice(ends, x.shape),))
    elif (kind is Kind.MASK or x.dtype == bool) and x.size > 1:
        both = np.unique(widen(x)) if format_of(x) else np.array([False, True])
        for at, value in enumerate(both if len(both) == 2 else ()):
            run = functools.partial(_run_of, value, both[1 - at])
            yield Pattern((name,), f"run{at}", f"begins with a long run of {value}", (run,))
        if len(both) == 2:
            yield Pattern((name,), "holes", "has holes", (lambda x, r: r.choice(both, x.shape),))
        for at, value in enumerate(both if len(both) == 2 and x.ndim > 1 else ()):
            row = functools.partial(_row_of, value)
            yield Pattern((name,), f"row{at}", f"has a row that is all {value}", (row,))


def _ties(x: Array, random: Random) -> Array:
    return np.asarray(random.choice([-1.0, 0.5, 1.0], x.shape) * (np.abs(x).max() or 1))


def _far_below(x: Array, _: Random) -> Array:
    """Past where exp() underflows in fp32."""
    return np.asarray(x - x.max() - 128)


def _far_above(x: Array, _: Random) -> Array:
    return np.asarray(x / (np.abs(x).max() or 1) / 8 + 8)


def _opposite(x: Array, random: Random) -> Array:
    return -_far_above(x, random) * max(2 / x.shape[-1] ** 0.5, 1 / 2)


def _masked(x: Array, random: Random) -> Array:
    return _run_of(-np.inf, x, x, random)


def _run_of(first: Any, rest: Any, x: Array, _: Random) -> Array:
    is_first = np.arange(x.shape[-1]) < x.shape[-1] * 7 // 8
    return np.broadcast_to(np.where(is_first, first, rest), x.shape).copy()


def _row_of(value: Any, x: Array, _: Random) -> Array:
    x[(0,) * (x.ndim - 1)] = value
    return x


def _masked_row(x: Array, random: Random) -> Array:
    return _row_of(-np.inf, x, random)


def _constant(x: Array, random: Random) -> Array:
    """Powers of two, whose sums are exact."""
    return np.broadcast_to(random.choice([-2.0, 0.5, 1.0], (*x.shape[:-1], 1)), x.shape)


def _last(value: float) -> Change:
    def change(x: Array, _: Random) -> Array:
        x.flat[-1] = value
        return x

    return change


def _far_off(x: Array, _: Random) -> Array:
    """So far that E[x²] - E[x]² has no digit left in fp32."""
    return np.asarray(x + 8192 * (x.std() or 1))


def _lowest(data: list[str], has_products: bool) -> Pattern:
    """All scores are one power of two, so that no rounding tells them apart."""

    def scores(x: Array, _: Random) -> Array:
        return np.full(x.shape, _LOWEST_SCORE)

    def terms(x: Array, _: Random) -> Array:
        return np.full(x.shape, _LOWEST_SCORE / 64 / 2 ** int(np.log2(x.shape[-1])))

    if not (has_products and data[1:]):
        return Pattern((data[0],), LOWEST, "is all about -1e5", (scores,), False)
    changes = (lambda x, _: np.full(x.shape, 64.0)), terms
    return Pattern((*data[:2],), LOWEST, "have products of about -1e5", changes, False)


def _around(thresholds: list[float], x: Array, random: Random) -> Array:
    near = random.choice(thresholds, x.shape) * random.choice([1, 1, 0.75, 1.25, 2, -2], x.shape)
    return np.where(random.random(x.shape) < 0.5, near, x)


def _zeros(x: Array, random: Random) -> Array:
    x.flat[::4] = 0
    return _row_of(0, x, random) if x.ndim > 1 else x


def _minus_inf(x: Array, _: Random) -> Array:
    x.flat[0] = -np.inf
    return x


def _is_distribution(x: Array, kind: Kind) -> bool:
    found = normalisation(widen(x)) if kind is Kind.NORMALISED else None
    return found is not None and found[1] != 2


def _sparse(example: Array, x: Array, _: Random) -> Array:
    """Every second probability is 0, and the first row is certain."""
    axis, power = normalisation(widen(example)) or (0, 1)
    rows, zero = np.moveaxis(x, axis, -1), 0 if power else -np.inf
    rows[..., 1::2] = rows[(0,) * (x.ndim - 1)][1:] = zero
    return _renormalised(x, example)


def _peaked(example: Array, x: Array, _: Random) -> Array:
    axis, power = normalisation(widen(example)) or (0, 1)
    is_top, times = x == x.max(axis, keepdims=True), 4 * x.shape[axis]
    return _renormalised(np.where(is_top, x * times if power else x + np.log(times), x), example)


def _renormalised(x: Array, example: Array) -> Array:
    fmt = format_of(example)
    assert fmt
    return x if (found := renormalised(fmt.as_input(x), example)) is None else widen(found)


def with_unused_nans(subject: Subject, given: Input, trace: Trace) -> dict[str, Array]:
    """Each tensor of data with elements on which the result does not depend, with NaN in those."""
    found = {}
    # NaN reaches all that the result is computed from, even with a weight of 0.
    for name, gradient in subject.gradients(given, np.nan).items():
        x, unused = given.arrays[name], gradient == 0
        # A tensor that the reference ignores altogether is there for the kernel.
        is_partly = unused.any() and (name in trace.written or not unused.all())
        if not (is_partly and (fmt := format_of(x)) and _is_data(subject, trace, name)):
            continue
        others = [given.but(name, np.where(unused, fmt.as_input(n), x)) for n in (np.nan, 64, -64)]
        # The result depends on what a maximum rejects, though that has no gradient.
        if not all(_is_same_but_for(subject.run(each), trace, name, unused) for each in others):
            continue
        # Where the reference computes with them and drops the result, so may the kernel.
        if not any(np.isnan(each).any() for each in subject.gradients(others[0], 1).values()):
            found[name] = others[0].arrays[name]
    return found


def _is_data(subject: Subject, trace: Trace, name: str) -> bool:
    """A table or a mask is none: a kernel may read the other of two equal elements."""
    if name not in subject.arguments or name in subject.fixed or name not in subject.domains:
        return False
    domain = subject.domains[name]
    return domain.is_data or (name in trace.written and domain.kind is Kind.CONSTANT)


def _is_same_but_for(one: Trace | None, other: Trace, name: str, unused: Array) -> bool:
    """A tensor that changes in place may keep what was put in its unused elements."""
    if not one or name not in other.written:
        return is_same(one, other)
    key = f"out:{name}"
    masked = (
        Trace({**x.outputs, key: np.where(unused, 0, x.outputs.get(key, 0))}) for x in (one, other)
    )
    return is_same(*masked)
