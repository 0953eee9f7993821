"""From a PyTorch function and its arguments to an op of the catalogue.

ATen's schema names a call's arguments. Those that the op has by name are its own, the first of the
others are its remaining inputs, and any that is left over must have its default.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ampcheck._capture.record import NoFormula
from ampcheck._ops import OPS, Op
from ampcheck._ops.windows import per_axis
from ampcheck._torch.ops import aten_signature

Arguments = dict[str, Any]  # by the catalogue's names, in PyTorch's order

# Each word is `ATEN_OP.OVERLOAD:OURS`. The last two parts may be left out.
_TABLE = """
    abs negative neg:negative sign floor ceil round trunc square sqrt rsqrt reciprocal exp exp2
    expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc
    erfinv lgamma digamma logit isnan isinf isfinite clip clamp:clip clamp_min:clip clamp_max:clip
    sigmoid log_sigmoid relu relu6:hardtanh leaky_relu prelu elu selu gelu silu mish softplus
    hardtanh hardswish dropout:multiply
    add.Tensor subtract.Tensor sub.Tensor:subtract rsub.Tensor:subtract multiply.Tensor
    mul.Tensor:multiply divide.Tensor_mode div.Tensor_mode:divide true_divide.Tensor:divide
    floor_divide remainder.Tensor pow.Tensor_Tensor maximum minimum fmax fmin atan2 hypot logaddexp
    eq.Tensor:equal ne.Tensor:not_equal lt.Tensor:less le.Tensor:less_equal gt.Tensor:greater
    ge.Tensor:greater_equal lerp.Tensor where.self masked_fill.Tensor:where
    sum.dim_IntList mean.dim nansum nanmean prod.dim_int logsumexp var.dim std.dim trace
    max min amax:max amin:min argmax argmin sort topk linalg_vector_norm:vector_norm
    softmax.int log_softmax.int cumsum cumprod logcumsumexp
    layer_norm rms_norm group_norm batch_norm instance_norm cosine_similarity
    matmul mm:matmul bmm:matmul dot addmm baddbmm linear scaled_dot_product_attention:attention
    conv1d conv2d max_pool2d max_pool3d avg_pool2d avg_pool3d adaptive_avg_pool2d
    adaptive_avg_pool3d index_select gather:take_along_axis index_add scatter_add embedding
    cat:concat concat concatenate:concat pad flip
    cross_entropy_loss:cross_entropy nll_loss_nd:nll_loss mse_loss huber_loss kl_div
    binary_cross_entropy_with_logits:bce_with_logits
"""
_OVERLOADS = {word.replace(":", ".").partition(".")[0]: word for word in _TABLE.split()}
_OPERATORS = {"radd": "add", "rmul": "mul", "truediv": "div", "mod": "remainder"}
_RENAMED = {"self": "input", "dim": "axis", "dims": "axis", "keepdim": "keepdims"}
_RENAMED |= {"min_val": "min", "max_val": "max", "num_groups": "groups", "is_causal": "causal"}
_RENAMED |= {"enable_gqa": "grouped", "use_input_stats": "training"}
# `dtype` casts the input, which the replay finds out. The others do not change the result.
_IGNORED = ("out", "dtype", "momentum", "cudnn_enable", "cudnn_enabled")
_REDUCTIONS = ("none", "mean", "sum")  # by their numbers in C++


@dataclass(frozen=True)
class Draft:
    """A call as a case will have it."""

    op: str
    inputs: dict[str, Any]  # tensors, Python numbers, and None for one that is left out
    attrs: dict[str, Any]
    row_axes: int = 1  # the last axes that the kernel treats as one
    expression: str | None = None  # the call in Python, if `op` is not in the catalogue
    # The replay finds these out.
    mutates: tuple[str, ...] = ()
    out_shape: Any = None

    def map_tensors(self, function: Callable[[Any], Any]) -> "Draft":
        inputs = {name: function(x) if torch.is_tensor(x) else x for name, x in self.inputs.items()}
        return replace(self, inputs=inputs)


def translate(name: str, args: Any, kwargs: dict[str, Any]) -> Draft:
    """Raises NoFormula unless a bundled op stands for the call."""
    name = _OPERATORS.get(name, name)
    _require(name in _OVERLOADS)
    overload, _, ours = _OVERLOADS[name].partition(":")
    positional, defaults = aten_signature(overload)
    args = [each for each in args if not isinstance(each, torch.dtype)]
    _require(len(args) <= len(positional))
    usual = _renamed(defaults)
    given = usual | _renamed(dict(zip(positional, args, strict=False)) | kwargs)
    op = ours or name
    if adapt := _ADAPTERS.get(name):
        op = adapt(given) or op
    if "reduction" in given:
        given["reduction"] = _REDUCTIONS[given["reduction"]]
    draft = _taken(OPS[op], given)
    _require(all(key in usual and _is_only(x, usual[key]) for key, x in given.items()))
    return draft


def _renamed(arguments: dict[str, Any]) -> Arguments:
    return {_RENAMED.get(key, key): x for key, x in arguments.items() if key not in _IGNORED}


def _taken(op: Op, given: Arguments) -> Draft:
    """The op's call. What it takes is removed from `given`."""
    row_axes = len(given.pop("normalized_shape", [1]))
    attrs = {key: _sizes(given.pop(key, each.default)) for key, each in op.attrs.items()}
    for key in (key for key in op.optional if _is_only(attrs[key], op.attrs[key].default)):
        del attrs[key]
    others = iter([key for key in given if key not in op.inputs])
    inputs = {key: given.pop(key if key in given else next(others)) for key in op.inputs}
    return Draft(op.name, inputs, attrs, row_axes)


