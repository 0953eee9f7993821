"""What the dispatcher knows of an op, and the ops that have no public name."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops.associative_scan import associative_scan_op, associative_scan_op_dense
from torch._higher_order_ops.map import map_dense, map_impl
from torch._higher_order_ops.scan import generic_scan, scan_op
from torch._higher_order_ops.while_loop import while_loop_dense, while_loop_op

Overload = torch._ops.OpOverload  # such as `torch.ops.aten.add.Tensor`
OverloadPacket = torch._ops.OpOverloadPacket  # such as `torch.ops.aten.add`
HigherOrderOp = torch._ops.HigherOrderOperator  # such as `torch.cond`

scaled_mm = torch._scaled_mm
int8_mm = torch._weight_int8pack_mm
cast = torch.ops.aten._to_copy.default
softmax_backward = torch.ops.aten._softmax_backward_data.default
NAMESPACES = ("torch._C._nn", "torch._C._VariableFunctions")  # of functions without a public one

# They only move data, so they are exact in any type.
_MOVING = """
    cat stack clone _unsafe_view unsafe_split select_backward slice_backward index index_select
    gather embedding tril triu repeat flip roll _local_scalar_dense empty_like zeros_like ones_like
    new_zeros new_empty new_ones new_empty_strided empty empty_strided zeros ones zero_
    slice_scatter select_scatter diagonal_scatter as_strided_scatter
"""
# They pick among their operands or change a sign, so no kernel has cause to round.
_PICKING = """
    _to_copy copy neg abs where relu clamp clamp_min clamp_max maximum minimum masked_fill fill
    threshold_backward constant_pad_nd max min amax amin sort topk max_pool2d_with_indices
"""
MOVING, PICKING = frozenset(_MOVING.split()), frozenset(_PICKING.split())

# Each op of control flow as plain Python, which modes and autograd can follow.
CONTROL_FLOW: dict[Any, Callable[..., Any]] = {
    torch.ops.higher_order.cond: lambda test, yes, no, operands: (yes if test else no)(*operands),
    scan_op: lambda step, first, xs, additional_inputs: generic_scan(
        step, first, xs, additional_inputs=additional_inputs
    ),
    associative_scan_op: associative_scan_op_dense,
    while_loop_op: while_loop_dense,
    map_impl: map_dense,
}

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Schema(NamedTuple):
    name: str  # without namespace or overload, such as `add_`
    parameters: tuple[str, ...]
    written: tuple[str, ...]  # as declared: most batch norms do not list their running statistics
    outs: tuple[str, ...]  # written and not read


@functools.cache
def schema_of(op: Any) -> Schema:
    arguments = op._schema.arguments
    return Schema(
        op.overloadpacket.__name__,
        tuple(each.name for each in arguments),
        tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write),
        tuple(each.name for each in arguments if each.is_out),
    )


@functools.cache
def changes_of(op: Any) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that it changes, running statistics among them."""
    schema = schema_of(op)
    parameters = enumerate(schema.parameters)
    return tuple((at, x) for at, x in parameters if x in schema.written or x.startswith("running_"))


@functools.cache
def overload_named(name: str) -> Any:
    """The op that the dispatcher calls `NAMESPACE::NAME` or `NAMESPACE::NAME.OVERLOAD`."""
    namespace, name, overload = [*re.split(r"::|\.", name), "default"][:3]
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


def pass_by_in_higher_order_ops(key: Any) -> None:
    """Ops such as torch.cond and flex_attention dispatch in Python, and must be told of a key."""
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for higher_order in torch._ops._higher_order_ops.values():
        higher_order.fallthrough(key)


@functools.cache
def aten_signature(overload: str) -> tuple[list[str], dict[str, Any]]:
    """Of `NAME` or `NAME.OVERLOAD`: the positional parameters, and each one's default or None."""
    name, _, kind = overload.partition(".")
    arguments = getattr(getattr(torch.ops.aten, name), kind or "default")._schema.arguments
    defaults = {each.name: each.default_value for each in arguments}
    # A default such as `stride=1` is written out for each axis.
    defaults |= {key: x[0] for key, x in defaults.items() if x and isinstance(x, list)}
    return [each.name for each in arguments if not each.kwarg_only], defaults


def forms_of(name: str) -> list[Any]:
    """Each function that calls an ATen op: in `torch`, on tensors, and in `torch.ops.aten`."""
    packet = getattr(torch.ops.aten, name)
    public = [getattr(owner, name) for owner in (torch, torch.Tensor) if hasattr(owner, name)]
    return [*public, packet, *(getattr(packet, each) for each in packet.overloads())]


def int4_mm(x: Any, weight: Any, group: int, scales_and_offsets: Any) -> Any:
    """The product with a weight that has two rows to a byte, the first in the low bits."""
    if x.is_cuda:
        packed = torch._convert_weight_to_int4pack((weight << 4 | weight >> 4).T.contiguous(), 8)
        return torch._weight_int4pack_mm(x, packed, group, scales_and_offsets)
    codes = torch.stack([weight & 15, weight >> 4], 1).reshape(-1, weight.shape[1])
    packed = torch._convert_weight_to_int4pack_for_cpu(codes.T.contiguous().int(), 1)
    return torch._weight_int4pack_mm_for_cpu(x, packed, group, scales_and_offsets)


@functools.cache
def has_autocast_rule(name: str, device: str) -> bool:
    """Whether autocast casts the inputs of any overload of the ATen op `name`."""
    overloads = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    names = (f"{each.name}.{each.overload_name}".rstrip(".") for each in overloads)
    return any(has_kernel(each, f"Autocast{device.upper()}") for each in names)


@functools.cache
def is_composite(op: Any, device: str) -> bool:
    """Whether the op is built from others on this kind of device, as `linear` is."""
    return has_kernel(op.name(), _COMPOSITE) and not has_kernel(op.name(), device.upper())


def run_parts(op: Any, device: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a composite op from inside a dispatch mode, so that the mode can see its parts."""
    # Autocast leaves the parts alone if it has a rule for the whole.
    has_rule = has_kernel(op.name(), f"Autocast{device.upper()}")
    with (
        torch.overrides.enable_reentrant_dispatch(),
        torch._C._DisableAutocast() if has_rule else contextlib.nullcontext(),
    ):
        return op._op_dk(_COMPOSITE, *args, **kwargs)


@functools.cache
def has_kernel(overload: str, key: Any) -> bool:
    is_known = torch._C._dispatch_has_kernel(overload)
    return bool(is_known and torch._C._dispatch_has_kernel_for_dispatch_key(overload, key))
