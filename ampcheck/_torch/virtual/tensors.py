"""What Python sees of a tensor's device, and the calls that move a tensor or make one from data.

Each stand-in ends in one call of PyTorch's own function, which is what a function mode then sees.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _device

from ampcheck._emulation import require_device
from ampcheck._hooks import replacing
from ampcheck._torch.virtual import marks
from ampcheck._torch.virtual.marks import CUDA, HOST, Memory, is_on_device

_Base = torch._C.TensorBase
_ON_DEVICE = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_FROM_DATA = ("tensor", "as_tensor", "asarray")
_LIKE = ("empty", "full", "ones", "rand", "randint", "randn", "zeros")


class StandIn:
    """A function in the place of PyTorch's. It equals that one, since modes look functions up."""

    def __init__(self, original: Any, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.original, self._function = original, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self.original, *args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = instance is not None and hasattr(self.original, "__get__")
        return types.MethodType(self, instance) if is_method else self

    def __eq__(self, other: object) -> bool:
        return self.original is getattr(other, "original", other)

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> Any:
        return self.original.__reduce__()


@contextlib.contextmanager
def showing_marks() -> Iterator[None]:
    """A context in which a marked tensor is on `cuda:0`, to all Python code."""
    factories = {each.__name__ for each in _device._device_constructors()} & vars(torch).keys()
    functions = dict.fromkeys((*factories, *(f"{name}_like" for name in _LIKE)), _factory)
    functions |= dict.fromkeys(_FROM_DATA, _from_data)
    stand_ins = {name: StandIn(getattr(torch, name), each) for name, each in functions.items()}
    for name, each in stand_ins.items():
        torch.jit._builtins._register_builtin(each, f"aten::{name}")
    methods = {name: StandIn(getattr(_Base, name), each) for name, each in _METHODS.items()}
    as_default, formats = _device.DeviceContext.__init__, torch.serialization._package_registry
    with (
        replacing(torch, stand_ins),
        replacing(torch.Tensor, methods),
        replacing(torch.Tensor, {name: _read(name) for name in _ON_DEVICE}),
        replacing(torch.Tensor, {"grad": _GRAD, "__new__": staticmethod(_construct)}),
        replacing(_device.DeviceContext, {"__init__": lambda c, x: as_default(c, _named(x))}),
        replacing(torch.nn.Module, {"to": StandIn(torch.nn.Module.to, _module_to)}),
        replacing(torch.cuda, _LEGACY_TYPES),
        replacing(torch.serialization, {"_package_registry": list(formats)}),
    ):
        marks.register_with_serialization()
        yield


def _read(name: str) -> property:
    usual, answer = getattr(_Base, name).__get__, _ON_DEVICE[name]
    return property(lambda x: answer if is_on_device(x) else usual(x))


def _gradient(x: Any) -> Any:
    """`x.grad`, on x's side. Autograd would have moved it there, had it seen two devices."""
    found = _Base.grad.__get__(x)
    if found is not None and marks.storage_id(found) and is_on_device(found) != is_on_device(x):
        x.grad = found = found.to(x.device)
    return found


_GRAD = property(_gradient, _Base.grad.__set__, _Base.grad.__delete__)


@functools.wraps(_Base.__new__, assigned=("__name__",))  # Dynamo checks its signature
def _construct(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """`Subclass(...)`. PyTorch cannot give that type to a tensor which our kernels have seen."""
    x = _Base.__new__(torch.Tensor, *args, **kwargs)
    with torch._C.DisableTorchFunction():
        return x if kind is torch.Tensor else x.as_subclass(kind)


def _named(device: Any) -> Any:
    """A device in a form that PyTorch takes with no GPU: a number or a bare `cuda` needs one."""
    if not isinstance(device, torch.device):
        with torch._C.DisableTorchFunction():
            device = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    if device.type != "cuda":
        return device
    require_device(device.index)
    return CUDA


def _request(source: Any, device: Any) -> Any:
    """What PyTorch is to be given as the device of a copy of `source`. None leaves it in place."""
    if device is None:
        return None
    device = _named(device)
    if not (isinstance(source, torch.Tensor) and is_on_device(source)):
        return device
    return {"cuda": None, "cpu": HOST}.get(device.type, device)


def _factory(make: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(kwargs.get("device")) is int:
        kwargs["device"] = _named(kwargs["device"])
    return make(*args, **kwargs)


def _module_to(to: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    elif args and type(args[0]) is int:
        args = (_named(args[0]), *args[1:])
    return _factory(to, module, *args, **kwargs)


def _from_data(make: Any, /, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    source = args[0] if args else kwargs.get("data", kwargs.get("obj"))
    if (device := _request(source, device)) is not None:
        kwargs["device"] = device
    return _with_way_back(source, make(*args, **kwargs))


def _with_way_back(source: Any, result: Any) -> Any:
    """The copy, whose gradient now returns to the source's side. Autograd sees no need to."""
    if isinstance(source, torch.Tensor) and is_on_device(source) != is_on_device(result):
        side = CUDA if is_on_device(source) else HOST
        with torch._C.DisableTorchFunction():
            if result.grad_fn and not result.is_meta:
                result.grad_fn.register_hook(
                    lambda found, _: tuple(x if x is None else x.to(side) for x in found)
                )
    return result


def _to(to: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    other = args[0] if args else kwargs.pop("other", kwargs.pop("tensor", None))
    if isinstance(other, torch.Tensor):
        args = (other.device, other.dtype, *args[1:])
    if args and isinstance(args[0], str | int | torch.device):
        args = (_request(x, args[0]), *args[1:])
    elif "device" in kwargs:
        kwargs["device"] = _request(x, kwargs["device"])
    return _with_way_back(x, to(x, *args, **kwargs))


def _cuda(_: Any, x: Any, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    if _named(CUDA if device is None else device) != CUDA:
        raise RuntimeError(f"Invalid device, must be cuda device, but is {device}")
    return x.to(CUDA, **kwargs)


def _cpu(cpu: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    return x.to(HOST, **kwargs) if is_on_device(x) else cpu(x, *args, **kwargs)


class _LegacyType(type):
    """The type of such as `torch.cuda.FloatTensor`."""

    def __call__(cls, *args: Any, **_: Any) -> Any:
        return getattr(torch, cls.__name__)(*args).cuda()

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, getattr(torch, cls.__name__)) and is_on_device(x)


_LEGACY_TYPES = {
    name: _LegacyType(name, (), {"__module__": "torch.cuda"})
    for name in vars(torch.cuda)
    if name.endswith("Tensor")
}


def _type(usual: Any, x: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`x.type()`, which also names and takes the legacy types such as `torch.cuda.FloatTensor`."""
    if dtype is None:
        return usual(x).replace("torch.", "torch.cuda.") if is_on_device(x) else usual(x)
    if isinstance(dtype, torch.dtype):
        return usual(x, dtype, *args, **kwargs)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    return usual(x.cuda() if ".cuda." in name else x.cpu(), name.replace(".cuda.", "."))


def _type_as(usual: Any, x: Any, other: Any) -> Any:
    return usual(x, other) if is_on_device(x) == is_on_device(other) else x.to(other)


def _new(new: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_on_device(x):
        return new(x, *args, **kwargs)
    kwargs.pop("device", None)
    return new(x, *args, **kwargs).to(CUDA)


def _new_tensor(new: Any, x: Any, data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    device = _request(data, x.device if device is None else device)
    return new(x, data, *args, **kwargs, **({} if device is None else {"device": device}))


def _numpy(numpy: Any, x: Any, *, force: bool = False) -> Any:
    if is_on_device(x) and not force:
        raise TypeError(
            f"can't convert {CUDA} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return numpy(x.cpu() if is_on_device(x) else x, force=force)


def _pin_memory(_: Any, x: Any, device: Any = None) -> Any:
    if is_on_device(x):
        raise RuntimeError(f"cannot pin '{x.type()}' only dense CPU tensors can be pinned")
    if not x.is_pinned():
        marks.mark_tensor(x := x.clone(), marks.PINNED)
    return x


def _make_wrapper_subclass(make: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A subclass that wraps other tensors. Autograd could not work with one that is on CUDA."""
    if kwargs.get("device") is None or _named(kwargs["device"]) != CUDA:
        return make(*args, **kwargs)
    marks.mark_tensor(x := make(*args, **kwargs | {"device": "cpu"}), marks.ON_DEVICE)
    return x


_METHODS: dict[str, Any] = {
    "to": _to,
    "cuda": _cuda,
    "cpu": _cpu,
    "type": _type,
    "type_as": _type_as,
    "new": _new,
    "new_tensor": _new_tensor,
    "numpy": _numpy,
    "get_device": lambda get, x: 0 if is_on_device(x) else get(x),
    "is_pinned": lambda _, x, device=None: marks.memory_of(x) is Memory.PINNED,
    "pin_memory": _pin_memory,
    "record_stream": lambda _, x, stream: None,
    "_make_wrapper_subclass": _make_wrapper_subclass,
}
