"""Measures a tensor against a reference that has twins but no error bounds, as one in PyTorch."""

import dataclasses

import numpy as np

from ampcheck._formats import Array, widen
from ampcheck._judge.block import JudgedBlock
from ampcheck._judge.distances import DerivedBudget, distance, same, special_lost
from ampcheck._judge.figures import Figures
from ampcheck._judge.groups import Groups, groups_of
from ampcheck._judge.limits import EAGER
from ampcheck._judge.pool import Moments, Pool, Pooler
from ampcheck._judge.squares import MIN_ELEMENTS, Squares
from ampcheck._oracle.bounds import FP32_ROUNDING
from ampcheck._oracle.empirical import TwinErrors, twin_errors
from ampcheck._oracle.twin import Twin
from ampcheck._results.reasons import Reason
from ampcheck._tensors import is_gradient

_WARN = 2  # times the twin's error
_DEVIATIONS = 8  # make an element's budget. It ranks the elements, and the pool decides.
# As shares of a typical element: what counts as near 0, and the trace that terms may leave there.
_NEAR_ZERO, _TRACE = 2.0**-4, 2.0**-14


def measure_by_twins(block: JudgedBlock, runs: int) -> Figures:
    fmt, exact, got = block.format, block.tight.expected, block.got
    nearest, ulp, errors = block.tight.nearest, block.tight.ulp, got - block.tight.expected
    fits = None if np.isfinite(errors.sum() + nearest.sum()) else np.isfinite(errors + nearest)
    is_whole = fits is None and got.size == block.judged.size
    counted = None if is_whole else block.spread(np.ones(got.shape, bool) if fits is None else fits)
    twins = twin_errors(block.reference, block.tensor, counted, runs)
    deviation = block.pick(twins.deviation)
    gap = distance(got, exact, fmt, errors)
    # With few elements, the deviation itself is uncertain.
    room = deviation * (_DEVIATIONS * (1 + (got.size < MIN_ELEMENTS)))
    budget = DerivedBudget(exact, room, fmt)
    used, reason = gap / (room + ulp / 2), None
    wrong = np.zeros(got.shape, bool)
    if fits is not None:
        # At the edge of the range, inf can be as right as the largest value.
        wrong = ~fits & ~same(got, nearest) & ~(gap <= ulp / 2 + 2.0**-12 * np.abs(exact))
        used[~fits] = np.where(wrong[~fits], np.inf, 0)
        gap[wrong] = np.inf
        reason = special_lost(nearest[wrong][0], fmt) if wrong.any() else None
    squares, pool, warn_pool = _pooled(block, twins, fits, counted)
    if reason:
        squares = dataclasses.replace(squares, error=np.inf, from_tf32=np.inf)
    magnitude = block.tight.magnitude
    zero_passes = magnitude <= room + ulp / 2
    sample = np.flatnonzero(np.isfinite(nearest[:1024]) & (nearest[:1024] != 0))
    too_high, too_low = budget.of(sample).least_errors()
    return Figures(
        blind=int(np.count_nonzero(nearest[zero_passes])),
        outside=int(np.count_nonzero(used > 1)),
        unbounded=int(np.count_nonzero(wrong)),
        max_abs=float(gap.max()),
        max_rel=float(
            np.nanmax(
                gap / np.maximum(magnitude, fmt.smallest_normal), where=magnitude > 0, initial=0
            )
        ),
        max_ulp=float((gap / ulp).max()),
        budget_used=float(used.max()),
        finite_budget_used=float(used.max(where=~wrong, initial=0)),
        finding=block.finding(reason, wrong, used, got, exact),
        rounds=True,
        zeros_pass=bool(zero_passes.all()),
        too_high=_WARN * too_high,
        too_low=_WARN * too_low,
        truncation=block.estimate.truncation,
        squares=squares,
        pool=pool,
        warn_pool=warn_pool,
    )


