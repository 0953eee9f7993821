"""Kernels in PyTorch's dispatcher that keep host and device apart, and run each op on the CPU."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch

from ampcheck._emulation import refusal, require_device
from ampcheck._torch.autograd import in_backward
from ampcheck._torch.memory import FILLING_KEYS, is_filling
from ampcheck._torch.ops import has_kernel, overload_named, pass_by_in_higher_order_ops, schema_of
from ampcheck._torch.tensors import tensors_in
from ampcheck._torch.virtual import marks, random
from ampcheck._torch.virtual.kernels import as_on_device, device_kernel
from ampcheck._torch.virtual.marks import ON_DEVICE, ON_HOST, PINNED, Mark, Memory

_Keys, _parse = torch._C.DispatchKeySet, torch._C._dispatch_key_parse
# It is just above the CPU's key and below that of modes, and PyTorch has no kernels for it.
_NAME = "CustomRNGKeyId"
_KEY = _parse(_NAME)
_CPU = torch.device("cpu")
_IMPLICIT = "CompositeImplicitAutograd"
_PYTORCHS_OWN = ("aten", "prims", "c10d", "_c10d_functional")
# These take host tensors beside the device's.
_PACK = "_pack_padded_sequence"  # its second result is on the host too
_MIXING = ("copy_", "copy", "_foreach_copy_", "is_set_to", "is_same_size", "_ctc_loss", _PACK)
_INDEXING = ("index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_")
_EMPTIES = ("empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided")


def _handled_keys() -> Any:
    """The keys that a call has passed on its way to ours. Those of lazy views stay on."""
    keys = torch._C._dispatch_keyset_full() - torch._C._dispatch_keyset_full_after(_parse("Python"))
    for name in ("Conjugate", "Negative", "ZeroTensor", *FILLING_KEYS.values()):
        keys = keys.remove(_parse(name))
    return keys.add(_KEY)


_HANDLED = _handled_keys()


class _Thread(threading.local):
    latest = Memory.HOST  # where its latest op ran


_thread = _Thread()
_on_allocation: list[Callable[[Any], None]] = []


@contextlib.contextmanager
def dispatching(on_allocation: Callable[[Any], None]) -> Iterator[None]:
    """A context in which ops know the device. `on_allocation` gets its uninitialised tensors."""
    _on_allocation[:] = [on_allocation]
    impl, start = torch.library.Library.impl, threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def impl_and_route(library: Any, op: Any, *args: Any, **kwargs: Any) -> None:
        impl(library, op, *args, **kwargs)
        name = op if isinstance(op, str) else op.name()
        if has_kernel_now(name := name if "::" in name else f"{library.ns}::{name}", "CUDA"):
            _route(name)

    def start_with_keys(thread: threading.Thread) -> None:
        with _keys_on():
            start(thread)

    with contextlib.ExitStack() as stack:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel takes the place of another
            _route_all()
            _replace_factories(stack.enter_context(torch.library._scoped_library("aten", "IMPL")))
        stack.enter_context(patch.object(torch.library.Library, "impl", impl_and_route))
        stack.enter_context(patch.object(threading.Thread, "_bootstrap_inner", start_with_keys))
        stack.enter_context(_keys_on())
        yield


@contextlib.contextmanager
def _keys_on() -> Iterator[None]:
    # A real CUDA tensor brings autocast's key with it. Outside of autocast that key is excluded.
    with (
        torch._C._IncludeDispatchKeyGuard(_KEY),
        torch._C._IncludeDispatchKeyGuard(_parse("AutocastCUDA")),
    ):
        yield


has_kernel_now = has_kernel.__wrapped__  # a custom op may get more kernels later


@functools.cache
def _library_of(namespace: str) -> Any:
    """A library of kernels for our key. They stay, and do nothing while that is off."""
    return torch._C._dispatch_library("IMPL", namespace, _NAME)


@functools.cache
def _set_fallback() -> None:
    """For the ops that compiled extensions will register."""

    def fallback(keys: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _run_custom(op, keys, args, kwargs)

    _library_of("_").fallback(_NAME, fallback, True)
    pass_by_in_higher_order_ops(_KEY)


def _route_all() -> None:
    """Gives each op our kernel. The fallback is not enough: composite kernels come before it."""
    _set_fallback()
    for name in torch._C._dispatch_get_all_op_names():
        is_own = name.partition("::")[0] in _PYTORCHS_OWN
        is_whole = is_own and not has_kernel(name, _IMPLICIT)
        if is_whole or any(has_kernel_now(name, kind) for kind in ("CPU", "CUDA")):
            _route(name)


def _is_view(name: str) -> bool:
    """A view shares its mark. And a subclass can be made only of one that Python has not seen."""
    if not (name.startswith("aten::") and has_kernel_now(name, "ADInplaceOrView")):
        return False
    packet, _, overload = name.partition(".")
    returns = torch._C._get_schema(packet, overload).returns
    return any(each.alias_info and not each.alias_info.is_write for each in returns)


@functools.cache
def _route(name: str) -> None:
    namespace, _, overload = name.partition("::")
    is_own = namespace in _PYTORCHS_OWN

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        op = overload_named(name)
        return _run(op, args, kwargs) if is_own else _run_custom(op, keys, args, kwargs)

    chosen = torch.library.fallthrough_kernel if _is_view(name) else kernel
    _library_of(namespace).impl(overload, _NAME, chosen, True)


def _replace_factories(library: Any) -> None:
    """An op that takes no tensor goes straight to its device's kernel, so it is met earlier."""

    def replace(op: Any) -> None:
        usual = torch.library.get_kernel(op, "BackendSelect")

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            select = functools.partial(usual.call_boxed, keys)
            return _run(op, args, kwargs, select) if keys.has(_KEY) else select(*args, **kwargs)

        library.impl(op, kernel, "BackendSelect", with_keyset=True)

    for name in torch._C._dispatch_get_registrations_for_dispatch_key("BackendSelect"):
        if name.startswith("aten::") and not has_kernel(name, _IMPLICIT):
            op = overload_named(name)
            if not any("Tensor" in str(each.type) for each in op._schema.arguments):
                replace(op)


