"""The traced version of each NumPy function: a primitive, or a composition of primitives."""

from ampcheck._oracle.rules import (
    composites,
    contractions,
    elementwise,
    movement,
    ordering,
    special,
    sums,
)

__all__ = ["composites", "contractions", "elementwise", "movement", "ordering", "special", "sums"]
