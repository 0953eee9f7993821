"""The matrix product, and the contractions that come down to it."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from ampcheck._formats import Array
from ampcheck._oracle.primitive import Primitive, bilinear
from ampcheck._oracle.sampling import product_error
from ampcheck._oracle.traced import HANDLERS, Untraceable, apply, as_traced, handles
from ampcheck._oracle.values import Provenance

# With fewer terms than this, even a sequential fp32 sum stays inside the tight budget.
_DRIFT_STARTS = 512


def _drift(a: Array, b: Array) -> Any:
    if a.shape[-1] < _DRIFT_STARTS:
        return 0.0
    left, right = a.astype(np.float32), b.astype(np.float32)
    start = np.zeros((), np.float32)
    error, scatter = product_error(_running_dot, left, right, left @ right, start)
    return np.abs(error) + (0 if scatter is None else 3 * scatter)


def _running_dot(rows: Array, columns: Array, start: Array) -> Array:
    return np.cumsum(np.concatenate([start[:, None], rows * columns], axis=-1), axis=-1)[:, -1]


@handles("matmul")
def _matmul(left: Any, right: Any) -> Any:
    x, y = as_traced(left, right)
    if x.ndim == 1:
        return np.squeeze(_matmul(x.reshape(1, x.size), y), -2 if y.ndim > 1 else -1)
    if y.ndim == 1:
        return np.squeeze(_matmul(x, y.reshape(y.size, 1)), -1)
    step = Primitive(
        lambda xp, a, b: xp.matmul(a, b),
        (lambda g, y, a, b: g @ b.mT, lambda g, y, a, b: a.mT @ g),
        bilinear,
        terms=x.shape[-1] + 1,  # the products round too
        drift=_drift,
        sequential=_running_dot,
        marks=Provenance.SUM | Provenance.PRODUCT,
    )
    return apply(step, x, y)


def _sum_out(x: Any, labels: str, needed: str) -> tuple[Any, str]:
    unused = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    kept = "".join(label for label in labels if label in needed)
    return (np.sum(x, axis=unused) if unused else x), kept


def _contract(x: Any, left: str, y: Any, right: str, needed: str) -> tuple[Any, str]:
    """One batched matrix product, over the shared labels that are not needed later."""
    x, left = _sum_out(x, left, needed + right)
    y, right = _sum_out(y, right, needed + left)
    sizes = dict(zip(left, x.shape, strict=True))
    for label, size in zip(right, y.shape, strict=True):
        (sizes[label],) = np.broadcast_shapes(sizes.get(label, 1), size)
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]

    def grouped(array: Any, labels: str, *groups: Sequence[str]) -> Any:
        array = np.broadcast_to(array, tuple(sizes[label] for label in labels))
        array = array.transpose([labels.index(label) for group in groups for label in group])
        return array.reshape([math.prod(sizes[label] for label in group) for group in groups])

    product = grouped(x, left, batch, rows, inner) @ grouped(y, right, batch, inner, columns)
    labels = "".join(batch + rows + columns)
    return product.reshape([sizes[label] for label in labels]), labels


@handles("einsum")
def _einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    arrays = as_traced(*operands)
    written, arrow, result = subscripts.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    terms = written.split(",")
    ranks = [a.ndim - len(term.replace("...", "")) for a, term in zip(arrays, terms, strict=True)]
    terms = [term.replace("...", spare[:n][::-1]) for term, n in zip(terms, ranks, strict=True)]
    if any(len(set(term)) < len(term) for term in terms):
        raise Untraceable("einsum() with a label twice in one operand cannot be traced")
    if not arrow:
        once = sorted(label for label in written if label.isalpha() and written.count(label) == 1)
        result = "..." + "".join(once)
    result = result.replace("...", spare[: max(ranks)][::-1])
    total, labels = arrays[0], terms[0]
    for index in range(1, len(arrays)):
        needed = result + "".join(terms[index + 1 :])
        total, labels = _contract(total, labels, arrays[index], terms[index], needed)
    total, labels = _sum_out(total, labels, result)
    return total.transpose([labels.index(label) for label in result])


@handles("tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    x, y = as_traced(a, b)
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.atleast_1d, axes)
    left, right = string.ascii_lowercase[: x.ndim], list(string.ascii_uppercase[: y.ndim])
    for mine, theirs in zip(*pairs, strict=True):
        right[theirs] = left[mine]
    needed = "".join(set(left) ^ set(right))
    return _contract(x, left, y, "".join(right), needed)[0]


@handles("dot")
def _dot(a: Any, b: Any) -> Any:
    x, y = as_traced(a, b)
    return _tensordot(x, y, (-1, max(y.ndim - 2, 0))) if x.ndim and y.ndim else x * y


HANDLERS.update(
    inner=lambda a, b: _tensordot(a, b, (-1, -1)),
    outer=lambda a, b: np.reshape(a, (-1, 1)) * np.reshape(b, (1, -1)),
)
