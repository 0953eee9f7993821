"""A stand-in for a GPU, which holds every call to what the installed CuPy has."""

import inspect
import types
from typing import ClassVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class Device:
    """As in CuPy, one is current, and new arrays go there."""

    current = 0
    pending: ClassVar[list] = []  # work on a side stream, which only `synchronize` waits for

    def __init__(self, index):
        self.id = index

    def use(self):
        Device.current = self.id

    def synchronize(self):
        while Device.pending:
            Device.pending.pop(0)()

    def __enter__(self):
        self.before, Device.current = Device.current, self.id

    def __exit__(self, *_):
        Device.current = self.before


# Where CuPy computes something else than NumPy: `_floor_divide` in its carray.cuh.
CUPYS_OWN = {
    "floor_divide": lambda a, b: np.floor(a / b) if a.dtype.kind == "f" else a // b,
    "remainder": lambda a, b: a - CUPYS_OWN["floor_divide"](a, b) * b,
}


class DeviceArray(NDArrayOperatorsMixin):
    """Holds a NumPy array, has only what cupy.ndarray has, and never turns into a host array."""

    def __init__(self, array):
        self.array, self.device = array, Device(Device.current)

    def __array__(self, *_, **__):
        raise TypeError("implicit conversion to a NumPy array")

    def __getattr__(self, name):
        import cupy

        getattr(cupy.ndarray, name)
        value = getattr(self.array, name)
        return Rehearsal(None, value) if callable(value) else value

    def __getitem__(self, key):
        return on_device(self.array[on_host(key)])

    def __setitem__(self, key, value):
        self.array[on_host(key)] = on_host(value)

    def __bool__(self):
        return bool(self.array)

    def __float__(self):
        return float(self.array)

    # As CuPy's arrays do, it hands NumPy's functions to their namesakes in CuPy.
    def __array_ufunc__(self, ufunc, method, *args, out=None, **kwargs):
        assert method == "__call__"
        return self.__array_function__(ufunc, (), args, kwargs)

    def __array_function__(self, function, types, args, kwargs):
        import cupy

        return getattr(Rehearsal(cupy, np), function.__name__)(*args, **kwargs)


def on_device(value):
    if isinstance(value, tuple):
        return tuple(map(on_device, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def on_host(value):
    if isinstance(value, tuple | list):
        return type(value)(map(on_host, value))
    assert not isinstance(value, np.ndarray), "a host array reached a device function"
    return value.array if isinstance(value, DeviceArray) else value


class Rehearsal:
    """Stands in for CuPy: each name and call must fit the installed one; NumPy does the work."""

    def __init__(self, real, worker):
        self.real, self.worker = real, worker

    def __getattr__(self, name):
        real = getattr(self.real, name)
        if name == "cuda":
            return types.SimpleNamespace(Device=Device)
        if name == "asnumpy":
            return on_host
        if name in ("array", "asarray"):
            return lambda x, dtype=None: DeviceArray(np.array(getattr(x, "array", x), dtype))
        return Rehearsal(real, CUPYS_OWN.get(name) or getattr(self.worker, name))

    def __call__(self, *args, **kwargs):
        assert not {"initial", "where"} & set(kwargs), "CuPy's reductions lack these"
        if hasattr(self.real, "nin"):
            assert (len(args), kwargs) == (self.real.nin, {})
        elif inspect.isfunction(self.real):
            inspect.signature(self.real).bind(*args, **kwargs)
        return on_device(self.worker(*on_host(args), **{k: on_host(v) for k, v in kwargs.items()}))