def _run(op: Any, args: Any, kwargs: dict[str, Any], kernel: Any = None) -> Any:
    """Runs one of PyTorch's own ops, and marks what it makes."""
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_HANDLED):
        operands = [(x, marks.storage_id(x)) for x in tensors_in((args, [*kwargs.values()]))]
        mark = _asked_for(kwargs, bool(operands)) or _common_mark(operands)
        _thread.latest, name = mark.memory, schema_of(op).name
        if mark.memory is Memory.DEVICE:
            if mark is ON_DEVICE and name not in _MIXING:
                _require_one_device(op, args, kwargs)
            result = _on_device(op, kernel or device_kernel(op), args, kwargs)
        else:
            result = (kernel or op)(*args, **kwargs)
        if mark is not ON_HOST:
            known = {address for _, address in operands}
            for x in tensors_in(result[0] if name == _PACK else result):
                if (address := marks.storage_id(x)) not in known and not x.is_meta:
                    _mark_new(x, address, mark, name)
        if not mark.is_guess:
            for x in _written(op, args, kwargs):
                if marks.mark_at(marks.storage_id(x)).is_guess:
                    marks.mark_tensor(x, mark)
        return result


def _asked_for(kwargs: dict[str, Any], has_operands: bool) -> Mark | None:
    """The mark that a call names, if it names one. In `kwargs` the CPU takes the device's place."""
    device, pins = kwargs.get("device"), kwargs.get("pin_memory")
    if device is not None and device.type not in ("cpu", "cuda"):
        return ON_HOST
    if device is not None:
        kwargs["device"] = _CPU
    if pins:
        kwargs["pin_memory"] = False
        return PINNED
    if device is None:
        return None
    if device.type == "cuda":
        require_device(device.index)
        return ON_DEVICE
    # Python always says whether to pin. C++ does not, where it passes on another tensor's options.
    if pins is not None or device == marks.HOST:
        return ON_HOST
    # Autograd makes zeros for a missing gradient, and nothing is ever written to those.
    return None if has_operands else Mark(_thread.latest if in_backward() else Memory.HOST, True)


def _common_mark(operands: list[tuple[Any, int]]) -> Mark:
    """The mark of an op's results. A host tensor with no axes counts as a number."""
    found = [marks.mark_at(address) for _, address in operands]
    if ON_DEVICE in found:
        return ON_DEVICE
    guesses = [mark for mark in found if mark.is_guess]
    if guesses and all(
        mark.is_guess or not x.ndim for mark, (x, _) in zip(found, operands, strict=True)
    ):
        return guesses[0]
    return ON_HOST


def _require_one_device(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    # Autograd moves the gradient of a host tensor with no axes, where it sees two devices.
    if "device" in kwargs or _in_builtin_backward():
        return
    read = (args[0], args[2:]) if schema_of(op).name in _INDEXING else (args, [*kwargs.values()])
    for x in (*(x for x in tensors_in(read) if x.ndim), *_written(op, args, kwargs)):
        mark = marks.mark_at(marks.storage_id(x))
        if mark.memory is not Memory.DEVICE and not mark.is_guess and not x.is_meta:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:0 and cpu! (in {op})"
            )


def _in_builtin_backward() -> bool:
    node = torch._C._current_autograd_node()
    return node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction)


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    schema = schema_of(op)
    given = dict(zip(schema.parameters, args, strict=False)) | kwargs if schema.written else {}
    return tensors_in([given.get(name) for name in schema.written])


def _on_device(op: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        if torch.Tag.nondeterministic_seeded in op.tags:
            return random.drawn_on_device(kernel, args, kwargs)
        return kernel(*args, **kwargs)
    except (RuntimeError, ValueError, IndexError) as error:
        if (instead := as_on_device(op, error)) is None:
            raise
        raise instead from None


def _mark_new(x: Any, address: int, mark: Mark, op: str) -> None:
    if not address:
        if mark is ON_DEVICE:
            raise refusal(f"a tensor of the layout {x.layout}")
        return
    if op == "set_" and mark is not ON_DEVICE:  # the storage is not new, and has its own mark
        return
    marks.mark_tensor(x, mark)
    if mark is ON_DEVICE and op in _EMPTIES and not is_filling():
        _on_allocation[0](x)


def _run_custom(op: Any, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a library's op by the kernel for its tensors' device. Ops inside that are seen again."""
    name, device = op.name(), kwargs.get("device")
    is_asked = isinstance(device, torch.device) and device.type == "cuda"
    if not is_asked and not any(map(marks.is_on_device, tensors_in((args, [*kwargs.values()])))):
        return op.redispatch(keys - _Keys(_KEY), *args, **kwargs)
    is_python = f"{name.replace('::', '/')}/CUDA" in torch.library._impls
    if has_kernel_now(name, "CUDA") and not is_python:
        raise refusal(f"{op}, whose CUDA kernel is compiled code")
    return op.redispatch(_Keys(_parse("CUDA")), *args, **kwargs)
