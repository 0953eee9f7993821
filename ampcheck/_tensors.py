"""How outputs and gradients are named: `out`, `out:NAME` and `grad:INPUT`."""

from collections.abc import Mapping, Sequence
from typing import Any

OUT = "out"  # the first output


def labelled(returned: Any, prefix: str = "") -> dict[str, Any]:
    """What a function returned, flat and without None. Labels go by key, field or position."""
    if isinstance(returned, Mapping):
        parts = dict(returned)
    elif isinstance(returned, tuple | list):
        parts = dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    else:
        return {} if returned is None else {prefix[:-1]: returned}
    found = (labelled(part, f"{prefix}{label}.") for label, part in parts.items())
    return {label: leaf for each in found for label, leaf in each.items()}


def named_outputs(returned: Any, first: str | None = None) -> dict[str, Any]:
    """The outputs by name. `out` is the one with the label `first`, or else the first."""
    leaves = labelled(returned)
    labels = sorted(leaves, key=lambda label: label != first)
    return {f"{OUT}:{label}" if at else OUT: leaves[label] for at, label in enumerate(labels)}


def by_position(outputs: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """A kernel's outputs under the reference's names: by name if they match, else by position."""
    if set(names) <= set(outputs):
        return outputs
    return dict(zip(names, outputs.values(), strict=False))


def mutated_name(input_name: str) -> str:
    """The name, as an output, of an input that the op changes in place."""
    return f"{OUT}:{input_name}"


def cotangent_name(output: str) -> str:
    """What people call an output's cotangent. No input can have this name."""
    return "the cotangent" if output == OUT else f"the cotangent of {output}"


def is_cotangent(name: str) -> bool:
    return name.startswith(cotangent_name(OUT))


def output_name(label: object) -> str:
    """The name of the output that a spec or a caller gives as `out`, a label or a position."""
    if str(label).partition(":")[0] == OUT:
        return str(label)
    return OUT if str(label) == "0" else f"{OUT}:{label}"


def output_label(tensor: str) -> str:
    """The inverse of `output_name`."""
    return tensor.removeprefix(f"{OUT}:")


def is_tensor_name(text: str) -> bool:
    return text.partition(":")[0] == OUT or is_gradient(text)


def gradient_name(input_name: str) -> str:
    return f"grad:{input_name}"


def is_gradient(tensor: str) -> bool:
    return tensor.startswith("grad:")


def input_name(gradient: str) -> str:
    return gradient.removeprefix("grad:")
