"""How far pooled errors may go beyond a twin's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array, Format
from ampcheck._judge.pool import Moments, Pool
from ampcheck._oracle.bounds import FP32_ROUNDING

ByGroup = tuple[float, float]  # for the whole tensor's scaled errors, and for any other group


@dataclass(frozen=True)
class Margins:
    noise: ByGroup  # times a twin's L2 error
    # With few elements, chance matters more. Then the limit is this many times the twin's error,
    # widened by `deviations` standard deviations.
    with_chance: ByGroup
    deviations: float
    peak: float  # times a twin's largest error
    gain: ByGroup  # in roundings
    gain_deviations: ByGroup


def for_pass(pool: Pool, fmt: Format) -> "Limits":
    """`fmt` sets the size of a rounding."""
    t = thresholds
    with_luck = t.PASS_NOISE[0], t.PASS_NOISE[0]
    margins = Margins(
        t.PASS_NOISE, with_luck, t.PASS_LUCK, t.PASS_PEAK, t.PASS_GAIN, t.PASS_GAIN_LUCK
    )
    return _limits(pool, pool.sound, margins, fmt)


def for_warn(pool: Pool, fmt: Format) -> "Limits":
    t = thresholds
    noise = t.WARN_NOISE, t.WARN_NOISE_WITH_LUCK, t.WARN_LUCK
    margins = Margins(*noise, t.WARN_PEAK, t.WARN_GAIN, t.WARN_GAIN_LUCK)
    return _limits(pool, pool.sound + pool.eager, margins, fmt)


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


def _limits(pool: Pool, twins: Sequence[Moments], margins: Margins, fmt: Format) -> Limits:
    """The widest that any kind of twin allows."""
    # A twin that ran once is taken to vary as much as those that ran several times.
    repeated = [each for each in twins if len(each.peak) > 1] or twins[:1]
    spread = np.max([_spread(pool, each) for each in repeated], axis=0)
    # About the tail of a chi-squared distribution, after Wilson and Hilferty.
    chance = (1 + margins.deviations * spread / 3) ** 3
    noise, with_chance = (
        _by_group(pool, each) ** 2 for each in (margins.noise, margins.with_chance)
    )
    energy = np.max([each.energy.mean(axis=0) for each in twins], axis=0)
    peak = max(float(each.peak.max()) for each in twins)
    energy = energy * np.maximum(noise, with_chance * chance)
    if len(twins) == len(pool.sound):
        # The last rounding is not random: it moves a result by at most twice the error
        # before it. That is the sharper limit where such errors are small.
        inner = 2 * np.sqrt(pool.inner.energy.max(axis=0) * chance)
        energy = np.minimum(energy, (np.sqrt(noise * pool.ideal.energy[0]) + inner) ** 2)
    return Limits(
        energy,
        *_gain_limits(pool, twins, margins, fmt),
        peak * margins.peak * float(np.sqrt(chance[1])),
    )


def _gain_limits(
    pool: Pool, twins: Sequence[Moments], margins: Margins, fmt: Format
) -> tuple[Array, Array]:
    usual = [gains(pool, each) for each in twins]
    scatter = [(t.energy - t.overlap * g).mean(axis=0) for t, g in zip(twins, usual, strict=True)]
    # The standard error if the errors are independent. If not, the runs differ by more.
    weight = np.maximum(pool.signal * np.maximum(pool.count - 1, 1), 1e-150)
    independent = np.sqrt(np.max(scatter, axis=0).clip(0) / weight)
    doubt = np.max([independent, *map(_deviation, usual)], axis=0)
    doubt *= _by_group(pool, margins.gain_deviations)
    room = np.hypot(_by_group(pool, margins.gain) * fmt.unit_roundoff + 2 * FP32_ROUNDING, doubt)

    if len(twins) > len(pool.sound):
        # In a narrow range of values, all that stepwise rounding loses can go one way.
        energy = np.max([each.energy.mean(axis=0) for each in twins], axis=0)
        room[2:] = np.maximum(room, np.sqrt(energy / np.maximum(pool.signal, 1e-150)))[2:]

    def most(means: Array) -> Array:
        # What sound kernels share, such as the rounding of a constant result, is no fault. An
        # eager twin's gain is in place of that room, since it comes from a few roundings too.
        sound, eager = means[: len(pool.sound)], means[len(pool.sound) :]
        eager_gain = margins.with_chance[1] * eager.max(axis=0, initial=0)
        return np.asarray(np.maximum(sound.max(axis=0, initial=0) + room, eager_gain + doubt))

    means = np.array([each.mean(axis=0) for each in usual])
    return -most(-means), most(means)


def gains(pool: Pool, runs: Moments) -> Array:
    return np.asarray(runs.overlap / np.where(pool.signal > 1e-150, pool.signal, np.inf))


def _by_group(pool: Pool, values: ByGroup) -> Array:
    return np.where(np.arange(pool.groups.count) == 1, *values)


def _tested(pool: Pool) -> Array:
    return np.asarray(
        pool.count >= np.where(np.arange(pool.groups.count) < 2, 1, thresholds.MIN_ELEMENTS)
    )


def _deviation(runs: Array) -> Array:
    return np.asarray(runs.std(axis=0, ddof=1)) if len(runs) > 1 else np.zeros(runs.shape[1])


def _spread(pool: Pool, runs: Moments) -> Array:
    """The relative standard deviation of a group's energy: √(2/n) for n independent errors.

    Correlated errors have a smaller effective n, which shows in how the runs differ.
    """
    variance = 2 / np.maximum(pool.count, 1)
    if len(runs.energy) > 1:
        seen = _deviation(runs.energy / np.maximum(runs.energy.mean(axis=0), 1e-300)) ** 2
        for partition in pool.groups.partitions:
            # Among thousands of groups, some seem steady by chance.
            own = seen[partition.span]
            np.maximum(own, own.mean(), out=own)
        variance = np.maximum(variance, seen)
    return np.asarray(np.sqrt(variance * (1 + 1 / len(runs.energy))))