def _pooled(
    block: JudgedBlock, twins: TwinErrors, fits: Array | None, counted: Array | None
) -> tuple[Squares, Pool | None, Pool | None]:
    """The pool for `pass`, and once the twins have run several times that for `warn`."""

    def whole(x: Array) -> Array:
        return block.spread(x if fits is None else np.where(fits, x, 0))

    def rounded(errors: Array) -> Array:
        found = np.asarray(block.format.nearest(exact + errors) - exact)
        return found if np.isfinite(found.sum()) else np.where(np.isfinite(found), found, ideal)

    def pooler_for(deviation: Array) -> Pooler:
        weights = np.asarray(1 / (ulp + 12**0.5 * deviation + 1e-300))  # one rounding has ULP/√12
        return Pooler(
            groups, block.corner, exact, weights if counted is None else weights * counted
        )

    tight, groups = block.tight, groups_of(block.judged.shape)
    exact, ulp = whole(tight.expected), whole(tight.ulp)
    kernel, ideal = whole(block.got - tight.expected), whole(tight.nearest - tight.expected)
    runs, inner = list(map(rounded, twins.runs)), _energy(*twins.runs)
    squares = Squares(
        count=exact.size if counted is None else int(counted.sum()),
        error=_energy(kernel),
        exact=_energy(exact),
        overlap=float(np.vdot(kernel, exact)),
        rounding=_energy(ideal),
        spacing=_energy(ulp) / 12,
        twin=_energy(*runs),
        bound=inner,
        terms=inner / FP32_ROUNDING**2,
        from_tf32=np.inf,
    )
    if not squares.count:
        return squares, None, None
    pooler, gains = (
        pooler_for(twins.deviation),
        (twins.gain, -twins.gain - block.estimate.truncation),
    )
    own, once, first = (pooler.moments([each]) for each in (kernel, ideal, runs[0]))
    sound = [first, once, *(_with_gain(first, gain, pooler.signal) for gain in gains)]
    if len(runs) > 1:
        # Equal results near a tie may all round the other way.
        sound += [pooler.moments([rounded(gain * exact)]) for gain in gains]
        sound.append(every := pooler.moments(runs))
        if twins.kinks is not None:
            sound.append(_some_of(pooler.moments([twins.kinks]), every, groups))
    pool = Pool(
        groups, pooler.count, pooler.signal, own, sound, sound, once, pooler.moments(twins.runs)
    )
    if len(runs) == 1:
        return squares, pool, None

    # One more 16-bit rounding inside shows most where terms cancel. So the twins for `warn` keep
    # the pattern of their inner errors, which grow until the whole error has doubled.
    # A few results may lie on the format's grid by chance, which says nothing of the kernel.
    usual_error = max(squares.twin, squares.spacing * (squares.count < MIN_ELEMENTS))
    grown = np.sqrt((_WARN**2 * usual_error - min(squares.rounding, squares.twin)) / (inner or 1))
    trace = _TRACE * twins.typical * (np.abs(exact) < _NEAR_ZERO * twins.typical)
    if is_gradient(block.tensor) or block.estimate.truncation:
        # In sums of mixed signs, an element's error goes by its row's size and not by its own.
        rows = np.mean(np.square(np.atleast_1d(exact)), axis=-1, keepdims=True)
        usual = rows.reshape(rows.shape[: exact.ndim]) / (squares.exact or 1) + 1 / squares.count
        trace = trace + np.sqrt(squares.twin * usual) * (ulp > 0)
    pooler = pooler_for(grown * twins.deviation + trace)
    noisier = pooler.moments(
        [rounded(grown * each + np.copysign(trace, each)) for each in twins.runs]
    )
    if squares.count >= MIN_ELEMENTS:  # the whole stays at twice
        noisier.energy[:, 0] = [_WARN**2 * _energy(each) for each in runs]
    kinds = [noisier, pooler.moments([_WARN * runs[0]])]
    if twins.kinks is not None:
        kinds.append(_some_of(pooler.moments([_WARN * twins.kinks]), noisier, groups))
    # The limits multiply by a margin, which these errors have in them already.
    margin = EAGER.noise[0]
    eager = [Moments(x.energy / margin**2, x.overlap / margin, x.peak / margin) for x in kinds]
    for each in eager:
        each.energy[:, 0] *= (margin / EAGER.noise[1]) ** 2
    own = pooler.moments([kernel])
    return squares, pool, Pool(groups, pooler.count, pooler.signal, own, [], eager, own, own)


def _energy(*runs: Array) -> float:
    return float(np.mean([np.vdot(each, each) for each in runs]))


def _some_of(kinks: Moments, twins: Moments, groups: Groups) -> Moments:
    """A kernel may cross all the near kinks of one slice, but only a few in the whole tensor."""
    energy = kinks.energy.copy()
    one_slice = min(
        (energy[0, each.span].max() for each in groups.partitions), default=energy[0, 1]
    )
    energy[0, :2] *= min(0.1 + 2 * one_slice / (energy[0, 1] or 1), 1)
    # Which way they move a gain is a matter of chance, so the twins' gain stays.
    overlap = twins.overlap.mean(axis=0, keepdims=True)
    return Moments(energy + twins.energy.mean(axis=0), overlap, kinks.peak + twins.peak.max())


def _with_gain(twin: Moments, gain: float, signal: Array) -> Moments:
    energy = twin.energy + 2 * gain * twin.overlap + gain**2 * signal
    return Moments(np.maximum(energy, 0), twin.overlap + gain * signal, twin.peak)


def measure_integers_by_twins(block: JudgedBlock, runs: int) -> Figures:
    """Exactly. But where twins round to other integers too, a kernel may do so twice as often."""
    reference, exact = block.reference, block.pick(block.estimate.value)
    twins = (
        reference.run(Twin(reference.precision, seed=seed))[block.tensor] for seed in range(runs)
    )
    gaps = [np.abs(block.pick(widen(each.value)) - exact) for each in twins]
    gap = np.abs(block.got - exact)
    usual = max(np.count_nonzero(each) for each in gaps)
    wrong = gap > max(each.max() for each in gaps)
    if np.count_nonzero(gap) > _WARN * usual + 6 * np.sqrt(usual):
        wrong = gap > 0
    reason = Reason.NOT_EXACT if wrong.any() else None
    return Figures(
        outside=int(np.count_nonzero(wrong)),
        max_abs=float(gap.max()),
        budget_used=np.inf if reason else 0.0,
        finding=block.finding(reason, wrong, gap, block.got, exact),
    )
