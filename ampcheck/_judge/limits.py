"""How far pooled errors may go beyond a twin's."""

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
        self._usual = np.max([each.energy.mean(axis=0) for each in self._twins], axis=0)
        energy, peak = self._on_size()
        self.least_gain, self.most_gain = self._on_gain(fmt)
        fewest = np.where(np.arange(pool.groups.count) < 2, 1, thresholds.MIN_ELEMENTS)
        tested, (gain,) = pool.count >= fewest, self._gains(pool.kernel)
        self.noisy = tested & (pool.kernel.energy[0] > energy)
        self.biased = tested & ((gain < self.least_gain) | (gain > self.most_gain))
        self.admit = pool.kernel.peak[0] <= peak and not (self.noisy | self.biased).any()

    def _on_size(self) -> tuple[Array, float]:
        """The limits on the squared error, and on the largest."""
        pool, twins = self._pool, self._twins
        # A twin that ran once is taken to vary as much as those that ran several times.
        repeated = [each for each in twins if len(each.peak) > 1] or twins[:1]
        spread = np.max([_spread(pool, each) for each in repeated], axis=0)
        # About the tail of a chi-squared distribution, after Wilson and Hilferty.
        chance = (1 + self._of(thresholds.PASS_LUCK, thresholds.WARN_LUCK) * spread / 3) ** 3
        noise = self._of(thresholds.PASS_NOISE, thresholds.WARN_NOISE) ** 2
        with_luck = self._of(thresholds.PASS_NOISE[0], thresholds.WARN_NOISE_WITH_LUCK) ** 2
        energy = self._usual * np.maximum(noise, with_luck * chance)
        if not self._for_warn:
            # The last rounding is not random: it moves a result by at most twice the error
            # before it. That is the sharper limit where such errors are small.
            inner = 2 * np.sqrt(pool.inner.energy.max(axis=0) * chance)
            energy = np.minimum(energy, (np.sqrt(noise * pool.ideal.energy[0]) + inner) ** 2)
        margin = self._of(thresholds.PASS_PEAK, thresholds.WARN_PEAK) * np.sqrt(chance[1])
        return energy, float(margin * max(each.peak.max() for each in twins))

    def _on_gain(self, fmt: Format) -> tuple[Array, Array]:
        pool, usual = self._pool, list(map(self._gains, self._twins))
        scatter = [(t.energy - t.overlap * self._gains(t)).mean(axis=0) for t in self._twins]
        # The standard error if the errors are independent. If not, the runs differ by more.
        weight = np.maximum(pool.signal * np.maximum(pool.count - 1, 1), 1e-150)
        independent = np.sqrt(np.max(scatter, axis=0).clip(0) / weight)
        doubt = np.max([independent, *map(_deviation, usual)], axis=0)
        doubt *= self._of(thresholds.PASS_GAIN_LUCK, thresholds.WARN_GAIN_LUCK)
        roundings = self._of(thresholds.PASS_GAIN, thresholds.WARN_GAIN)
        room = np.hypot(roundings * fmt.unit_roundoff + 2 * FP32_ROUNDING, doubt)
        if self._for_warn:
            # In a narrow range of values, all that stepwise rounding loses can go one way.
            room[2:] = np.maximum(room, np.sqrt(self._usual / np.maximum(pool.signal, 1e-150)))[2:]

        def most(means: Array) -> Array:
            # What sound kernels share, such as the rounding of a constant result, is no fault. An
            # eager twin's gain is in place of that room, since it comes from a few roundings too.
            sound, eager = (x.max(axis=0, initial=0) for x in np.split(means, [len(pool.sound)]))
            eager *= thresholds.WARN_NOISE_WITH_LUCK[1]
            return np.asarray(np.maximum(sound + room, eager + doubt))

        means = np.array([each.mean(axis=0) for each in usual])
        return -most(-means), most(means)

    def _gains(self, runs: Moments) -> Array:
        signal = self._pool.signal
        return np.asarray(runs.overlap / np.where(signal > 1e-150, signal, np.inf))

    def _of(self, for_pass: Threshold, for_warn: Threshold) -> Array:
        """This tier's threshold. Of a pair, the first is for the whole tensor's scaled errors."""
        value = for_warn if self._for_warn else for_pass
        is_whole = np.arange(self._pool.groups.count) == 1
        return np.where(is_whole, *value) if isinstance(value, tuple) else np.asarray(value)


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
