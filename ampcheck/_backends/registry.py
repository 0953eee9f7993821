"""Which backends and places there are."""

import importlib
import re
from importlib.metadata import EntryPoint, entry_points

from ampcheck._errors import described, unknown
from ampcheck.backend import Backend, Unavailable

PLUGIN_GROUP = "ampcheck.backends"

# name -> (module, class, the extra that installs its library)
_BUNDLED = {
    "builtin": ("builtin", "Builtin", ""),
    "numpy": ("arrays", "NumPy", ""),
    "cupy": ("arrays", "CuPy", ""),
    "torch": ("pytorch", "Torch", "torch"),
    "jax": ("jax_", "Jax", "jax"),
    "jax-jit": ("jax_", "JaxJit", "jax"),
    "paddle": ("paddle_", "Paddle", "paddle"),
    "onnxruntime": ("ort", "OnnxRuntime", "onnxruntime"),
}
_BUNDLED_PLACES = ("cpu", "cuda")
_SPELLINGS = {"pytorch": "torch", "ort": "onnxruntime", "paddlepaddle": "paddle"}


def _plugins() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=PLUGIN_GROUP)}


def backend_names() -> list[str]:
    return list(dict.fromkeys([*_BUNDLED, *_plugins()]))


def backend_name(text: str) -> str:
    name = _SPELLINGS.get(text.lower(), text.lower())
    if name in _BUNDLED:
        return name
    if text not in _plugins():
        raise ValueError(unknown("backend", text, backend_names()))
    return text


def backend_class(name: str) -> type[Backend]:
    """Imports the backend, and with it its library."""
    module, attribute, extra = _BUNDLED.get(name, ("", "", ""))
    try:
        if module:
            found = getattr(importlib.import_module(f"ampcheck._backends.{module}"), attribute)
        else:
            found = _plugins()[name].load()
    except ModuleNotFoundError as error:
        how = f'Install the extra: pip install ".[{extra}]" in ampcheck\'s folder.' if extra else ""
        raise Unavailable(
            "not_installed", f"{error.name} is not installed. {how}".strip()
        ) from None
    except Exception as error:
        detail = f"{name} cannot be imported; reinstall it. {described(error)}"
        raise Unavailable("import_failed", detail) from None
    if not (isinstance(found, type) and issubclass(found, Backend)):
        detail = f"The entry point {name} must name a subclass of ampcheck.backend.Backend."
        raise Unavailable("import_failed", detail)
    return found


def place_name(text: str) -> str:
    kind, colon, number = text.strip().lower().partition(":")
    # Plugins are imported only for a place that nothing else explains.
    if kind not in _BUNDLED_PLACES and kind not in (kinds := _plugin_places()):
        if kind == "gpu":
            raise ValueError(f"unknown place {text!r}. Did you mean 'cuda{colon}{number}'?")
        raise ValueError(unknown("place", text, [*_BUNDLED_PLACES, *kinds]))
    if colon and (kind == "cpu" or not re.fullmatch(r"[0-9]{1,4}", number)):
        raise ValueError(f"{text!r} is no place: write cpu, cuda or cuda:N")
    return f"{kind}:{int(number)}" if colon else kind


def places_of(name: str) -> tuple[str, ...]:
    """The kinds of place to try a backend on. A plugin is imported to ask it."""
    try:
        return _BUNDLED_PLACES if name in _BUNDLED else backend_class(name).places
    except Unavailable:
        return ("cpu",)


def _plugin_places() -> list[str]:
    return [kind for name in _plugins() for kind in places_of(name)]


def same_place(one: str, other: str) -> bool:
    return one.removesuffix(":0") == other.removesuffix(":0")
