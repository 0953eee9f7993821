"""The functions that both runs of a reference replace with plainer steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ampcheck._oracle.pytorch import matmuls
from ampcheck._oracle.pytorch.attention import flex_attention
from ampcheck._torch.attention import FLEX_ATTENTION
from ampcheck._torch.ops import CONTROL_FLOW, forms_of

Function = Callable[..., Any]


def _nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    limits = torch.finfo(x.dtype if x.is_floating_point() else torch.float32)
    posinf = limits.max if posinf is None else posinf
    return torch.ops.aten.nan_to_num(x, nan, posinf, limits.min if neginf is None else neginf)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return torch.ops.aten.rms_norm(input, normalized_shape, weight, eps)


_WITHOUT_FLOAT64: dict[str, Function] = {
    "_scaled_mm": matmuls.scaled_mm,
    "_scaled_mm_v2": matmuls.scaled_mm_v2,
    "_grouped_mm": matmuls.grouped_mm,
    "_scaled_grouped_mm": matmuls.scaled_grouped_mm,
    "_scaled_grouped_mm_v2": matmuls.scaled_grouped_mm_v2,
    "_weight_int8pack_mm": matmuls.int8_mm,
}
_STEPS: dict[Any, Function] = {
    # These look up a constant of their input's dtype. Here they do so where a run can see it.
    torch.nan_to_num: _nan_to_num,
    torch.Tensor.nan_to_num: _nan_to_num,
    torch.rms_norm: _rms_norm,
    torch.nn.functional.rms_norm: _rms_norm,
    **{form: steps for name, steps in _WITHOUT_FLOAT64.items() for form in forms_of(name)},
    **CONTROL_FLOW,
}
_WITH_OUT_DTYPE: dict[Any, Function] = {
    form: partial(matmuls.with_out_dtype, getattr(torch, name))
    for name in ("mm", "bmm", "addmm", "baddbmm")
    for form in forms_of(name)
}


def spelled_out(function: Any, args: Any, kwargs: Any, working: Any) -> Function | None:
    """What to call in place of `function`, under the same mode. `working` is the run's dtype."""
    steps = _STEPS.get(function)
    if function is FLEX_ATTENTION:
        steps = partial(flex_attention, working)
    elif function in _WITH_OUT_DTYPE and torch.dtype in map(type, (*args, *kwargs.values())):
        steps = _WITH_OUT_DTYPE[function]
    return partial(_into, steps) if steps and "out" in kwargs else steps


def _into(steps: Function, *args: Any, out: Any, **kwargs: Any) -> Any:
    result = steps(*args, **kwargs)
    return result if out is None else out.resize_(result.shape).copy_(result)
