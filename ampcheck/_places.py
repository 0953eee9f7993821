"""Places: `cpu`, `cuda`, `cuda:N`, `emulated`, and those that a plugin's backend adds."""

import contextlib
import re
from importlib.metadata import EntryPoint, entry_points

from ampcheck._emulation import is_emulating
from ampcheck._errors import InputError, unknown

PLACES = ("cpu", "cuda")
EMULATED = "emulated"  # the virtual CUDA device. It never stands in for `cuda`


def backend_plugins() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="ampcheck.backends")}


def plugin_places(name: str) -> tuple[str, ...]:
    """The places of a plugin, which is imported. If that fails, its worker will say why."""
    with contextlib.suppress(Exception):
        return tuple(backend_plugins()[name].load().places)
    return ("cpu",)


def place_name(text: str) -> str:
    kind, colon, number = text.strip().lower().partition(":")
    if kind == EMULATED and not colon:
        return kind
    # Plugins are imported only for a place that nothing else explains.
    added = [] if kind in PLACES else [p for name in backend_plugins() for p in plugin_places(name)]
    if kind == "gpu" and kind not in added:
        raise InputError(f"unknown place {text!r}. Did you mean 'cuda{colon}{number}'?")
    if kind not in (*PLACES, *added):
        raise InputError(unknown("place", text, [*PLACES, *added]))
    if colon and (kind == "cpu" or not re.fullmatch(r"[0-9]{1,4}", number)):
        raise InputError(f"{text!r} is no place: write cpu, cuda or cuda:N")
    return f"{kind}:{int(number)}" if colon else kind


def place_of_device(device: object) -> str:
    """The place of one of PyTorch's devices."""
    return EMULATED if is_emulating() and str(device).startswith("cuda") else str(device)


def device_at(place: str) -> str:
    """PyTorch's name for a place."""
    return "cuda:0" if place == EMULATED else place


def same_place(one: str, other: str) -> bool:
    return one.removesuffix(":0") == other.removesuffix(":0")
