"""What one call of an assertion would let through."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampcheck._tolerances.assertions import Comparison

_BLOCK = 2**16  # elements at a time, so that float64 copies cost the suite no memory


@dataclass(frozen=True)
class Looseness:
    detects: float  # the least uniform relative error that it rejects
    slack: float  # how many times larger the error could have been
    accepts_zeros: bool
    expects_zeros: bool


def looseness_of(comparisons: Iterable[Comparison]) -> Looseness | None:
    """Of a call, which fails if any element does. None if it has no element."""
    detects = slack = math.inf
    accepts_zeros = expects_zeros = is_empty = True
    for each in comparisons:
        arrays = [_on_host(x) for x in (each.actual, each.expected, each.rtol, each.atol)]
        types = [np.complex128 if x.dtype.kind == "c" else np.float64 for x in arrays]
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        for got, wanted, rtol, atol in np.nditer(arrays, flags, op_dtypes=types, buffersize=_BLOCK):
            with np.errstate(all="ignore"):
                size, is_finite = np.abs(wanted), np.isfinite(wanted)
                room, error = atol + rtol * size, np.abs(got - wanted)
                error[np.isnan(error)] = np.inf
                detects = (room / size).min(initial=detects, where=is_finite & (size > 0))
                slack = (room / error).min(initial=slack, where=is_finite & (error > 0))
                accepts_zeros &= bool((is_finite & (size <= room)).all())
            expects_zeros, is_empty = expects_zeros and not size.any(), False
    return (
        None if is_empty else Looseness(float(detects), float(slack), accepts_zeros, expects_zeros)
    )


def _on_host(x: Any) -> Any:
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        # NumPy lacks most narrow floats.
        return (x.float() if x.is_floating_point() and x.itemsize < 4 else x).numpy(force=True)
    x = np.asarray(x)
    return x if x.dtype.kind in "biufc" else x.astype(np.float64)
