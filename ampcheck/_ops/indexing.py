"""Ops that pick elements by index."""

import numpy as np

from ampcheck._formats import Shape
from ampcheck._ops.registry import Index, Tensor, op
from ampcheck._ops.shapes import Operand, axis_of, indexes, require


def _selected(x: Operand, index: Operand, axis: int) -> Shape:
    axis = axis_of(x, axis)
    require(len(index.shape) == 1, index.name, f"{index.name} must have one axis")
    indexes(index, x.shape[axis])
    return (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


@op(_selected)
def index_select(x: Tensor, index: Index, *, axis: int = 0) -> Tensor:
    """The slices of x at `index` along an axis."""
    return np.take(x, index, axis=axis)
