"""ONNX Runtime's ops, each as a graph. Where ONNX has no such op, the graph is an exporter's."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ampcheck._backends import Function
from ampcheck._backends.bindings import require
from ampcheck._formats import FORMATS, USUAL, Array, Format, Shape
from ampcheck._ops.scaling import block_length
from ampcheck._ops.windows import per_axis

# onnx defaults to an opset that ONNX Runtime does not know yet.
_OPSET, _IR_VERSION = 23, 11


@dataclass(frozen=True)
class Value:
    name: str
    shape: Shape = ()  # known for the graph's inputs only
    element_type: int = 0  # likewise


class Graph:
    """Builds a small ONNX model: `g.Mul(x, y)` adds a node and returns its output."""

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
        return self.several(1, kind, *inputs, **attrs)[0]

    def several(self, count: int, kind: str, *inputs: Value | float, **attrs: Any) -> list[Value]:
        """A node with `count` outputs. ONNX has no scalars, so a float becomes a constant."""
        given = [(each if isinstance(each, Value) else self.scalar(each)).name for each in inputs]
        names = [f"value{len(self.nodes)}_{number}" for number in range(count)]
        self.nodes.append(helper.make_node(kind, given, names, **attrs))
        return list(map(Value, names))

    def __getattr__(self, kind: str) -> "functools.partial[Value]":
        return functools.partial(self.node, kind)

    def model(self, outputs: Sequence[Value]) -> bytes:
        results = [helper.make_empty_tensor_value_info(each.name) for each in outputs]
        graph = helper.make_graph(self.nodes, "op", self._inputs, results, self._constants)
        opsets = [helper.make_opsetid(*each) for each in self.opsets.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())


def _node(kind: str, g: Graph, *inputs: Value | float, **attrs: Any) -> Value:
    return g.node(kind, *inputs, **attrs)


def _reduce(kind: str, g: Graph, x: Value, axis: Any = None, keepdims: bool = False) -> Value:
    axes = [] if axis is None else [g.integers(axis)]
    return g.node(kind, x, *axes, keepdims=int(keepdims))


def _count(x: Value, axis: Any) -> int:
    axes = range(len(x.shape)) if axis is None else [axis] if isinstance(axis, int) else axis
    return math.prod(x.shape[each] for each in axes)


def _mean(g: Graph, x: Value, axis: Any, keepdims: bool) -> Value:
    require(_count(x, axis), "ONNX leaves the mean of no elements undefined")
    return _reduce("ReduceMean", g, x, axis, keepdims)


def _var(g: Graph, x: Value, axis: Any, correction: float, keepdims: bool) -> Value:
    deviations = g.Sub(x, _mean(g, x, axis, True))
    biased = _reduce("ReduceMean", g, g.Mul(deviations, deviations), axis, keepdims)
    count = _count(x, axis)
    scale = count / (count - correction) if count > correction else math.inf
    return g.Mul(biased, g.scalar(scale)) if correction else biased


def _not_finite(g: Graph, x: Value) -> Value:
    return g.Or(g.IsNaN(x), g.IsInf(x))


def _any(g: Graph, mask: Value) -> Value:
    return g.Greater(_reduce("ReduceSum", g, g.Cast(mask, to=g.INT32)), g.scalar(0, "int32"))


def _arg(kind: str, g: Graph, x: Value, axis: int | None, keepdims: bool) -> Value:
    require(axis is not None, "ONNX takes one axis")
    return g.node(kind, x, axis=axis, keepdims=int(keepdims))


def _norm(g: Graph, x: Value, axis: Any, keepdims: bool, ord: float = 2) -> Value:
    require(ord in (1, 2), "ONNX has the norms of order 1 and 2")
    return _reduce(f"ReduceL{ord:.0f}", g, x, axis, keepdims)


def _softplus(g: Graph, x: Value, beta: float) -> Value:
    require(beta == 1, "ONNX has no beta")
    return g.Softplus(x)


def _clip(g: Graph, x: Value, min: float | None, max: float | None) -> Value:
    # A bound that is left out defaults to the largest finite value, so infinities are written out.
    return g.Clip(x, -math.inf if min is None else min, math.inf if max is None else max)


def _windows(rank: int, stride: Any, padding: Any) -> dict[str, Any]:
    return {"strides": per_axis(stride, rank), "pads": per_axis(padding, rank) * 2}


def _conv(
    g: Graph, x: Value, *rest: Value | None, dilation: Any, groups: int, **attrs: Any
) -> Value:
    rank = len(x.shape) - 2
    windows = _windows(rank, **attrs) | {"dilations": per_axis(dilation, rank)}
    return g.Conv(x, *filter(None, rest), group=groups, **windows)


def _linear(g: Graph, x: Value, weight: Value, bias: Value | None) -> Value:
    product = g.MatMul(x, g.Transpose(weight))
    return g.Add(product, bias) if bias else product


def _normed(
    kind: str, axis: int, g: Graph, x: Value, *affine: Value | None, eps: float, **attrs: Any
) -> Value:
    """A norm with ones and zeros for a missing weight and bias, as exporters write it."""
    pairs = zip(affine, (1, 0, 0, 0), strict=False)
    filled = (p or g.constant(g.format.round(np.full(x.shape[axis], v))) for p, v in pairs)
    return g.node(kind, x, *filled, epsilon=eps, **attrs)


def _pool(kind: str, g: Graph, x: Value, kernel_size: Any, stride: Any, padding: Any) -> Value:
    size = per_axis(kernel_size, len(x.shape) - 2)
    extra = {"count_include_pad": 1} if kind == "AveragePool" else {}
    return g.node(
        kind, x, kernel_shape=size, **_windows(len(size), stride or size, padding), **extra
    )


def _global_pool(g: Graph, x: Value, output_size: Any) -> Value:
    require(set(per_axis(output_size, 1)) == {1}, "ONNX pools adaptively to size 1 only")
    return g.GlobalAveragePool(x)


def _as_heads(g: Graph, x: Value) -> Value:
    return g.Reshape(x, g.integers([1, -1, *x.shape[-2:]]))


def _attention(g: Graph, *given: Value, scale: Any, causal: Any = False, **_: Any) -> Value:
    """Attention. ONNX groups heads by their counts, and gives zeros where no key is seen."""
    q, k, v, *masks = given
    scores = (*q.shape[:-1], k.shape[-2])
    if causal == "bottom_right":
        ones = g.Expand(g.scalar(1, "bool"), g.integers(scores[-2:]))
        masks, causal = [g.Trilu(ones, g.scalar(scores[-1] - scores[-2], "int64"), upper=0)], False
    inputs = [q, k, v, *(Value(g.Expand(x, g.integers(scores)).name, scores) for x in masks)]
    out = g.Attention(*(_as_heads(g, each) for each in inputs), is_causal=int(causal), scale=scale)
    return g.Reshape(out, g.integers([*q.shape[:-1], v.shape[-1]]))


def _rope(g: Graph, x: Value, cos: Value, sin: Value) -> Value:
    tables = (g.Unsqueeze(each, g.integers(0)) for each in (cos, sin))
    return g.Reshape(g.RotaryEmbedding(_as_heads(g, x), *tables), g.integers(x.shape))


def _index_add(g: Graph, x: Value, index: Value, source: Value, axis: int) -> Value:
    require(axis % len(x.shape) == 0, "ONNX scatters slices along the first axis only")
    rows = g.Unsqueeze(g.Cast(index, to=g.INT64), g.integers(-1))
    return g.ScatterND(x, rows, source, reduction="add")


def _pad(g: Graph, x: Value, before: int, after: int, mode: str, value: float) -> Value:
    return g.Pad(x, g.integers([before, after]), value, g.integers(-1), mode=mode)


def _flip(g: Graph, x: Value, axis: Any) -> Value:
    axes = range(len(x.shape)) if axis is None else per_axis(axis, 1)
    starts, ends, steps = (g.integers([each] * len(axes)) for each in (-1, -(2**62), -1))
    return g.Slice(x, starts, ends, g.integers(list(axes)), steps)


def _top(g: Graph, x: Value, k: int, **attrs: Any) -> tuple[Value, ...]:
    return tuple(g.several(2, "TopK", x, g.integers(k), **attrs))


def _cast(g: Graph, x: Value, dtype: Any, device: Any, to: Any = None, saturate: Any = 0) -> Value:
    require(not (to and FORMATS[to].rounds_operands), f"ONNX has no cast to {to}")
    if g.E8M0 in (x.element_type, g.type_of(dtype)):
        g.opsets[""] = 24
        return g.Cast(x, to=g.type_of(dtype), saturate=int(saturate), round_mode="nearest")
    if dtype.itemsize == 1:  # the switch is for fp8 only
        return g.Cast(x, to=g.type_of(dtype), saturate=int(saturate))
    require(not saturate, "ONNX saturates casts to fp8 only")
    return g.Cast(x, to=g.type_of(dtype))


def _quantize(
    g: Graph, x: Value, to: str, dtype: Any, device: Any, block: Any = None, scale: str = "amax"
) -> tuple[Value, Value]:
    """Values and scales. QuantizeLinear takes scales as given, so they are made as in exports."""
    require(scale == "amax" and not isinstance(block, tuple), "ONNX has no such scales")
    rows, length = math.prod(x.shape[:-1]), x.shape[-1]
    if block is None:
        rows, length = 1, rows * length
    width = block if isinstance(block, int) else length
    require(length % width == 0, "the last block is short")
    blocks = g.Reshape(g.Cast(x, to=g.FLOAT), g.integers([-1, width]))
    amax, zero = _reduce("ReduceMax", g, g.Abs(blocks), 1), g.scalar(0, "float32")
    scales = g.Div(amax, g.scalar(FORMATS[to].largest, "float32"))
    scales = g.Where(g.Equal(amax, zero), g.scalar(1, "float32"), scales)
    zeros = g.constant(np.zeros(rows * length // width, dtype))
    values = g.QuantizeLinear(blocks, scales, zeros, axis=0)
    counts = [*x.shape[:-1], length // width] if block else []
    return g.Reshape(values, g.integers(x.shape)), g.Reshape(scales, g.integers(counts))


def _dequantized(g: Graph, x: Value, scale: Value, axis: int) -> Value:
    """An operand of a product in fp32. `axis` is its inner one."""
    wide = [g.type_of(fmt.dtype) for fmt in USUAL]
    require(x.element_type not in wide, "DequantizeLinear takes operands of 8 bits")
    require(scale.element_type == g.FLOAT, "ONNX Runtime takes fp32 scales")
    if math.prod(scale.shape) == 1:
        return g.DequantizeLinear(x, g.Reshape(scale, g.integers([])))
    require(scale.shape[1 - axis] == x.shape[1 - axis], "ONNX has blocks along one axis only")
    if scale.shape[axis] == 1:
        return g.DequantizeLinear(x, g.Reshape(scale, g.integers(-1)), axis=1 - axis)
    length = block_length(x.shape[axis], scale.shape[axis])
    return g.DequantizeLinear(x, scale, axis=axis, block_size=length)


def _scaled_matmul(
    g: Graph, x: Value, y: Value, x_scale: Value, y_scale: Value, dtype: Any, device: Any
) -> Value:
    product = g.MatMul(_dequantized(g, x, x_scale, 1), _dequantized(g, y, y_scale, 0))
    return g.Cast(product, to=g.type_of(dtype))


def _weight_only_matmul(
    g: Graph, x: Value, weight: Value, scales: Value, zeros: Value | None, offsets: Any, bits: int
) -> Value:
    (inner, columns), groups = (x.shape[1], weight.shape[1]), scales.shape[0] if scales.shape else 0
    fits = offsets is None and scales.shape == (groups, columns) and inner % groups == 0
    require(fits and inner // groups in (16, 32, 64, 128, 256), "MatMulNBits has no such groups")
    require(zeros is None or zeros.shape == scales.shape, "it needs a zero point for each scale")
    require(zeros is None or zeros.element_type == g.UINT8, "it needs zero points in uint8")
    if weight.element_type == g.INT8:  # its codes are unsigned, around 128
        require(zeros is None, "it takes zero points with unsigned weights")
        weight = g.Cast(g.Add(g.Cast(weight, to=g.INT32), g.scalar(128, "int32")), to=g.UINT8)
    else:
        require(zeros or bits == 4, "it takes unsigned bytes with zero points")
    points = [g.Transpose(zeros)] if zeros else []
    if zeros and bits == 4:
        require(groups % 2 == 0, "it packs zero points in pairs")
        pairs = g.Reshape(g.Cast(points[0], to=g.INT32), g.integers([columns, -1, 2]))
        packed = _reduce("ReduceSum", g, g.Mul(pairs, g.constant(np.array([1, 16], "int32"))), -1)
        points = [g.Cast(packed, to=g.UINT8)]
    g.opsets["com.microsoft"] = 1
    codes = g.Reshape(g.Transpose(weight), g.integers([columns, groups, -1]))
    sizes = {"K": inner, "N": columns, "bits": bits, "block_size": inner // groups}
    return g.MatMulNBits(x, codes, g.Transpose(scales), *points, domain="com.microsoft", **sizes)


_SAME_NAME = """
    Abs Sign Floor Ceil Round Sqrt Reciprocal Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh
    Asinh Acosh Atanh Erf Relu Elu Selu Gelu Mish HardSwish Sigmoid Add Pow Where Equal Less Greater
    IsNaN IsInf Softmax Concat MatMul
