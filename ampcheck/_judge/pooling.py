"""Runs the twins that a block needs, and pools their errors beside the kernel's."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, Shape
from ampcheck._judge.excuses import Excused
from ampcheck._judge.groups import groups_of
from ampcheck._judge.limits import SOUND
from ampcheck._judge.pool import Moments, Pool, Pooler
from ampcheck._judge.row import Row
from ampcheck._judge.squares import Squares
from ampcheck._oracle import twins
from ampcheck._oracle.bounds import FP32_ROUNDING
from ampcheck._oracle.budgets import has_room, near_a_jump
from ampcheck._oracle.twins import Kind
from ampcheck._oracle.values import Past

_MANY = 1024  # elements


@dataclass(frozen=True)
class Effort:
    """How many runs with another luck each kind of twin gets. Most kernels need none."""

    sound: int = 0
    eager: int = 0


class Errors:
    """The signed errors of the elements that have one true value in the format. Others are 0."""

    def __init__(self, row: Row, errors: Array) -> None:
        self._row, tight = row, row.tight
        self.exact, self.bound, self.kernel = tight.expected, tight.error, errors
        self.ideal = tight.nearest - tight.expected
        self.fits: Array | None = None  # None: all do, and the kernel's are finite
        self.squares = self._squares()
        jumps = near_a_jump(row.reference, row.tensor)
        is_finite = np.isfinite(self.squares.error + self.squares.rounding + self.squares.bound)
        if jumps is not None or not is_finite:
            self._leave_out(False if jumps is None else jumps[row.judged])

    def _squares(self) -> Squares:
        error, rounding, bound = map(_square, (self.kernel, self.ideal, self.bound))
        ulp = self._row.tight.ulp if self.fits is None else self._row.tight.ulp[self.fits]
        return Squares(
            count=len(ulp),
            error=error,
            exact=_square(self.exact),
            overlap=float(np.dot(self.kernel, self.exact)),
            rounding=rounding,
            spacing=_square(ulp) / 12,
            twin=rounding,
            bound=bound,
            terms=bound / FP32_ROUNDING**2,
            from_tf32=error,
        )

    def _leave_out(self, near_a_jump: Array | bool) -> None:
        row = self._row
        # At the edge of the range inf can be as right as the largest value, and so can either
        # side of a jump.
        right = row.tight.used(row.got) <= 1
        self.fits = np.isfinite(self.ideal) & np.isfinite(self.kernel) & ~(right & near_a_jump)
        wrong = ~self.fits & ~right
        self.exact, self.kernel, self.ideal, self.bound = (
            np.where(self.fits, x, 0) for x in (self.exact, self.kernel, self.ideal, self.bound)
        )
        self.bound = np.minimum(self.bound, row.format.largest)
        self.squares = self._squares()
        if wrong.any():
            self.squares = dataclasses.replace(self.squares, error=np.inf, from_tf32=np.inf)

    def of(self, kind: Kind) -> Array:
        """A twin's."""
        return self._usable(self._row.twin(kind) - self.exact)

    def inner(self, kind: Kind) -> Array:
        """A twin's, before its last rounding."""
        row = self._row
        return self._usable(row.pick(row.reference.run(*kind)[row.tensor].value) - self.exact)

    def _usable(self, errors: Array) -> Array:
        """A twin that overflows excuses nothing."""
        if self.fits is None and np.isfinite(errors.sum()):
            return errors
        usable = np.isfinite(errors) if self.fits is None else np.isfinite(errors) & self.fits
        return np.where(usable, errors, self.ideal)


