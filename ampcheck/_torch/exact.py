"""The exact run of a kernel's PyTorch code: each op runs as written, and again on wide values."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from ampcheck._exact import ExactRun, Line, Rounding, Shadow, Way, Writer
from ampcheck._formats import Array
from ampcheck._torch.autograd import frames, nodes_made, running_node_number
from ampcheck._torch.compiler import is_compiled_frame, stance
from ampcheck._torch.modes import DispatchMode, no_dispatch_modes, no_function_modes
from ampcheck._torch.ops import MOVING, PICKING, changes_of, is_composite, run_parts, schema_of
from ampcheck._torch.shadows import NARROW, REAL, WIDER, Shadows, has_no_memory
from ampcheck._torch.tensors import format_of_dtype, has_own_ops, is_dense, tensors_in

_OURS = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = ("torch", "triton", "contextlib")
_EMPTIES = ("empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided")
_COPIES = {"_to_copy": 0, "clone": 0, "copy_": 1}  # the position of what they copy
_SOFTMAXES = ("_softmax", "_log_softmax")
_ACCUMULATING = ("add_", "addmm_", "addcmul_", "index_add_", "scatter_add_", "index_add")
_PRODUCTS = {getattr(torch.ops.aten, name).default for name in ("mm", "bmm", "addmm", "baddbmm")}
_SCALAR = torch.ops.aten._local_scalar_dense.default
_BITS = "works on the bits of floats"
_LEAVING = ("numpy", "tolist", "__dlpack__")


class ExactMode(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, run: ExactRun, inputs: Mapping[str, Any]) -> None:
        super().__init__()
        self._run, self._shadows = run, Shadows(run, inputs)
        self._outside: set[FrameType] = set()  # the code that calls the kernel
        self._lines: dict[int, Line] = {}  # of the forward pass, by autograd's node

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self._outside.update(frames())
            stack.callback(self._outside.clear)  # or a cycle would keep all that they refer to
            for name in _LEAVING:
                stack.enter_context(patch.object(torch.Tensor, name, self._leaving(name)))
            stack.enter_context(stance("force_eager"))
            stack.callback(torch.clear_autocast_cache)
            with self:
                yield

    def result(self, x: Any) -> tuple[Array, Array] | None:
        """A float tensor's wide values and their writers."""
        if not (is_dense(x) and x.dtype in NARROW):
            return None
        x = self._shadows.wide(x).to(x.dtype) if has_no_memory(x) else x
        wide, writer = self._shadows.wide(x).resolve_neg(), self._shadows.writer_of(x)
        writers = np.broadcast_to(torch.as_tensor(writer).int().numpy(force=True), x.shape)
        return np.array(wide.numpy(force=True)), writers

    def unread(self) -> set[str]:
        """The inputs that the kernel has not used."""
        return set(self._shadows.unread.values())

    def lend(self, x: Any) -> None:
        """Prepares a tensor that a Triton kernel gets."""
        with no_function_modes(), no_dispatch_modes():
            if x.dtype in WIDER:
                self._shadows.wide(x)

    def shadow_at(self, address: int) -> Shadow | None:
        with no_function_modes(), no_dispatch_modes():
            return self._shadows.at(address)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, run = kwargs or {}, self._run
        if any(map(has_own_ops, types)):  # then the parts come here
            return NotImplemented
        with no_function_modes():
            operands = tensors_in([*args, *kwargs.values()])
            is_open = isinstance(op, torch._ops.OpOverload) and all(map(is_dense, operands))
            if not is_open:
                self._note("hidden", f"calls {op}, which cannot run in float64")
            if run.hidden or op.namespace == "profiler":
                return op(*args, **kwargs)
            device = "cuda" if any(x.is_cuda for x in operands) else "cpu"
            if op.namespace in ("aten", "prims") and not is_composite(op, device):
                return self._both(op, args, kwargs, operands)
        with self:
            if is_composite(op, device):  # it comes whole where autograd is off
                return run_parts(op, device, args, kwargs)
            # A custom op may launch a kernel, or call other ops. Compiled stores show later.
            keys = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(device.upper()))
            return op.redispatch(keys, *args, **kwargs)

    def _both(self, op: Any, args: Any, kwargs: dict[str, Any], operands: list[Any]) -> Any:
        name, shadows = schema_of(op).name, self._shadows
        if op.is_view or torch.Tag.inplace_view in op.tags:
            if op is torch.ops.aten.view.dtype:
                self._note_bits(args[0].dtype, args[1])
            return op(*args, **kwargs)
        if name in _EMPTIES:
            return shadows.unwritten(op(*args, **kwargs))
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name:
            self._note("inexact", "draws random numbers")
        if name == "frexp":
            self._note("inexact", _BITS)
        written = _written(op, args, kwargs)
        # An integer that the op changes must not change twice.
        wides = {id(x): x.clone() for x in written if x.dtype not in WIDER}
        wides |= {id(x): shadows.wide(x) for x in operands if x.dtype in WIDER}
        has_floats = any(x.dtype in WIDER for x in operands)
        if op in _PRODUCTS and {x.dtype for x in operands} in ({each} for each in NARROW):
            # Its own values would only be overwritten, and a CPU takes long over them in 16 bits.
            result = args[-2].new_empty(*args[-2].shape[:-1], args[-1].shape[-1])
        else:
            result = op(*args, **kwargs)
        made = [x for x in tensors_in(result) if x.is_floating_point() or x.is_complex()]
        if not (has_floats or any(x.dtype in WIDER for x in made)):
            return result
        try:
            wide = _in_float64(op, _widened(args, wides), _widened(kwargs, wides))
        except Exception:
            self._note("hidden", f"calls {op}, which cannot run in float64")
            return result
        if op is _SCALAR or isinstance(result, bool):
            return wide
        pairs = {id(x): (x, wides[id(x)]) for x in written}
        pairs = {id(x): (x, y) for x, y in _paired(result, wide)} | pairs
        line, source = self._line(), args[_COPIES[name]] if name in _COPIES else None
        for x, values in pairs.values():
            if not (is_dense(x) and x.shape == values.shape):
                self._note("hidden", f"calls {op}, whose result is another in float64")
            elif has_no_memory(x):
                continue
            elif x.dtype in WIDER:
                self._store(x, values, line, _way_of(name, x, source), source)
            else:
                if has_floats and (fmt := format_of_dtype(x.dtype)) and fmt.is_quantized:
                    self._note("quantizes", f"rounds to {fmt.name}")
                x.copy_(values)
        return result

    def _store(self, x: Any, values: Any, line: Line | None, way: Way | None, source: Any) -> None:
        """`source` is the tensor of which `x` is a copy, if it is one."""
        run, fmt = self._run, format_of_dtype(REAL.get(x.dtype, x.dtype))
        assert fmt
        if way:
            run.note(line, Rounding(fmt, way))
        if way and (to := run.rounds_to(line, fmt)):
            values = values.to(x.dtype if to is fmt or x.is_complex() else torch.float32)
        if source is not None and source.dtype in NARROW and not has_no_memory(source):
            self._shadows.store(x, values, self._shadows.writer_of(source))
        else:
            self._shadows.store(x, values, len(run.writers))
            run.writers.append(Writer(line))

    def _line(self) -> Line | None:
        """The kernel's line that is running. In a built-in op's backward, that op's own."""
        found = None
        for frame in frames():
            if frame in self._outside:
                break
            if is_compiled_frame(frame):
                self._run.stand_in = "is compiled by torch.compile, and only its source was checked"
            if found or (file := frame.f_code.co_filename).startswith(_OURS):
                continue
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
                found = Line(file, frame.f_lineno)
        if found:
            self._lines.setdefault(nodes_made() - 1, found)
        node = None if found else running_node_number()
        return found if node is None else self._lines.get(node)

    def _note(self, kind: str, does: str) -> None:
        if not getattr(self._run, kind):
            line = self._line()
            where = f" at {line}" if line else ""
            setattr(self._run, kind, does + where)

    def _note_bits(self, *dtypes: Any) -> None:
        """ampcheck's own code compares tensors by their bits, and has no line."""
        if len({*dtypes}) > 1 and not WIDER.keys().isdisjoint(dtypes) and self._line():
            self._note("inexact", _BITS)

    def _leaving(self, name: str) -> Any:
        method = getattr(torch.Tensor, name)

        @functools.wraps(method)
        def leave(x: Any, *args: Any, **kwargs: Any) -> Any:
            with no_function_modes():
                if x.dtype in WIDER and self._line():
                    self._note("hidden", f"takes floats out of PyTorch with {name}()")
            return method(x, *args, **kwargs)

        return leave


def _way_of(op: str, result: Any, source: Any) -> Way | None:
    """None if the op does not round."""
    if source is not None:
        is_kept = source.dtype in WIDER and result.dtype in (source.dtype, torch.float32)
        return None if is_kept else Way.CASTS
    if op in MOVING or op.removesuffix("_") in PICKING:
        return None
    return Way.ACCUMULATES if op in _ACCUMULATING else Way.COMPUTES


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    changes = changes_of(op)
    return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in changes])


def _widened(value: Any, wides: Mapping[int, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _widened(each, wides) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_widened(each, wides) for each in value]
    return WIDER.get(value, value) if type(value) is torch.dtype else wides.get(id(value), value)


def _in_float64(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if schema_of(op).name in _SOFTMAXES:
        args[2] = False  # `half_to_float`
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # for the ops that make floats of no floats
    try:
        return op(*args, **kwargs)
    finally:
        torch.set_default_dtype(default)


def _paired(result: Any, wide: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(result, (list, tuple)):
        for pair in zip(result, wide, strict=True):
            yield from _paired(*pair)
    elif torch.is_tensor(result) and torch.is_tensor(wide):
        yield result, wide
