"""Errors pooled over groups of elements, for the kernel and for its twins."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, Shape
from ampcheck._judge.groups import Groups
from ampcheck._results.reasons import Reason

_MOST_SCALED_ERROR = 1e9  # whose square still adds up in fp32
_BATCH = 2**15  # elements of the runs that are pooled together. More would leave the cache


@dataclass(frozen=True)
class Moments:
    """Of several runs of one kind of kernel."""

    energy: Array  # [runs, groups]: the sum of the squared errors
    overlap: Array  # [runs, groups]: the sum of error times true value
    peak: Array  # [runs]: the largest scaled error

    def __add__(self, other: "Moments") -> "Moments":
        peak = np.maximum(self.peak, other.peak)
        return Moments(self.energy + other.energy, self.overlap + other.overlap, peak)

    def of(self, runs: list[int]) -> "Moments":
        """A copy of these."""
        return Moments(self.energy.take(runs, 0), self.overlap.take(runs, 0), self.peak.take(runs))


@dataclass(frozen=True)
class Pool:
    groups: Groups
    count: Array  # by group
    signal: Array  # by group: the sum of the squared true values
    kernel: Moments
    sound: list[Moments]  # by kind of twin
    eager: list[Moments]
    ideal: Moments  # of the true value, rounded once
    inner: Moments  # of the sound twins, before their last rounding
    reason: Reason  # of the `warn` that the eager twins earn

    def __add__(self, other: "Pool") -> "Pool":
        def added(mine: Sequence[Moments], theirs: Sequence[Moments]) -> list[Moments]:
            return [one + other for one, other in zip(mine, theirs, strict=True)]

        return Pool(
            self.groups,
            self.count + other.count,
            self.signal + other.signal,
            self.kernel + other.kernel,
            added(self.sound, other.sound),
            added(self.eager, other.eager),
            self.ideal + other.ideal,
            self.inner + other.inner,
            self.reason,
        )


class Pooler:
    """Pools the errors of one block. Arrays are in its shape, and are 0 where nothing counts.

    `weights` scale each element by the size of its terms, so that the largest do not decide alone.
    """

    def __init__(self, groups: Groups, corner: Shape, exact: Array, weights: Array) -> None:
        self._groups, self._corner, self._exact, self._weights = groups, corner, exact, weights
        is_whole = exact.shape == groups.shape
        self._numbers = [
            each.span if is_whole else each.numbers(corner, exact.shape)
            for each in groups.partitions
        ]
        terms = np.empty((2, *exact.shape), np.float32)
        self._scaled = np.multiply(exact, weights, out=np.empty_like(terms[0]), casting="unsafe")
        terms[0] = weights != 0
        np.square(self._scaled, out=terms[1, ...])
        self.count, self.signal = self._sums(terms)
        self.count[0], self.signal[0] = self.count[1], np.vdot(exact, exact)

    def moments(self, runs: Iterable[Array]) -> Moments:
        runs, size, found = iter(runs), _BATCH // self._exact.size or 1, []
        while batch := list(itertools.islice(runs, size)):
            found.append(self._of_batch(batch))
        return Moments(*map(np.concatenate, zip(*found, strict=True)))

    def nothing(self) -> Moments:
        """Of a run without error."""
        zeros = np.zeros((1, self._groups.count))
        return Moments(zeros, zeros, np.zeros(1))

    def _of_batch(self, runs: list[Array]) -> tuple[Array, Array, Array]:
        terms = np.empty((2, len(runs), *self._exact.shape), np.float32)
        squares, scaled = terms
        for at, errors in enumerate(runs):
            np.multiply(errors, self._weights, out=scaled[at, ...], casting="unsafe")
        peak = np.abs(scaled, out=squares).reshape(len(runs), -1).max(axis=1).astype(np.float64)
        if peak.max() > _MOST_SCALED_ERROR:
            np.clip(scaled, -_MOST_SCALED_ERROR, _MOST_SCALED_ERROR, out=scaled)
        np.square(scaled, out=squares)
        scaled *= self._scaled
        sums = self._sums(terms.reshape(-1, *self._exact.shape))
        energy, overlap = sums[: len(runs)], sums[len(runs) :]
        energy[:, 0] = [np.vdot(errors, errors) for errors in runs]
        overlap[:, 0] = [np.vdot(errors, self._exact) for errors in runs]
        return energy, overlap, peak

    def _sums(self, terms: Array) -> Array:
        sums = np.zeros((len(terms), self._groups.count))
        found = terms.reshape(len(terms), -1)
        for partition, numbers in zip(self._groups.partitions, self._numbers, strict=True):
            sums[:, numbers] = found = partition.sums(terms, self._corner)
        sums[:, 1] = found.sum(axis=1, dtype=np.float64)
        return sums
