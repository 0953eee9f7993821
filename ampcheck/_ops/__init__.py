"""The catalogue: each op is a formula in plain NumPy. Nothing here knows of the oracle."""

from ampcheck._ops import (  # noqa: F401  (each registers its ops)
    activations,
    binary,
    contractions,
    creation,
    indexing,
    losses,
    normalisation,
    ordering,
    quantizers,
    reductions,
    scaled_products,
    unary,
    windows,
)
from ampcheck._ops.registry import OPS, Fold, Op, Variant

__all__ = ["OPS", "Fold", "Op", "Variant"]
