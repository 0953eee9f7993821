"""How far pooled errors may go beyond a twin's."""

import functools
from collections.abc import Iterable

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array, Format
from ampcheck._judge.pool import Moments, Pool
from ampcheck._oracle.bounds import FP32_ROUNDING

Threshold = float | tuple[float, float]


class Limits:
    """By group, the widest that any kind of twin allows, and where the kernel is beyond them."""

    def __init__(self, pool: Pool, fmt: Format, for_warn: bool = False) -> None:
        """`fmt` sets the size of a rounding."""
        self._pool, self._for_warn = pool, for_warn
        self._twins = pool.sound + pool.eager * for_warn
        self._usual = _most(_mean(each.energy) for each in self._twins)
        self._signal = np.where(pool.signal > 1e-150, pool.signal, np.inf)
        energy, peak = self._on_size()
        self.least_gain, self.most_gain = self._on_gain(fmt)
        tested, (gain,) = pool.count >= thresholds.MIN_ELEMENTS, self._gains(pool.kernel)
        tested[:2] = pool.count[:2] >= 1
        self.noisy = tested & (pool.kernel.energy[0] > energy)
        self.biased = tested & ((gain < self.least_gain) | (gain > self.most_gain))
        self.admit = pool.kernel.peak[0] <= peak and not (self.noisy | self.biased).any()

    def _on_size(self) -> tuple[Array, float]:
        """The limits on the squared error, and on the largest."""
        pool, twins = self._pool, self._twins
        # A twin that ran once is taken to vary as much as those that ran several times.
        repeated = [each for each in twins if len(each.peak) > 1] or twins[:1]
        spread = _most(_spread(pool, each) for each in repeated)
        # About the tail of a chi-squared distribution, after Wilson and Hilferty.
        chance = (1 + self._of(thresholds.PASS_LUCK, thresholds.WARN_LUCK) * spread / 3) ** 3
        noise = self._of(thresholds.PASS_NOISE, thresholds.WARN_NOISE) ** 2
        with_luck = self._of(thresholds.PASS_NOISE[0], thresholds.WARN_NOISE_WITH_LUCK) ** 2
        energy = self._usual * np.maximum(noise, with_luck * chance)
        if not self._for_warn:
            # The last rounding is not random: it moves a result by at most twice the error
            # before it. That is the sharper limit where such errors are small.
            inner = 2 * np.sqrt(_most(pool.inner.energy) * chance)
            energy = np.minimum(energy, (np.sqrt(noise * pool.ideal.energy[0]) + inner) ** 2)
        margin = self._of(thresholds.PASS_PEAK, thresholds.WARN_PEAK) * np.sqrt(chance[1])
        return energy, float(margin * max(max(each.peak) for each in twins))

    def _on_gain(self, fmt: Format) -> tuple[Array, Array]:
        pool, usual = self._pool, list(map(self._gains, self._twins))
        pairs = zip(self._twins, usual, strict=True)
        scatter = _most(_mean(each.energy - each.overlap * gains) for each, gains in pairs)
        # The standard error if the errors are independent. If not, the runs differ by more.
        weight = np.maximum(pool.signal * np.maximum(pool.count - 1, 1), 1e-150)
        independent = np.sqrt(np.maximum(scatter, 0) / weight)
        doubt = _most([independent, *(_deviation(runs) for runs in usual if len(runs) > 1)])
        doubt *= self._of(thresholds.PASS_GAIN_LUCK, thresholds.WARN_GAIN_LUCK)
        roundings = self._of(thresholds.PASS_GAIN, thresholds.WARN_GAIN)
        room = np.hypot(roundings * fmt.unit_roundoff + 2 * FP32_ROUNDING, doubt)
        if self._for_warn:
            # In a narrow range of values, all that stepwise rounding loses can go one way.
            room[2:] = np.maximum(room, np.sqrt(self._usual / np.maximum(pool.signal, 1e-150)))[2:]

        def most(means: Array) -> Array:
            # What sound kernels share, such as the rounding of a constant result, is no fault. An
            # eager twin's gain is in place of that room, since it comes from a few roundings too.
            count = len(pool.sound)
            sound, eager = (x.max(axis=0, initial=0) for x in (means[:count], means[count:]))
            eager *= thresholds.WARN_NOISE_WITH_LUCK[1]
            return np.asarray(np.maximum(sound + room, eager + doubt))

        means = np.array(list(map(_mean, usual)))
        return -most(-means), most(means)

    def _gains(self, runs: Moments) -> Array:
        return np.asarray(runs.overlap / self._signal)

    def _of(self, for_pass: Threshold, for_warn: Threshold) -> Array | float:
        """This tier's threshold. Of a pair, the first is for the whole tensor's scaled errors."""
        value = for_warn if self._for_warn else for_pass
        if not isinstance(value, tuple):
            return value
        by_group = np.empty(len(self._signal))
        by_group[:], by_group[1] = value[1], value[0]
        return by_group


def _most(arrays: Iterable[Array]) -> Array:
    return functools.reduce(np.maximum, arrays)


def _mean(runs: Array) -> Array:
    return np.asarray(runs.sum(axis=0) / len(runs) if len(runs) > 1 else runs[0])


def _deviation(runs: Array) -> Array:
    return np.asarray(np.sqrt(np.square(runs - _mean(runs)).sum(axis=0) / (len(runs) - 1)))


def _spread(pool: Pool, runs: Moments) -> Array:
    """The relative standard deviation of a group's energy: √(2/n) for n independent errors.

    Correlated errors have a smaller effective n, which shows in how the runs differ.
    """
    variance = 2 / np.maximum(pool.count, 1)
    if len(runs.energy) > 1:
        seen = _deviation(runs.energy / np.maximum(_mean(runs.energy), 1e-300)) ** 2
        for partition in pool.groups.partitions:
            # Among thousands of groups, some seem steady by chance.
            own = seen[partition.span]
            np.maximum(own, own.mean(), out=own)
        variance = np.maximum(variance, seen)
    return np.asarray(np.sqrt(variance * (1 + 1 / len(runs.energy))))
