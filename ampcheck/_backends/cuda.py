"""Opens a CUDA device through CuPy, or says exactly why that cannot be done."""

import functools
from typing import Any

import numpy as np

from ampcheck._backends import TF32, Shortcut, switched
from ampcheck._errors import described
from ampcheck._results import Reason
from ampcheck.backend import Unavailable

# cudaError_t
_STUB_LIBRARY, _INSUFFICIENT_DRIVER, _NO_DEVICE = 34, 35, 100
_NEEDS_NEWER_DRIVER = (_INSUFFICIENT_DRIVER, 36, 222)

_EXTRA = 'pip install ".[cuda13]" in ampcheck\'s folder (cuda12 for a driver before 580)'


def open_cupy(index: int) -> Any:
    """The cupy module, once device `index` has run a kernel. One that is in use stays current."""
    cupy = _imported()
    runtime = cupy.cuda.runtime
    try:
        require_device(index, runtime.getDeviceCount())
        if not cupy.cuda.driver.ctxGetCurrent():
            # Or each return to device 0 would open that too, though it may be another's.
            cupy.cuda.Device(index).use()
        # Kernels are compiled on first use, so only running one shows that the toolkit is there.
        with cupy.cuda.Device(index):
            cupy.asnumpy(cupy.arange(2, dtype="float32") + 1)
    except runtime.CUDARuntimeError as error:
        raise _runtime_diagnosis(error, runtime) from None
    except Unavailable:
        raise
    except Exception as error:
        lacks_library = type(error).__name__ == "DynamicLibNotFoundError"
        if lacks_library or "CUDA headers" in str(error) or isinstance(error, ImportError):
            raise _toolkit_missing(error) from None
        raise _unusable(error) from None
    return cupy


def require_device(index: int, count: int) -> None:
    if index >= count:
        found = f"The last one is cuda:{count - 1}" if count else "None is visible"
        detail = (
            f"There is no CUDA device {index}. {found}; see nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
        raise Unavailable(Reason.NO_DEVICE, detail)


def describe_cupy(cupy: Any, index: int) -> dict[str, Any]:
    runtime = cupy.cuda.runtime
    return {
        "cupy": cupy.__version__,
        "device": runtime.getDeviceProperties(index)["name"].decode(),
        "tf32": TF32 in cupys_shortcuts(),
        "driver": _version(runtime.driverGetVersion()),
        "runtime": _version(runtime.runtimeGetVersion()),
    }


def cupys_shortcuts() -> dict[str, Shortcut]:
    from cupy._core import _routines_linalg as linalg

    get = functools.partial(linalg.get_compute_type, np.float32)
    put = functools.partial(linalg.set_compute_type, np.float32)
    if get() != linalg.COMPUTE_TYPE_TF32:
        return {}
    off = functools.partial(switched, get, put, linalg.COMPUTE_TYPE_DEFAULT)
    return {TF32: Shortcut("CuPy's use of TF32", "CUPY_TF32=0", off)}


def _imported() -> Any:
    try:
        import cupy
    except ImportError as error:
        if error.name == "cupy":
            detail = f"CuPy is not installed. To audit on an NVIDIA GPU: {_EXTRA}."
            raise Unavailable(Reason.CUPY_MISSING, detail) from None
        raise _toolkit_missing(error.__cause__ or error) from None
    return cupy


def _runtime_diagnosis(error: Any, runtime: Any) -> Unavailable:
    if error.status == _NO_DEVICE:
        detail = "The driver sees no CUDA device; see nvidia-smi and CUDA_VISIBLE_DEVICES."
        return Unavailable(Reason.NO_DEVICE, detail)
    if error.status not in (_STUB_LIBRARY, *_NEEDS_NEWER_DRIVER):
        return _unusable(error)
    # CUDA calls a missing driver "insufficient" too, but then reports its version as 0.
    if error.status == _STUB_LIBRARY or not (driver := runtime.driverGetVersion()):
        detail = "No NVIDIA driver was found. Install one, or start the container with --gpus all."
        return Unavailable(Reason.NO_DRIVER, detail)
    detail = (
        f"The NVIDIA driver supports CUDA {_version(driver)}, and this CuPy needs "
        f"{_version(runtime.runtimeGetVersion())}. Update the driver, or install the CuPy for it."
    )
    return Unavailable(Reason.DRIVER_TOO_OLD, detail)


def _toolkit_missing(error: BaseException) -> Unavailable:
    detail = f"CuPy cannot find the CUDA toolkit's libraries. To get them: {_EXTRA}."
    return Unavailable(Reason.TOOLKIT_MISSING, f"{detail} {described(error)}")


def _unusable(error: Exception) -> Unavailable:
    detail = f"CUDA cannot run a trivial kernel; see nvidia-smi. {described(error)}"
    return Unavailable(Reason.CUDA_UNUSABLE, detail)


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"
