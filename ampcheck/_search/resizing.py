"""A tensor in another shape, with the structure that its values had."""

import numpy as np

from ampcheck._formats import Array, Shape, bits_of, format_of, widen
from ampcheck._search.domains import Domain, Kind, Random, is_folded, normalisation


def resized(x: Array, shape: Shape, domain: Domain | None, random: Random) -> Array | None:
    """None if no such tensor can be made. Without a domain, it is a weight."""
    if shape == x.shape:
        return x
    if not x.size:
        return None
    if 0 in shape:
        return np.zeros(shape, x.dtype)
    kind = domain.kind if domain and not domain.is_data else Kind.RANDOM
    if kind is Kind.MASK or x.dtype == bool:
        return _by_diagonals(x, shape) if _is_banded(x) else _stretched(x, shape)
    if kind is Kind.TABLE:
        return _table(x, shape)
    if kind in (Kind.STRUCTURED, Kind.NORMALISED) and is_folded(widen(x)):
        fits = shape[-1] == shape[-2] <= x.shape[-1]
        return _tiled(x, shape, turns=False) if fits else None
    if kind is Kind.NORMALISED:
        return renormalised(_tiled(x, shape), x)
    if kind is not Kind.RANDOM and x.ndim == 1 and (np.diff(widen(x)) >= 0).all():
        return _stretched(x, shape)
    # New elements are drawn from the old. Repeated rows would hide a read of the wrong one.
    found = random.choice(bits_of(x).ravel(), shape).view(x.dtype)
    common = tuple(slice(min(pair)) for pair in zip(shape, x.shape, strict=True))
    found[common] = x[common]
    return np.asarray(found)


def _is_banded(x: Array) -> bool:
    """Whether each diagonal of its last two axes has one value, as in a causal mask."""
    bits = bits_of(x)
    has_two = x.ndim > 1 and min(x.shape[-2:]) > 1 and (bits != bits.flat[0]).any()
    return bool(has_two and (bits[..., 1:, 1:] == bits[..., :-1, :-1]).all())


def _by_diagonals(x: Array, shape: Shape) -> Array:
    """The last row stays at the last column."""
    (rows, columns), x = x.shape[-2:], _stretched(x, (*shape[:-2], *x.shape[-2:]))
    diagonals = np.concatenate([x[..., :0:-1, 0], x[..., 0, :]], -1)
    offsets = np.arange(shape[-1]) - np.arange(shape[-2])[:, None] - (shape[-1] - shape[-2])
    return diagonals[..., np.clip(offsets + columns - 1, 0, rows + columns - 2)]


def _stretched(x: Array, shape: Shape) -> Array:
    """By nearest neighbours, which keeps an order, and padding at its end."""
    for axis, size in enumerate(shape):
        x = x.take(np.arange(size) * x.shape[axis] // size, axis)
    return x


def _tiled(x: Array, shape: Shape, turns: bool = True) -> Array:
    """With `turns`, each further copy is turned by one along the next axis, so that they differ."""
    for axis, size in enumerate(shape):
        copies = -(-size // x.shape[axis])
        if turns and axis < x.ndim - 1 and copies > 1:
            along = next((at for at in range(axis + 1, x.ndim) if x.shape[at] > 1), axis)
            x = np.concatenate([np.roll(x, n, along) for n in range(min(copies, 7))], axis)
        x = x.take(np.arange(size) % x.shape[axis], axis)
    return x


def _table(x: Array, shape: Shape) -> Array | None:
    """Equal halves, or equal neighbours, stay equal. So do a sine's and its cosine's places."""
    half, bits = x.shape[-1] // 2, bits_of(x)
    has_halves = np.array_equal(bits[..., :half], bits[..., half:])
    has_pairs = np.array_equal(bits[..., ::2], bits[..., 1::2])
    if (has_halves or has_pairs) and shape[-1] % 2:
        return None
    if has_halves:
        return np.tile(_tiled(x[..., :half], (*shape[:-1], shape[-1] // 2)), 2)
    return _tiled(x, shape)


def renormalised(x: Array, example: Array) -> Array | None:
    """As probabilities, their logarithms or unit vectors, if that is what the example has."""
    fmt, values, found = format_of(x), widen(x), normalisation(widen(example))
    if not (fmt and found):
        return x
    axis, power = found
    with np.errstate(all="ignore"):
        if power:
            values = values / np.sum(values**power, axis, keepdims=True) ** (1 / power)
        else:
            values = values - np.log(np.exp(values).sum(axis, keepdims=True))
    return None if np.isnan(values).any() else fmt.as_input(values)
