"""Which changes keep a tensor within the contract that its example values suggest.

The data may take any values. Beside it, a tensor's signs, zeros or whole numbers are there on
purpose, so it changes only if its values could hide a fault, as a weight of ones does.
"""

import re
import zlib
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


@np.errstate(all="ignore")
def domains_of(
    tensors: Mapping[str, Array],
    arguments: Collection[str],
    weights: Collection[str],
    takes: Callable[[str, float], bool],
) -> dict[str, Domain]:
    """Each argument's domain, and that of a module's tensor that is all one number.

    `weights` are those that training changes. `takes` says whether the reference stays finite with
    that number in that tensor: a mask takes 0 and a divisor does not; a log decay takes -inf.
    """
    floats = {name: widen(x, np.float32) for name, x in tensors.items() if format_of(x) and x.size}
    floats = {name: x for name, x in floats.items() if name in arguments or _is_constant(x)}
    kinds = {name: _kind_of(name, x, name in weights) for name, x in floats.items()}
    own = [name for name in floats if name in arguments]
    if len(own) > 1 and all(kinds[name] is Kind.MASK and "mask" not in name for name in own):
        kinds |= dict.fromkeys(own, Kind.WHOLE)  # there is nothing for them to mask
    free = [name for name in own if kinds[name] not in _FIXED]
    first = min(free, key=lambda name: _is_vector(floats[name]), default="")
    drawn = [name for name in own if kinds[name] is Kind.RANDOM]
    if not drawn and kinds.get(first) is Kind.UNIFORM:
        drawn = [name for name in own if kinds[name] is Kind.UNIFORM]
    largest = max((tensors[name].size for name in arguments), default=0)
    firsts = {(floats[name].shape, zlib.crc32(floats[name].tobytes())): name for name in own[::-1]}
    repeated = set(own) - set(firsts.values())
    has_fractions = any(kinds[name] not in (Kind.WHOLE, Kind.CONSTANT) for name in free)

    def is_stand_in(name: str, x: Array) -> bool:
        """Whether its ones, `arange` or few numbers only take the place of data."""
        if name not in free or kinds[name] not in _PLACEHOLDERS:
            return False
        if kinds[name] is Kind.WHOLE and has_fractions and name not in weights:
            return False
        return name == first and not _is_vector(x) if drawn else x.size == largest

    def perturbation(name: str, x: Array) -> Draw | None:
        if not x.any() and (x.size > 1 or name in weights):
            sign = -1 if name in own and takes(name, -np.inf) else 1  # a variance must not fall
            return lambda random, x, scale: sign * _noise(random, x)
        if name in weights:
            return lambda random, x, scale: x * (1 + _noise(random, x, signs=(-1, 1)))
        if x.size == 1:  # 1 and 2 suit a step count and a power-of-two scale alike
            return (lambda random, x, scale: x + 1) if x.item() in (0, 1) else None
        is_factor = (x != 1).any() or _is_vector(x) or is_stand_in(name, x) or "scale" in name
        return _halved if is_factor or not takes(name, 0) else _padded

    def domain(name: str, x: Array, kind: Kind) -> Domain:
        if name in drawn or (is_stand_in(name, x) and (name == first or x.min() < 0 < x.max())):
            return Domain(kind, is_data=True, largest_factor=np.inf)
        if kind is Kind.CONSTANT or is_stand_in(name, x):
            return Domain(kind, perturb=perturbation(name, x))
        if kind is Kind.MASK and x.size > 1 and (x == 1).all():
            return Domain(kind, perturb=_padded)
        # Two equal arguments hide a kernel that reads one for the other.
        repeats = name in repeated and x.all() and not _is_constant(x)
        factor = 0.0
        if kind in _SCALABLE and (name == first or all(x.size > floats[n].size for n in drawn)):
            factor = np.inf if x.max() > 1 else 1  # a gate and a log decay have their limits
        return Domain(kind, largest_factor=factor, perturb=_reversed if repeats else None)

    found = {name: domain(name, x, kinds[name]) for name, x in floats.items()}
    return found | {name: Domain(Kind.INTEGERS) for name in arguments if name not in found}


def _noise(random: Random, x: Array, signs: tuple[int, ...] = (1,)) -> Array:
    """Never too little to show, even in a tensor of one element."""
    return np.asarray(random.uniform(1 / 16, 1 / 4, x.shape) * random.choice(signs, x.shape))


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


def _kind_of(name: str, x: Array, is_weight: bool) -> Kind:
    is_normalised = normalisation(x) is not None
    if _is_constant(x) and (is_weight or not is_normalised):
        # Only its name tells a weight from a mask that masks nothing, or a table of position 0.
        if re.search(r"(?<![a-z])(cos|sin)(?![a-z])", name):
            return Kind.TABLE
        return Kind.MASK if "mask" in name.lower() else Kind.CONSTANT
    rows = np.atleast_2d(x)
    rows = rows.reshape(-1, rows.shape[-1])[:: max(x.size // 2**18, 1)].astype(np.float64)
    values, half, centred = np.unique(rows), rows.shape[-1] // 2, rows - rows.mean()
    if np.count_nonzero(values) == 1 and (0 in values or not np.isfinite(values).all()):
        return Kind.MASK
    has_fold = is_folded(x)
    if is_normalised or (has_fold and (np.diagonal(x, 0, -1, -2) == 1).all()):
        return Kind.NORMALISED
    if has_fold or not np.isfinite(x).all():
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


def is_computed(x: Array) -> bool:
    """Whether it looks like a table or a mask, and not like anything that training leaves."""
    if not (format_of(x) and x.size):
        return False
    with np.errstate(all="ignore"):
        steps = np.diff((x := widen(x, np.float32)).ravel())
        is_in_order = (steps >= 0).all() or (steps <= 0).all()
        return bool(is_in_order or _kind_of("", x, False) in (*_FIXED, Kind.STRUCTURED, Kind.WHOLE))


def _is_vector(x: Array) -> bool:
    return x.squeeze().ndim < 2


def _is_constant(x: Array) -> bool:
    return bool(np.isfinite(x.flat[0]) and (x == x.flat[0]).all())


def normalisation(x: Array) -> tuple[int, int] | None:
    """The axis along which its values (1), their squares (2) or their exponentials (0) sum to 1."""
    for axis in (at for at in reversed(range(x.ndim)) if x.shape[at] > 1):
        some = x[tuple(slice(None if at == axis else 64) for at in range(x.ndim))].astype(
            np.float64
        )
        with np.errstate(all="ignore"):
            for power, each in ((1, some), (2, some**2), (0, np.exp(some))):
                if np.allclose(each.sum(axis), 1, 0.02):
                    return axis, power
    return None


def is_folded(x: Array) -> bool:
    """Whether its last two axes are triangular or symmetric."""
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
