"""Which backends there are. Naming one does not import its library."""

import importlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ampcheck._errors import described, unknown
from ampcheck._formats import Array
from ampcheck._places import PLACES, backend_plugins, plugin_places
from ampcheck._results import Reason
from ampcheck.backend import Backend, Unavailable

DEFAULT_BACKEND = "builtin"
TORCH_BACKEND = "torch"  # the default where the reference is a PyTorch function
TRITON_BACKEND = "triton"


@dataclass(frozen=True)
class Traits:
    """What the rest of ampcheck may know of a backend. A plugin has the defaults."""

    transport: str = ""  # MODULE.CLASS in this package
    extra: str = ""  # the extra that installs its library
    # Its autodiff runs the ordinary forward pass, so one call can give outputs and gradients.
    eager_autodiff: bool = False
    # Its ops take every mix of dtypes that a captured model used.
    mixes_dtypes: bool = False
    # Its `upload` takes BF16_BITS, which spares its worker the slow import of ml_dtypes.
    takes_bf16_bits: bool = False
    # Its arrays cannot be written to, so it has no kernels that work in place.
    immutable: bool = False
    # Its ops are compiled for each shape or call, which makes any further call costly.
    compiles: bool = False
    # It is there to run Triton kernels, so a function that launches none is worth a remark.
    launches_triton: bool = False
    # It can use the virtual CUDA device.
    emulates: bool = False


_TORCH = Traits(
    "pytorch.Torch",
    "torch",
    eager_autodiff=True,
    mixes_dtypes=True,
    takes_bf16_bits=True,
    emulates=True,
)
_BUNDLED = {
    "builtin": Traits("builtin.Builtin", mixes_dtypes=True),
    "numpy": Traits("arrays.NumPy"),
    "cupy": Traits("arrays.CuPy"),
    "torch": _TORCH,
    "triton": replace(_TORCH, transport="triton_.Triton", extra="triton", launches_triton=True),
    "torchao": Traits("torchao_.TorchAO", "torchao", eager_autodiff=True, takes_bf16_bits=True),
    "jax": Traits("jax_.Jax", "jax", immutable=True, compiles=True),
    "jax-jit": Traits("jax_.JaxJit", "jax", immutable=True, compiles=True),
    "paddle": Traits("paddle_.Paddle", "paddle"),
    "onnxruntime": Traits("ort.OnnxRuntime", "onnxruntime", compiles=True),
}


def traits_of(name: str) -> Traits:
    return _BUNDLED.get(name, Traits())


def backend_names() -> list[str]:
    return list(dict.fromkeys([*_BUNDLED, *backend_plugins()]))


def backend_name(text: str) -> str:
    if text.lower() in _BUNDLED:
        return text.lower()
    if text not in backend_plugins():
        raise ValueError(unknown("backend", text, backend_names()))
    return text


def places_of(name: str) -> tuple[str, ...]:
    """The kinds of place to try a backend on."""
    return PLACES if name in _BUNDLED else plugin_places(name)


def backend_class(name: str) -> type[Backend]:
    """Imports the backend, and with it its library."""
    (module, _, attribute), extra = traits_of(name).transport.rpartition("."), traits_of(name).extra
    try:
        if module:
            found = getattr(importlib.import_module(f"ampcheck._backends.{module}"), attribute)
        else:
            found = backend_plugins()[name].load()
    except ModuleNotFoundError as error:
        how = f'Install the extra: pip install ".[{extra}]" in ampcheck\'s folder.' if extra else ""
        raise Unavailable(
            Reason.NOT_INSTALLED, f"{error.name} is not installed. {how}".strip()
        ) from None
    except Exception as error:
        detail = f"{name} or its bindings cannot be imported; reinstall it. {described(error)}"
        raise Unavailable(Reason.IMPORT_FAILED, detail) from None
    if not (isinstance(found, type) and issubclass(found, Backend)):
        detail = f"The entry point {name} must name a subclass of ampcheck.backend.Backend."
        raise Unavailable(Reason.IMPORT_FAILED, detail)
    return found


def to_numpy(tensor: Any) -> Array:
    """An array of any bundled library, bit for bit."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(tensor).__mro__}
    for library in libraries & {"torch", "paddle"}:
        host = backend_class(library)("cpu")
        if (place := host.place_of(tensor)).startswith("cuda"):
            backend_class(library)(place).synchronize()
        return host.download(tensor)
    if "cupy" in libraries:
        tensor.device.synchronize()
        tensor = tensor.get()
    return np.asarray(tensor)
