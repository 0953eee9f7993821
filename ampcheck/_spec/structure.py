"""Gives drawn values the structure that they have in a model: masks, and outlier channels."""

from typing import Any

import numpy as np

from ampcheck._formats import Array, Format, Shape, widen
from ampcheck._spec.schema import Hide, Scaled, Values


def with_structure(tensor: Array, source: Values, fmt: Format | None) -> Array:
    """The tensor, scaled and masked in place. `fmt` is None for integers and bools."""
    if source.scaled and fmt:
        part = _part(source.scaled, tensor.ndim)
        tensor[part] = fmt.as_input(widen(tensor[part]) * source.scaled.by)
    if source.hide:
        fill = fill_of(source.hide, fmt is not None)
        hidden = _hidden(source.hide, tensor.shape)
        np.copyto(tensor, fmt.as_input(fill) if fmt else fill, "unsafe", where=hidden)
    return tensor


def fill_of(hide: Hide, is_float: bool) -> float:
    return hide.fill if hide.fill is not None else -np.inf if is_float else 0.0


def structure_error(source: Values, shape: Shape) -> tuple[str, str] | None:
    """The key at fault and the cause, if the structure does not fit the shape."""
    written = list(shape)
    if scaled := source.scaled:
        if not -len(shape) <= scaled.axis < len(shape):
            return "scaled", f"the shape {written} has no axis {scaled.axis}"
        if not range(shape[scaled.axis])[_part(scaled, len(shape))[scaled.axis]]:
            return "scaled", f"scaled selects nothing on axis {scaled.axis} of the shape {written}"
    if not (hide := source.hide):
        return None
    by_query = hide.causal or hide.window or hide.documents
    if len(shape) < (2 if by_query else 1):
        return "hide", f"hide needs the shape [..., {'queries, ' * bool(by_query)}keys]"
    for key, counts in (("left", hide.left), ("right", hide.right)):
        if len(counts) > 1 and (len(shape) < 2 or len(counts) != shape[0]):
            return "hide", f"{key} needs one count, or one for each row of axis 0 of {written}"
        if max(counts, default=0) > shape[-1]:
            return "hide", f"{key} hides {max(counts)} of only {shape[-1]} positions"
    if hide.documents and sum(hide.documents) != shape[-1]:
        return "hide", f"the documents add up to {sum(hide.documents)}, not {shape[-1]}"
    return None


def _part(scaled: Scaled, rank: int) -> tuple[slice, ...]:
    chosen = slice(scaled.start, scaled.stop, scaled.step)
    return tuple(chosen if axis == scaled.axis % rank else slice(None) for axis in range(rank))


def _hidden(hide: Hide, shape: Shape) -> Array:
    """A mask that broadcasts to `shape`. The last query is at the position of the last key."""
    length = shape[-1]
    keys = np.arange(length)

    def by_row(counts: list[int]) -> Any:
        return np.reshape(counts or 0, (-1, *[1] * (len(shape) - 1)))

    hidden = (keys < by_row(hide.left)) | (keys >= length - by_row(hide.right))
    queries = np.arange(length - shape[-2], length)[:, None] if len(shape) > 1 else keys
    if hide.causal:
        hidden = hidden | (keys > queries)
    if hide.window:
        hidden = hidden | (keys <= queries - hide.window) | (keys >= queries + hide.window)
    if hide.documents:
        starts = np.cumsum([0, *hide.documents])
        of_key, of_query = (np.searchsorted(starts, each, "right") for each in (keys, queries))
        hidden = hidden | (of_key != of_query)
    return np.asarray(hidden)
