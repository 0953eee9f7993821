"""Turns a few quantiles into values that follow their distribution."""

import numpy as np

from ampcheck._spec.schema import Values

_MOST_POINTS = 2**14


def spread(source: Values, size: int) -> Values:
    """The same source as shuffled `values` for `size` elements. Any other source as it is."""
    if source.quantiles is None:
        return source
    known, count = np.array(source.quantiles), min(size, _MOST_POINTS)
    at = np.clip((np.arange(count) + 0.5) * len(known) / max(count, 1) - 0.5, 0, len(known) - 1)
    # Nothing lies between a mask's 0 and its -inf, so a repeated or infinite value is not blended.
    _, which, repeats = np.unique(known, return_inverse=True, return_counts=True)
    alone = np.isfinite(known) & (repeats[which] == 1)
    blended = np.interp(at, np.arange(len(known)), np.where(alone, known, np.nan))
    points = np.where(np.isnan(blended), known[np.rint(at).astype(int)], blended)
    # A tensor's last, partial round of these must not get the low ones alone.
    values = np.random.default_rng(0).permutation(points).tolist()
    return source.model_copy(update={"quantiles": None, "values": values, "shuffle": True})
