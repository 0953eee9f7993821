"""Paddle's ops."""

import operator
from typing import Any

import paddle
from paddle.nn import functional

from ampcheck._backends import Function
from ampcheck._backends.bindings import (
    attention_by_position,
    casting,
    classifying,
    require,
    same_names,
    torch_like,
)
from ampcheck._results import Reason
from ampcheck.backend import Unsupported

_FUNCTIONAL = "sigmoid log_sigmoid hardtanh swiglu softmax log_softmax cosine_similarity"
_REDUCTIONS = "sum mean var prod argmax argmin median nansum nanmean logsumexp"


def _reduction(function: Function) -> Function:
    return lambda x, axis, keepdims, **rest: function(x, axis=axis, keepdim=keepdims, **rest)


def _nan_to_num(x: Any, **attrs: float) -> Any:
    if x.dtype != paddle.float32:  # it says so with a bare assert
        raise Unsupported(Reason.NO_KERNEL, "paddle.nan_to_num takes fp32 and fp64 only.")
    return paddle.nan_to_num(x, **attrs)


def _std(x: Any, axis: Any, correction: float, keepdims: bool) -> Any:
    require(correction in (0, 1), "paddle.std has a correction of 0 or 1 only")
    return paddle.std(x, axis, bool(correction), keepdims)


def _in_fp32(*parameters: Any) -> list[Any]:
    """The same values in fp32. The GPU kernels of two norms take no others, whatever x is."""
    return [each if each is None else each.astype("float32") for each in parameters]


def _batch_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    running = (paddle.zeros(x.shape[1:2], "float32") for _ in range(2))
    return functional.batch_norm(x, *running, *_in_fp32(weight, bias), training=True, epsilon=eps)


def _attend(q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: float | None) -> Any:
    return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)


def _cross_entropy(x: Any, target: Any, reduction: str, **ignoring: int) -> Any:
    if ignoring.get("ignore_index", 0) < 0:  # Paddle's mean would still count these rows
        target = target.masked_fill(target == ignoring["ignore_index"], x.shape[1])
        ignoring = {"ignore_index": x.shape[1]}
    return functional.cross_entropy(x, target, reduction=reduction, **ignoring)


def _pad(x: Any, before: int, after: int, mode: str, value: float) -> Any:
    rows = x.reshape([1, -1, x.shape[-1]])
    out = functional.pad(rows, [before, after], mode.replace("edge", "replicate"), value, "NCL")
    return out.reshape([*x.shape[:-1], -1])


def bindings() -> dict[str, Function]:
    return {
        **torch_like(paddle, functional, paddle.concat),
        **same_names(paddle, "cumsum logcumsumexp index_select topk"),
        **same_names(functional, _FUNCTIONAL),
        **same_names(paddle, _REDUCTIONS, _reduction),
        "floor_divide": operator.floordiv,
        "remainder": operator.mod,
        "pow": operator.pow,
        "nan_to_num": _nan_to_num,
        "gelu": lambda x, approximate: functional.gelu(x, approximate == "tanh"),
        "std": _std,
        "max": _reduction(paddle.amax),
        "min": _reduction(paddle.amin),
        "vector_norm": lambda x, axis, keepdims, ord=2: paddle.linalg.vector_norm(
            x, ord, axis, keepdims
        ),
        "cumprod": lambda x, axis: paddle.cumprod(x, axis),
        "group_norm": lambda x, weight, bias, groups, eps: functional.group_norm(
            x, groups, eps, weight, bias
        ),
        "batch_norm": _batch_norm,
        "batch_norm_eval": lambda x, *rest, eps: functional.batch_norm(
            x, *_in_fp32(*rest), epsilon=eps
        ),
        "instance_norm": lambda x, weight, bias, eps: functional.instance_norm(
            x, None, None, *_in_fp32(weight, bias), eps=eps
        ),
        "normalize": lambda x, axis, eps: functional.normalize(x, axis=axis, epsilon=eps),
        "linear": lambda x, weight, bias: functional.linear(x, weight.T, bias),
        "avg_pool2d": lambda x, **attrs: functional.avg_pool2d(x, exclusive=False, **attrs),
        "avg_pool3d": lambda x, **attrs: functional.avg_pool3d(x, exclusive=False, **attrs),
        "attention": attention_by_position(paddle, _attend),
        "masked_attention": attention_by_position(paddle, _attend),
        "embedding": lambda weight, index: functional.embedding(index, weight),
        "take_along_axis": lambda x, index, axis: paddle.take_along_axis(x, index, axis),
        "index_add": lambda x, index, source, axis: paddle.index_add(x, index, axis, source),
        "scatter_add": lambda x, index, source, axis: paddle.put_along_axis(
            x, index, source, axis, "add"
        ),
        "pad": _pad,
        "flip": lambda x, axis: paddle.flip(x, list(range(x.ndim)) if axis is None else axis),
        "sort": lambda x, axis: (paddle.sort(x, axis), paddle.argsort(x, axis)),
        "cross_entropy": classifying(_cross_entropy),
        # No nll_loss: Paddle's hangs or crashes on a row of class `ignore_index`.
        "huber_loss": functional.smooth_l1_loss,
        "linspace": lambda start, stop, num, dtype, device: paddle.linspace(
            start, stop, num, dtype
        ),
        "logspace": lambda device, **attrs: paddle.logspace(**attrs),
        "arange": lambda start, stop, step, dtype, device: paddle.arange(start, stop, step, dtype),
        "cast": casting(paddle),
    }
