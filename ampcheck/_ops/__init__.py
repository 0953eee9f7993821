"""The catalogue: each op is a formula in plain NumPy. Nothing here knows of the oracle."""

from ampcheck._ops import creation, indexing, predicates, reductions
from ampcheck._ops.registry import OPS, Op

__all__ = ["OPS", "Op", "creation", "indexing", "predicates", "reductions"]