def pooled(
    row: Row, errors: Errors, excused: Excused | None, shape: Shape, effort: Effort
) -> tuple[Squares, Pool | None]:
    """`excused` is None if every element is within its budget. `shape` is the whole tensor's."""
    reference, tensor, squares = row.reference, row.tensor, errors.squares
    if not squares.count or (effort == Effort() and not excused and _budgets_are_sharper(row)):
        return squares, None
    pooler, counted = _pooler(row, errors, excused, shape)

    def moments(runs: Sequence[Array]) -> Moments:
        return pooler.moments([row.spread(x if counted is None else x * counted) for x in runs])

    def of_kinds(kinds: Sequence[Kind], luck: int, others: Sequence[Kind] = ()) -> list[Moments]:
        """Every block gives as many, so that the pools add up."""
        plain = [moments([errors.of(kind)]) for kind in kinds]
        if not luck:
            return [max(plain, key=lambda each: each.energy[0, 1])]
        families = [*([kind] for kind in others), *(twins.with_other_luck(k, luck) for k in kinds)]
        return plain + [moments(list(map(errors.of, family))) for family in families]

    kernel, ideal = moments([errors.kernel]), moments([errors.ideal])
    replay = excused and excused.twin
    # The correctly rounded result is the best of sound twins, and costs no run.
    is_ideal = (
        squares.error <= SOUND.noise[0] * squares.rounding and Past.ROUNDED not in row.estimate.past
    )
    is_ideal &= row.format is not reference.precision.accumulator
    if effort == Effort() and squares.count >= _MANY and (replay or is_ideal):
        sound, inner = [ideal], pooler.nothing()
    else:
        kinds = twins.sound_twins(reference, tensor)
        on_cores = twins.tensor_core_twins(reference, tensor) if effort.sound else []
        sound = of_kinds(kinds, effort.sound, on_cores)
        lucky = [each for kind in kinds for each in twins.with_other_luck(kind, effort.sound)]
        worst = np.max([np.abs(errors.inner(kind)) for kind in kinds], axis=0)
        inner = moments([worst, *map(errors.inner, on_cores + lucky)])
        runs = (errors.of(kind) for kind in kinds)
        usual = max(
            _square(x if counted is None else np.where(counted, x, errors.ideal)) for x in runs
        )
        squares = dataclasses.replace(squares, twin=usual, from_tf32=_from_tf32(row, errors, usual))
    if replay and effort == Effort():
        eager = of_kinds([replay], 0)
    elif effort != Effort() or (excused and excused.reason):
        kinds = twins.eager_twins(reference, tensor)
        eager = of_kinds(kinds, effort.eager, twins.saved_output_twins(reference, tensor))
    else:
        eager = sound
    return squares, Pool(
        groups_of(shape), pooler.count, pooler.signal, kernel, sound, eager, ideal, inner
    )


def _square(errors: Array) -> float:
    return float(np.dot(errors, errors))


def _budgets_are_sharper(row: Row) -> bool:
    """Whether all that fp32 can lose is small beside the last rounding, as in most 16-bit ops."""
    if has_room(row.estimate):
        return False
    wide = int(np.count_nonzero(row.tight.error_in_ulps > 1 / 8))
    # Without a sum, such elements are lone cancellations, whose budgets are still sharp.
    return wide <= (0 if Past.SUM in row.estimate.past else row.got.size // 100)


def _pooler(
    row: Row, errors: Errors, excused: Excused | None, shape: Shape
) -> tuple[Pooler, Array | None]:
    """With the mask of the elements that count, unless all do."""
    # Where the terms cancel entirely, a twin may well be exact. The budgets go by their size.
    counted = row.tight.magnitude >= 1e-7 * errors.bound
    if errors.fits is not None:
        counted &= errors.fits
    if excused:
        counted &= ~excused.exempt
    # The tight bound is in proportion to the terms, even where they cancel.
    weights = errors.bound * (row.format.unit_roundoff / FP32_ROUNDING)
    weights += row.tight.ulp
    np.reciprocal(weights, out=weights)
    mask = None if counted.all() else counted
    weights, exact = (row.spread(x if mask is None else x * mask) for x in (weights, errors.exact))
    return Pooler(groups_of(shape), row.corner, exact, weights), mask


def _from_tf32(row: Row, errors: Errors, usual: float) -> float:
    gaps = [errors.squares.error]
    if 16 * usual < errors.squares.error < np.inf:
        for kind in twins.tf32_twins(row.reference, row.tensor):
            gaps.append(_square(errors.kernel - errors.of(kind)))
    return min(gaps)
