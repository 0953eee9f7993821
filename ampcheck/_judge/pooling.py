"""Pools a block's errors, beside those of the twins in its evidence."""

import dataclasses
import math

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array, Shape
from ampcheck._judge.exemptions import Excused
from ampcheck._judge.groups import Groups, groups_of
from ampcheck._judge.pool import Moments, Pool, Pooler
from ampcheck._judge.squares import Squares
from ampcheck._oracle.bounds import FP32_ROUNDING
from ampcheck._oracle.distances import energy
from ampcheck._oracle.evidence import Evidence, Observed, Runs, TwinRuns, Twins


class Errors:
    """The signed errors of the elements that have one true value in the format. Others are 0."""

    def __init__(self, evidence: Evidence, got: Array) -> None:
        self.evidence, tight = evidence, evidence.tight
        self.exact, self.bound, self.kernel = tight.expected, tight.error, got - tight.expected
        self.ideal = tight.rounding
        self.fits: Array | None = None  # None: all do, and the kernel's are finite
        self.squares = self._squares()
        jumps = evidence.near_a_jump()
        is_finite = math.isfinite(self.squares.error + self.squares.rounding + self.squares.bound)
        if jumps is not None or not is_finite:
            self._leave_out(got, False if jumps is None else jumps)

    def _squares(self) -> Squares:
        error, rounding, bound = map(energy, (self.kernel, self.ideal, self.bound))
        ulp = self.evidence.tight.ulp if self.fits is None else self.evidence.tight.ulp[self.fits]
        return Squares(
            count=len(ulp),
            error=error,
            exact=energy(self.exact),
            overlap=float(np.dot(self.kernel, self.exact)),
            rounding=rounding,
            spacing=energy(ulp) / 12,
            twins=(rounding,),
            bound=bound,
            terms=bound / FP32_ROUNDING**2,
            from_tf32=error,
        )

    def _leave_out(self, got: Array, near_a_jump: Array | bool) -> None:
        # At the edge of the range inf can be as right as the largest value, and so can either
        # side of a jump.
        right = next(self.evidence.budgets(TwinRuns())).used(got) <= 1
        self.fits = np.isfinite(self.ideal) & np.isfinite(self.kernel) & ~(right & near_a_jump)
        wrong = ~self.fits & ~right
        self.exact, self.kernel, self.ideal, self.bound = (
            np.where(self.fits, x, 0) for x in (self.exact, self.kernel, self.ideal, self.bound)
        )
        self.bound = np.minimum(self.bound, self.evidence.format.largest)
        self.squares = self._squares()
        if wrong.any():
            self.squares = dataclasses.replace(self.squares, error=np.inf, from_tf32=np.inf)

    @property
    def are_ideal(self) -> bool:
        """Whether each is that of the true value, rounded once."""
        is_as_large = self.squares.error == self.squares.rounding
        return is_as_large and np.array_equal(self.kernel, self.evidence.ideal)

    def within(self, x: Array) -> Array:
        """Those of a twin's errors that stand beside the kernel's."""
        return x if self.fits is None else np.where(self.fits, x, 0)


def pooled(
    errors: Errors, excused: Excused | None, shape: Shape, corner: Shape, runs: TwinRuns
) -> tuple[Squares, tuple[Pool, ...]]:
    """`excused` is None if every element is within its budget. `shape` is the whole tensor's."""
    evidence, squares, counted = errors.evidence, errors.squares, errors.fits
    for left_out in (evidence.undecided, excused.unpooled if excused else None):
        if left_out is not None and left_out.any():
            counted = ~left_out if counted is None else counted & ~left_out
    is_ideal = squares.error <= thresholds.PASS_NOISE[0] * squares.rounding
    observed = Observed(counted, is_ideal, excused.last if excused else None, bool(excused))
    if not squares.count or not (tiers := evidence.twins(runs, observed)):
        return squares, ()
    pools = tuple(_pool(errors, each, counted, shape, corner) for each in tiers)
    return _with_twins(errors, tiers[0], counted), pools


