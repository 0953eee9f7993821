"""NumPy, CuPy and jax.numpy share these names."""

from collections.abc import Callable
from typing import Any


def bindings(xp: Any) -> dict[str, Callable[..., Any]]:
    return {
        "sum": xp.sum,
        "mean": xp.mean,
        "var": lambda x, correction, **rest: xp.var(x, ddof=correction, **rest),
        "std": lambda x, correction, **rest: xp.std(x, ddof=correction, **rest),
        "linspace": lambda start, stop, num, dtype, device: xp.linspace(
            start, stop, num, dtype=dtype
        ),
        "isnan": xp.isnan,
        "isinf": xp.isinf,
        "isfinite": xp.isfinite,
        "has_nan": lambda x: xp.any(xp.isnan(x)),
        "has_inf": lambda x: xp.any(xp.isinf(x)),
        "all_finite": lambda x: xp.all(xp.isfinite(x)),
        "index_select": lambda x, index, axis: xp.take(x, index, axis=axis),
    }