"""
_NODES = {kind.lower(): kind for kind in _SAME_NAME.split()} | {
    "negative": "Neg",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
    "log_softmax": "LogSoftmax",
    "dot": "MatMul",
    "index_select": "Gather",
    "embedding": "Gather",
    "take_along_axis": "GatherElements",
    "cross_entropy": "SoftmaxCrossEntropyLoss",
    "nll_loss": "NegativeLogLikelihoodLoss",
}
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "logsumexp": "LogSumExp"}

GRAPHS: dict[str, Function] = {
    **{name: functools.partial(_node, kind) for name, kind in _NODES.items()},
    **{name: functools.partial(_reduce, f"Reduce{kind}") for name, kind in _REDUCTIONS.items()},
    "clip": _clip,
    "hardtanh": _clip,
    "leaky_relu": lambda g, x, negative_slope: g.LeakyRelu(x, alpha=negative_slope),
    "prelu": lambda g, x, w: g.PRelu(x, g.Reshape(w, g.integers([-1] + [1] * (len(x.shape) - 2)))),
    "silu": lambda g, x: g.Mul(x, g.Sigmoid(x)),
    "softplus": _softplus,
    "not_equal": lambda g, x, y: g.Not(g.Equal(x, y)),
    "isfinite": lambda g, x: g.Not(_not_finite(g, x)),
    "has_nan": lambda g, x: _any(g, g.IsNaN(x)),
    "has_inf": lambda g, x: _any(g, g.IsInf(x)),
    "all_finite": lambda g, x: g.Not(_any(g, _not_finite(g, x))),
    "mean": _mean,
    "var": _var,
    "std": lambda g, x, **attrs: g.Sqrt(_var(g, x, **attrs)),
    "argmax": functools.partial(_arg, "ArgMax"),
    "argmin": functools.partial(_arg, "ArgMin"),
    "vector_norm": _norm,
    "cumsum": lambda g, x, axis: g.CumSum(x, g.scalar(axis, "int64")),
    "layer_norm": functools.partial(_normed, "LayerNormalization", -1),
    "rms_norm": functools.partial(_normed, "RMSNormalization", -1),
    "group_norm": lambda g, *inputs, groups, eps: _normed(
        "GroupNormalization", 1, g, *inputs, eps=eps, num_groups=groups
    ),
    "instance_norm": functools.partial(_normed, "InstanceNormalization", 1),
    "batch_norm_eval": lambda g, x, mean, var, weight, bias, eps: _normed(
        "BatchNormalization", 1, g, x, weight, bias, mean, var, eps=eps
    ),
    "addmm": lambda g, bias, x, y, **attrs: g.Gemm(x, y, bias, **attrs),
    "linear": _linear,
    "conv1d": _conv,
    "conv2d": _conv,
    **{f"avg_pool{rank}d": functools.partial(_pool, "AveragePool") for rank in (2, 3)},
    **{f"max_pool{rank}d": functools.partial(_pool, "MaxPool") for rank in (2, 3)},
    **{f"adaptive_avg_pool{rank}d": _global_pool for rank in (2, 3)},
    "attention": _attention,
    "masked_attention": _attention,
    "rope": _rope,
    "index_add": _index_add,
    "scatter_add": lambda g, *inputs, axis: g.ScatterElements(*inputs, axis=axis, reduction="add"),
    "tile": lambda g, x, repetitions: g.Tile(x, g.integers(repetitions)),
    "pad": _pad,
    "flip": _flip,
    "sort": lambda g, x, axis: _top(g, x, x.shape[axis], axis=axis, largest=0),
    "topk": _top,
    "cast": _cast,
    "quantize": _quantize,
    "scaled_matmul": _scaled_matmul,
    "weight_only_matmul": _weight_only_matmul,
}
