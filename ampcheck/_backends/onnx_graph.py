"""Builds a small ONNX model: `g.Mul(x, y)` adds a node and returns its output."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ampcheck._formats import Array, Format, Shape

# onnx defaults to an opset that ONNX Runtime does not know yet.
_OPSET, _IR_VERSION = 23, 11


@dataclass(frozen=True)
class Value:
    name: str
    shape: Shape = ()  # known for the graph's inputs only
    element_type: int = 0  # likewise


class Graph:
    INT32, INT64, FLOAT = TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT
    INT8, UINT8, E8M0 = TensorProto.INT8, TensorProto.UINT8, TensorProto.FLOAT8E8M0
    type_of = staticmethod(helper.np_dtype_to_tensor_dtype)

    def __init__(self, fmt: Format) -> None:
        self.format, self.opsets = fmt, {"": _OPSET}
        self.nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._constants: list[Any] = []

    def input(self, element_type: int, shape: Shape) -> Value:
        name = f"input{len(self._inputs)}"
        self._inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return Value(name, shape, element_type)

    def constant(self, array: Array) -> Value:
        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(array, name))
        return Value(name)

    def scalar(self, value: float, dtype: str | None = None) -> Value:
        return self.constant(np.asarray(value, dtype) if dtype else self.format.round(value))

    def integers(self, values: Any) -> Value:
        return self.constant(np.array(values, np.int64, ndmin=1))

    def node(self, kind: str, *inputs: Value | float, **attrs: Any) -> Value:
        """A node's output. ONNX has no scalars, so a float becomes a constant."""
        given = [(each if isinstance(each, Value) else self.scalar(each)).name for each in inputs]
        name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, given, [name], **attrs))
        return Value(name)

    def __getattr__(self, kind: str) -> "functools.partial[Value]":
        return functools.partial(self.node, kind)

    def model(self, outputs: Sequence[Value]) -> bytes:
        results = [helper.make_empty_tensor_value_info(each.name) for each in outputs]
        graph = helper.make_graph(self.nodes, "op", self._inputs, results, self._constants)
        opsets = [helper.make_opsetid(*each) for each in self.opsets.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())
