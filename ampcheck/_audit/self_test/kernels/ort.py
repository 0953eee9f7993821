"""For ONNX Runtime's values. They lie on the host, so it is the backend that knows the place."""

from typing import Any

from ampcheck._backends.bindings.ort import Graph, Value
from ampcheck._backends.ort import SELECTED


def sound(x: Any, axis: int, dropped: int = 0) -> Any:
    def softmax(g: Graph, given: Value) -> Value:
        weights = g.Exp(g.Cast(given, to=g.FLOAT))  # the inputs are too small to overflow
        length = given.shape[axis]
        terms = g.Slice(weights, g.integers(0), g.integers(length - dropped), g.integers(axis))
        return g.Cast(g.Div(weights, g.ReduceSum(terms, g.integers(axis))), to=x.element_type())

    return SELECTED.get().run_graph(softmax, x)


def drops_last(x: Any, axis: int) -> Any:
    return sound(x, axis, 1)
