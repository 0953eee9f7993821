"""Which changes keep a tensor within the contract that its example values suggest.

The data may take any values. Beside it, a tensor's signs, zeros or whole numbers are there on
purpose, so it changes only if its values could hide a fault, as a weight of ones does.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from ampcheck._formats import Array, format_of, widen

Random = np.random.Generator
# (random numbers, the example, its root mean square) -> new values
Draw = Callable[[Random, Array, float], Array]


class Kind(StrEnum):
    """What a tensor's values look like, in words that follow "It holds"."""

    INTEGERS = "integers or booleans"
    MASK = "what may be a mask"
    NORMALISED = "probabilities, their logarithms, unit vectors or a unit diagonal"
    TABLE = "what may be a table of sines or cosines"
    CONSTANT = "a single number"
    WHOLE = "whole numbers, which may be counts or positions"
    FEW = "too few values to show which others are valid"
    STRUCTURED = "values with a structure: sparse, triangular, symmetric, smooth or partly infinite"
    ONE_SIGN = "values of one sign, as a variance, a gate or a scale does"
    UNIFORM = "positive values, as a gate does"
    RANDOM = "random values of both signs"


_FIXED = (Kind.MASK, Kind.NORMALISED, Kind.TABLE)
_PLACEHOLDERS = (Kind.CONSTANT, Kind.WHOLE, Kind.FEW)
_SCALABLE = (Kind.STRUCTURED, Kind.ONE_SIGN, Kind.UNIFORM)


@dataclass(frozen=True)
class Domain:
    kind: Kind
    is_data: bool = False  # any values will do
    largest_factor: float = 0  # by which it may be rescaled, which keeps its structure
    perturb: Draw | None = None  # other values of its kind, where its own could hide a fault


def domains_of(
    tensors: Mapping[str, Array],
    arguments: Collection[str],
    weights: Collection[str],
    takes_zero: Callable[[str], bool],
) -> dict[str, Domain]:
    """Each tensor's domain, with vectors after the other tensors.

    Those that are no `arguments` are a module's. `weights` are those that training changes.
    `takes_zero` says whether the reference has a result
    with a zero in that tensor, as it has for a mask and not for a divisor.
    """
    given = sorted(tensors.items(), key=lambda item: _is_vector(item[1]))
    floats = {name: widen(x, np.float32) for name, x in given if format_of(x) and x.size}
    floats = {name: x for name, x in floats.items() if name in arguments or _is_constant(x)}
    kinds = {name: _kind_of(name, x, name in weights) for name, x in floats.items()}
    own = [name for name in floats if name in arguments]
    drawn = [name for name in own if kinds[name] is Kind.RANDOM]
    first = next((name for name in own if kinds[name] not in _FIXED), None)
    if first and not drawn and kinds[first] is Kind.UNIFORM:
        drawn = [name for name in own if kinds[name] is Kind.UNIFORM]
    largest = max((tensors[name].size for name in arguments), default=0)

    def perturbation(name: str, x: Array, stands_in: bool) -> Draw | None:
        if name in weights or (x.size > 1 and not x.any()):
            return _with_noise
        if x.size == 1:  # 1 and 2 suit a step count and a power-of-two scale alike
            return (lambda random, x, scale: x + 1) if x.item() in (0, 1) else None
        if (x != 1).any():
            return _halved
        may_be_mask = _is_named_mask(name) or (
            not (stands_in or _is_vector(x)) and takes_zero(name)
        )
        return _padded if may_be_mask else _halved

    def domain(name: str, x: Array, kind: Kind) -> Domain:
        is_first = name == first
        # Ones or `arange` stand in for the data, where nothing else in the example does.
        stands_in = name in own and kind in _PLACEHOLDERS and x.size == largest
        stands_in &= is_first or not drawn
        if name in drawn or (stands_in and (is_first or x.min() < 0 < x.max())):
            return Domain(kind, is_data=True, largest_factor=np.inf)
        if kind is Kind.CONSTANT or stands_in:
            return Domain(kind, perturb=perturbation(name, x, stands_in))
        # Two equal arguments hide a kernel that reads one for the other.
        earlier = own[: own.index(name)] if name in own and kind is not Kind.WHOLE else []
        repeats = x.all() and any(np.array_equal(x, floats[other]) for other in earlier)
        factor = 0.0
        if kind in _SCALABLE and (is_first or all(x.size > floats[n].size for n in drawn)):
            factor = np.inf if x.max() > 1 else 1  # a gate and a log decay have their limits
        return Domain(kind, largest_factor=factor, perturb=_reversed if repeats else None)

    with np.errstate(all="ignore"):
        found = {name: domain(name, x, kinds[name]) for name, x in floats.items()}
    return found | {name: Domain(Kind.INTEGERS) for name in arguments if name not in found}


