"""The ops of NumPy, CuPy and jax.numpy, which share these names."""

import operator
from typing import Any

from ampcheck._backends import Function
from ampcheck._backends.bindings import casting, require
from ampcheck._ops.indexing import elements_at, slices_at

_SAME_NAME = """
    abs negative sign floor ceil round trunc square sqrt reciprocal exp exp2 expm1 log log2 log10
    log1p sin cos tan sinh cosh tanh isnan isinf isfinite nan_to_num add subtract multiply divide
    floor_divide remainder maximum minimum fmax fmin hypot logaddexp equal not_equal less
    less_equal greater greater_equal isclose where sum mean prod max min argmax argmin median nansum
    nanmean trace cumsum cumprod dot matmul take_along_axis flip
"""
_RENAMED = {name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")}
_RENAMED |= {"atan2": "arctan2", "pow": "power", "index_select": "take"}


def bindings(xp: Any) -> dict[str, Function]:
    def added(x: Any, key: Any, source: Any) -> Any:
        if hasattr(x, "at"):  # JAX's arrays never change
            return x.at[key].add(source)
        out = x.copy()
        xp.add.at(out, key, source)
        return out

    def pad(x: Any, before: int, after: int, mode: str, value: float) -> Any:
        fill = {"constant_values": value} if mode == "constant" else {}
        return xp.pad(x, [*[(0, 0)] * (x.ndim - 1), (before, after)], mode, **fill)

    def norm(x: Any, axis: Any, keepdims: bool, ord: float = 2) -> Any:
        if hasattr(xp.linalg, "vector_norm"):
            return xp.linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)
        require(isinstance(axis, int), "this library's vector norm is over one axis")
        return xp.linalg.norm(x, ord, axis, keepdims)

    names = {name: name for name in _SAME_NAME.split()} | _RENAMED
    return {op: getattr(xp, name) for op, name in names.items() if hasattr(xp, name)} | {
        "clip": lambda x, min, max: xp.clip(x, min, max),
        "var": lambda x, correction, **rest: xp.var(x, ddof=correction, **rest),
        "std": lambda x, correction, **rest: xp.std(x, ddof=correction, **rest),
        "vector_norm": norm,
        "has_nan": lambda x: xp.any(xp.isnan(x)),
        "has_inf": lambda x: xp.any(xp.isinf(x)),
        "all_finite": lambda x: xp.all(xp.isfinite(x)),
        "sort": lambda x, axis: (xp.sort(x, axis), xp.argsort(x, axis)),
        "embedding": operator.getitem,
        "index_add": lambda x, index, source, axis: added(x, slices_at(index, x, axis), source),
        "scatter_add": lambda x, index, source, axis: added(
            x, elements_at(index, axis, xp), source
        ),
        "concat": lambda x, y, axis: xp.concatenate([x, y], axis),
        "tile": lambda x, repetitions: xp.tile(x, repetitions),
        "pad": pad,
        "linspace": lambda device, **attrs: xp.linspace(**attrs),
        "logspace": lambda device, **attrs: xp.logspace(**attrs),
        "arange": lambda start, stop, step, dtype, device: xp.arange(
            start, stop, step, dtype=dtype
        ),
        "cast": casting(xp),
    }