def _with_twins(errors: Errors, twins: Twins, counted: Array | None) -> Squares:
    """The squares, with those that only twins can give."""
    squares = errors.squares
    if not errors.evidence.is_bound:
        bound = energy(*map(errors.within, twins.inner))
        squares = dataclasses.replace(squares, bound=bound, terms=bound / FP32_ROUNDING**2)
    if not twins.usual:
        return squares
    counted = (twins.scale < np.inf) & (True if counted is None else counted)
    kinds = twins.usual
    if not counted.all():
        kinds = [[np.where(counted, x, errors.ideal) for x in kind] for kind in kinds]
    usual = tuple(energy(*kind) for kind in kinds)
    in_tf32 = twins.in_tf32() if 16 * max(usual) < squares.error < np.inf else ()
    gaps = [energy(errors.kernel - errors.within(each)) for each in in_tf32]
    return dataclasses.replace(squares, twins=usual, from_tf32=min([squares.error, *gaps]))


def _pool(errors: Errors, twins: Twins, counted: Array | None, shape: Shape, corner: Shape) -> Pool:
    spread, best, weights = errors.evidence.spread, errors.evidence.ideal, 1 / twins.scale
    own = best if errors.are_ideal else errors.kernel
    groups = Groups(shape, (), {}) if _is_a_twin(own, errors, twins, shape) else groups_of(shape)
    if not weights.min() > 0:
        counted = (weights > 0) & (True if counted is None else counted)

    def masked(x: Array) -> Array:
        return spread(x if counted is None else np.where(counted, x, 0))

    pooler = Pooler(groups, corner, masked(twins.signal), masked(weights))
    kinds = [*twins.sound, *twins.eager, twins.inner, [best, own]]
    kinds += [] if twins.jumps is None else [[twins.jumps]]
    distinct = {id(x): x for runs in kinds for x in runs}
    of_all, order = pooler.moments(map(masked, distinct.values())), list(distinct)

    def moments(runs: Runs) -> Moments:
        return of_all.of([order.index(id(x)) for x in runs])

    sound, eager = (list(map(moments, kinds)) for kinds in (twins.sound, twins.eager))
    for each in eager if twins.most else ():
        each.energy[:, 0] = twins.most[: len(each.energy)]
    if twins.jumps is not None:
        tier = sound or eager
        tier.append(_some_of(moments([twins.jumps]), tier[-1], groups))
    sound += [_with_gain(sound[0], gain, pooler.signal) for gain in twins.gains]
    kernel, ideal = moments([own]), moments([best])
    inner = moments(twins.inner) if twins.inner else pooler.nothing()
    return Pool(
        groups, pooler.count, pooler.signal, kernel, sound, eager, ideal, inner, twins.reason
    )


def _is_a_twin(kernel: Array, errors: Errors, twins: Twins, shape: Shape) -> bool:
    """Whether these are a sound twin's errors in all the tensor. Then no part of it can fail."""
    is_whole = errors.evidence.judged.shape == shape
    return is_whole and any(len(runs) == 1 and runs[0] is kernel for runs in twins.sound)


def _some_of(kinks: Moments, twins: Moments, groups: Groups) -> Moments:
    """A kernel may cross all the near kinks of one slice, but only a few in the whole tensor."""
    squares = kinks.energy.copy()
    one_slice = min(
        (squares[0, each.span].max() for each in groups.partitions), default=squares[0, 1]
    )
    squares[0, :2] *= min(0.1 + 2 * one_slice / (squares[0, 1] or 1), 1)
    # Which way they move a gain is a matter of chance, so the twins' gain stays.
    overlap = twins.overlap.mean(axis=0, keepdims=True)
    return Moments(squares + twins.energy.mean(axis=0), overlap, kinks.peak + twins.peak.max())


def _with_gain(twin: Moments, gain: float, signal: Array) -> Moments:
    squares = twin.energy + 2 * gain * twin.overlap + gain**2 * signal
    return Moments(np.maximum(squares, 0), twin.overlap + gain * signal, twin.peak)