def _with_noise(random: Random, x: Array, scale: float) -> Array:
    """Never too little to show. Zeros become positive, since they may be a variance."""
    noise = random.uniform(1 / 16, 1 / 4, x.shape)
    return x * (1 + noise * random.choice([-1, 1], x.shape)) if x.any() else noise


def _halved(random: Random, x: Array, scale: float) -> Array:
    """Each element up to twice, which keeps signs, zeros, upper limits and powers of two."""
    return np.asarray(x / 2 ** random.permutation((np.arange(x.size) + 1) % 3).reshape(x.shape))


def _padded(random: Random, x: Array, scale: float) -> Array:
    """Ones with zeros at the end of each row, which suit a mask and a weight alike."""
    rows = x.reshape(-1, x.squeeze().shape[-1])
    lengths = random.integers((rows.shape[1] + 1) // 2, rows.shape[1], (len(rows), 1))
    return (rows * (np.arange(rows.shape[1]) < lengths)).reshape(x.shape)


def _reversed(random: Random, x: Array, scale: float) -> Array:
    return np.flip(x).copy()


@np.errstate(all="ignore")
def _kind_of(name: str, x: Array, is_weight: bool) -> Kind:
    is_normalised = any(_is_normalised(x, axis) for axis, size in enumerate(x.shape) if size > 1)
    if _is_constant(x) and (is_weight or not is_normalised):
        return Kind.MASK if _is_named_mask(name) and x.flat[0] != 1 else Kind.CONSTANT
    rows = np.atleast_2d(x)
    rows = rows.reshape(-1, rows.shape[-1])[:: max(x.size // 2**18, 1)].astype(np.float64)
    values, half, centred = np.unique(rows), rows.shape[-1] // 2, rows - rows.mean()
    if np.count_nonzero(values) == 1 and (0 in values or not np.isfinite(values).all()):
        return Kind.MASK
    is_folded = _is_triangular_or_symmetric(x)
    if is_normalised or (is_folded and (np.diagonal(x, 0, -1, -2) == 1).all()):
        return Kind.NORMALISED
    if is_folded or not np.isfinite(x).all():
        return Kind.STRUCTURED
    if (x == np.rint(x)).all():
        return Kind.WHOLE
    if half > 1 and np.array_equal(rows[:, :half], rows[:, half : 2 * half]):
        return Kind.TABLE
    if x.size < 16:
        return Kind.FEW
    # Sines and cosines pile up at ±1, or change slowly from row to row.
    is_wave = np.mean(np.abs(rows) > 0.9) > 0.2 or _smoothness(centred.T) > 0.7
    if is_wave and np.abs(rows).max() <= 1:
        return Kind.TABLE
    if len(values) < 8 or np.mean(rows == 0) > 0.1 or (half > 4 and _smoothness(centred) > 0.9):
        return Kind.STRUCTURED
    if 0.1 < np.mean(x < 0) < 0.9:
        return Kind.RANDOM
    return Kind.UNIFORM if _is_from_rand(x) else Kind.ONE_SIGN


def _is_named_mask(name: str) -> bool:
    """Only its name tells a mask that masks nothing from a weight or a bias."""
    return "mask" in name.lower()


def _is_vector(x: Array) -> bool:
    return x.squeeze().ndim < 2


def _is_constant(x: Array) -> bool:
    return bool(np.isfinite(x.flat[0]) and (x == x.flat[0]).all())


def _is_normalised(x: Array, axis: int) -> bool:
    some = x[tuple(slice(None if at == axis else 64) for at in range(x.ndim))].astype(np.float64)
    return any(np.allclose(each.sum(axis), 1, 0.02) for each in (some, some**2, np.exp(some)))


def _is_triangular_or_symmetric(x: Array) -> bool:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2] or x.shape[-1] == 1:
        return False
    return not np.triu(x, 1).any() or not np.tril(x, -1).any() or (x == x.swapaxes(-1, -2)).all()


def _smoothness(rows: Array) -> float:
    """The correlation of neighbours in a row."""
    return float(np.sum(rows[:, 1:] * rows[:, :-1]) / (np.sum(rows[:, 1:] ** 2) or 1))


def _is_from_rand(x: Array) -> bool:
    """Uniform from 0 up, as `torch.rand` times any factor is."""
    x, doubt = x / np.abs(x).max(), 1.5 / x.size**0.5 + 0.01
    return bool(0 <= x.min() < doubt and abs(x.mean() - 0.5) < doubt and x.std() > 0.2)
