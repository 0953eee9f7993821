"""How far pooled errors may go beyond a twin's. docs/verdicts.md explains the numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, Format
from ampcheck._judge.pool import Moments, Pool
from ampcheck._judge.squares import HANDFUL
from ampcheck._oracle.bounds import FP32_ROUNDING


@dataclass(frozen=True)
class Margins:
    whole: float  # times a twin's L2 error
    slices: float
    peak: float  # times its largest error
    gain: float  # in roundings
    # With few elements, luck counts for more than those margins. Then it is this many times a
    # twin's L2 error, and that many standard deviations of luck.
    beside_luck: float
    deviations: float


SOUND = Margins(whole=1.1, slices=1.2, peak=2, gain=1 / 8, beside_luck=1.1, deviations=6)
EAGER = Margins(whole=1.8, slices=2, peak=3, gain=2, beside_luck=1.3, deviations=4.5)
_GAIN_DEVIATIONS = 6


@dataclass(frozen=True)
class Limits:
    """By group."""

    energy: Array
    least_gain: Array
    most_gain: Array
    peak: float

    def noisy(self, pool: Pool) -> Array:
        return np.asarray(_tested(pool) & (pool.kernel.energy[0] > self.energy))

    def biased(self, pool: Pool) -> Array:
        (gain,) = gains(pool, pool.kernel)
        return np.asarray(_tested(pool) & ((gain < self.least_gain) | (gain > self.most_gain)))

    def admit(self, pool: Pool) -> bool:
        beyond = self.noisy(pool) | self.biased(pool)
        return bool(pool.kernel.peak[0] <= self.peak and not beyond.any())


def limits_of(pool: Pool, twins: Sequence[Moments], margins: Margins, fmt: Format) -> Limits:
    """The widest that any kind of twin allows. `fmt` sets the size of a rounding."""
    margin = np.where(np.arange(pool.groups.count) < 2, margins.whole, margins.slices)
    # A kind with one run has as much luck as the others, which is only seen in theirs.
    spread = np.max([_spread(pool, each) for each in twins], axis=0)
    # About the tail of a chi-squared distribution, after Wilson and Hilferty.
    luck = (1 + margins.deviations * spread / 3) ** 3
    energy = np.max([each.energy.mean(axis=0) for each in twins], axis=0)

    usual = [gains(pool, each) for each in twins]
    scatter = np.max(
        [(t.energy - t.overlap * g).mean(axis=0) for t, g in zip(twins, usual, strict=True)], axis=0
    )
    degrees = np.maximum(pool.count - 1, 1)
    independent = np.sqrt(np.maximum(scatter, 0) / np.maximum(pool.signal * degrees, 1e-150))
    wander = np.max([independent, *(_deviation(each) for each in usual)], axis=0)
    floor = margins.gain * fmt.unit_roundoff + 2 * FP32_ROUNDING
    means, doubt = np.array([each.mean(axis=0) for each in usual]), _GAIN_DEVIATIONS * wander
    # What every sound kernel shares, such as the rounding of a constant result, is no fault.
    shared = means[: len(pool.sound)]
    return Limits(
        energy * np.maximum(margin**2, margins.beside_luck**2 * luck),
        np.minimum(
            means.min(axis=0) - doubt, np.minimum(shared.min(axis=0), 0) - np.hypot(floor, doubt)
        ),
        np.maximum(
            means.max(axis=0) + doubt, np.maximum(shared.max(axis=0), 0) + np.hypot(floor, doubt)
        ),
        max(float(each.peak.max()) for each in twins) * margins.peak * float(np.sqrt(luck[1])),
    )


def gains(pool: Pool, runs: Moments) -> Array:
    return np.asarray(runs.overlap / np.where(pool.signal > 1e-150, pool.signal, np.inf))


def _tested(pool: Pool) -> Array:
    return np.asarray((pool.count >= HANDFUL) | (np.arange(pool.groups.count) < 2))


def _deviation(runs: Array) -> Array:
    return np.asarray(runs.std(axis=0, ddof=1 if len(runs) > 1 else 0))


def _spread(pool: Pool, runs: Moments) -> Array:
    """By how much of itself a group's energy varies with luck: √(2/n) for n independent errors.

    Errors that move together have a smaller n, which shows in how the runs differ.
    """
    variance = _deviation(runs.energy / np.maximum(runs.energy.mean(axis=0), 1e-300)) ** 2
    for partition in pool.groups.partitions:
        # Among thousands of groups, some seem steady by chance.
        own = variance[partition.span]
        np.maximum(own, own.mean(), out=own)
    variance = np.maximum(variance, 2 / np.maximum(pool.count, 1))
    return np.asarray(np.sqrt(variance * (1 + 1 / len(runs.energy))))
