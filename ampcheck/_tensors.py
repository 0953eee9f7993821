"""How outputs and gradients are named: `out`, `out:NAME` and `grad:INPUT`."""

from collections.abc import Mapping
from typing import Any


def named_outputs(returned: Any) -> dict[str, Any]:
    """Names what a formula or kernel returned. Further outputs go by key, field or position."""
    if isinstance(returned, Mapping):
        labels, values = list(returned), list(returned.values())
    elif isinstance(returned, tuple | list):
        labels, values = list(getattr(returned, "_fields", range(len(returned)))), list(returned)
    else:
        return {"out": returned}
    names = ["out", *(f"out:{label}" for label in labels[1:])]
    return dict(zip(names, values, strict=False))


def output_name(label: object) -> str:
    """From how a spec or a caller refers to an output: `out`, a name or a position."""
    if str(label).partition(":")[0] == "out":
        return str(label)
    return "out" if str(label) == "0" else f"out:{label}"


def gradient_name(input_name: str) -> str:
    return f"grad:{input_name}"


def is_gradient(tensor: str) -> bool:
    return tensor.startswith("grad:")


def input_name(gradient: str) -> str:
    return gradient.removeprefix("grad:")