def _require(condition: object) -> None:
    if not condition:
        raise NoFormula


def _is_only(value: Any, usual: Any) -> bool:
    """Whether it is the usual value, or that value for each axis."""
    values = value if isinstance(value, list | tuple) else [value]
    return all(not torch.is_tensor(each) and each == usual for each in values)


def _sizes(value: Any) -> Any:
    """A list of sizes or axes as specs have it: None, one number, or a tuple."""
    if not isinstance(value, list | tuple):
        return value
    return value[0] if len(value) == 1 else tuple(value) or None


def _binary(given: Arguments) -> None:
    # PyTorch casts a mask or an integer tensor before its kernel sees it.
    dtype = torch.result_type(given["input"], given["other"])
    for key in ("input", "other"):
        if torch.is_tensor(x := given[key]) and not x.is_floating_point():
            given[key] = x.to(dtype)


def _variance(given: Arguments) -> None:
    unbiased = given.pop("unbiased")
    if isinstance(given["axis"], bool):  # as in var(x, False)
        given["axis"], unbiased = None, given["axis"]
    if given.get("correction") is None:
        given["correction"] = int(unbiased)


def _biased_product(given: Arguments) -> None:
    if _is_only(given["beta"], 0):  # PyTorch then does not read the bias, which may be unwritten
        given["input"] = torch.zeros_like(given["input"])


def _attention(given: Arguments) -> str | None:
    if (mask := given["attn_mask"]) is None:
        return None
    sees = mask if mask.dtype is torch.bool else mask != -torch.inf
    if not sees.any(-1).all():  # PyTorch promises zeros there
        given["empty_rows"] = "zero"
    return "masked_attention"


def _conv(given: Arguments) -> None:
    if given["padding"] == "same":
        sizes = given["weight"].shape[2:]
        gaps = per_axis(_sizes(given["dilation"]), len(sizes))
        totals = [gap * (size - 1) for gap, size in zip(gaps, sizes, strict=True)]
        _require(not any(total % 2 for total in totals))
        given["padding"] = [total // 2 for total in totals]
    elif given["padding"] == "valid":
        given["padding"] = 0


def _avg_pool(given: Arguments) -> None:
    if _is_only(given["padding"], 0):
        del given["count_include_pad"]


def _rms_norm(given: Arguments) -> None:
    if given["eps"] is None:
        given["eps"] = torch.finfo(torch.float32).eps


def _batch_norm(given: Arguments, has_eval_op: bool = True) -> str | None:
    statistics = {name: given.pop(f"running_{name}") for name in ("mean", "var")}
    if given.pop("training"):
        return None
    _require(has_eval_op)
    given |= statistics
    return "batch_norm_eval"


def _embedding(given: Arguments) -> None:
    """Its options change the gradient alone."""
    padding = given.pop("padding_idx")
    if given["weight"].requires_grad and torch.is_grad_enabled():
        _require(not (given["indices"] == padding).any())
    else:
        del given["scale_grad_by_freq"], given["sparse"]


def _class_loss(given: Arguments) -> None:
    _require(not given["target"].is_floating_point())
    if not (given["target"] == given["ignore_index"]).any():
        del given["ignore_index"]


def _cat(given: Arguments) -> None:
    filled = [x for x in given.pop("tensors") if x.numel()]
    _require(len(filled) == 2)
    given["x"], given["y"] = filled


def _pad(given: Arguments) -> None:
    given["before"], given["after"], *other_axes = given.pop("pad")
    _require(not any(other_axes) and given["mode"] != "circular")
    given |= {"mode": given["mode"].replace("replicate", "edge"), "value": given["value"] or 0.0}


def _dropout(given: Arguments) -> None:
    """Writes the CPU's dropout as a product with noise, drawn from a copy of the generator."""
    x, kept, _ = given["input"], 1 - given.pop("p"), given.pop("train")
    _require(x.is_cpu and kept)
    generator = torch.Generator().set_state(torch.get_rng_state())
    given["y"] = torch.empty_like(x).bernoulli_(kept, generator=generator).div_(kept)


_BINARY = """
    add subtract sub multiply mul divide div true_divide floor_divide remainder maximum minimum fmax
    fmin atan2 hypot logaddexp eq ne lt le gt ge
"""
# Each changes the arguments in place, and returns the op if it is another than the table's.
_ADAPTERS: dict[str, Callable[[Arguments], str | None]] = {
    **dict.fromkeys(_BINARY.split(), _binary),
    **dict.fromkeys(("var", "std"), _variance),
    **dict.fromkeys(("addmm", "baddbmm"), _biased_product),
    **dict.fromkeys(("conv1d", "conv2d"), _conv),
    **dict.fromkeys(("avg_pool2d", "avg_pool3d"), _avg_pool),
    **dict.fromkeys(("cross_entropy_loss", "nll_loss_nd"), _class_loss),
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "rsub": lambda given: given.update(x=given.pop("other")),
    "masked_fill": lambda given: given.update(condition=given.pop("mask"), x=given.pop("value")),
    "relu6": lambda given: given.update(min=0.0, max=6.0),
    "flip": lambda given: _require(given["axis"] not in ((), [])),
    "scaled_dot_product_attention": _attention,
    "rms_norm": _rms_norm,
    "batch_norm": _batch_norm,
    "instance_norm": lambda given: _batch_norm(given, has_eval_op=False),
    "embedding": _embedding,
    "pad": _pad,
    "dropout": _dropout,
}
