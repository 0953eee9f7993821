"""The device's random numbers. They are the CPU's kind, from generators of their own."""

import threading
import weakref
from typing import Any

import torch

from ampcheck._emulation import require_device
from ampcheck._torch.virtual.marks import CUDA

_Real = torch._C.Generator
# The dispatcher hands on another Python object for the same generator.
_ON_DEVICE = weakref.WeakValueDictionary[int, Any]()
_swapping = threading.RLock()


class _DeviceGenerator(_Real):  # type: ignore[misc,valid-type]
    device = CUDA

    def __init__(self) -> None:
        _ON_DEVICE[self._cdata] = self


class _AnyGenerator(type(_Real)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Real)


class Generator(_Real, metaclass=_AnyGenerator):  # type: ignore[misc,valid-type]
    """Takes the place of `torch.Generator`."""

    def __new__(cls, device: Any = "cpu") -> Any:
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return _Real(device)
        require_device(device.index)
        return _DeviceGenerator()


DEFAULT = _DeviceGenerator()


def drawn_on_device(kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a random op. Not all take a generator, so the host's is lent the device's state."""
    if (given := kwargs.get("generator")) is not None:
        if given._cdata not in _ON_DEVICE:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        return kernel(*args, **kwargs)
    host = torch.default_generator
    with _swapping:
        before = host.get_state()
        host.set_state(DEFAULT.get_state())
        try:
            return kernel(*args, **kwargs)
        finally:
            DEFAULT.set_state(host.get_state())
            host.set_state(before)
