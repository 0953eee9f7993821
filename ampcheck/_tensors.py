"""How outputs and gradients are named: `out`, `out:NAME` and `grad:INPUT`."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

OUT = "out"  # the first output


@dataclass(frozen=True)
class WithStored:
    """What a function returned, and by label what it stored, as in `cache["k"] = k`."""

    returned: Any
    stored: Mapping[str, Any]


def labelled(returned: Any, prefix: str = "") -> dict[str, Any]:
    """What a function returned, flat and without None. Labels go by key, field or position."""
    if isinstance(returned, WithStored):
        return labelled(returned.returned)
    if isinstance(returned, Mapping):
        parts = {_label(key, returned): part for key, part in returned.items()}
    elif isinstance(returned, tuple | list):
        parts = dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    else:
        return {} if returned is None else {prefix[:-1]: returned}
    found = (labelled(part, f"{prefix}{label}.") for label, part in parts.items())
    return {label: leaf for each in found for label, leaf in each.items()}


def _label(key: Any, mapping: Mapping[Any, Any]) -> Any:
    """In quotes where it could be another's label, as "a.b" beside "a", or "1" beside 1."""
    if not isinstance(key, str):
        return key
    heads = [key[: dot.start()] for dot in re.finditer(r"\.", key)]
    others = [*heads, *(int(each) for each in (key, *heads) if each.isdecimal())]
    return repr(key) if any(each in mapping for each in others) else key


def named_outputs(returned: Any, mutates: Collection[str] = ()) -> dict[str, Any]:
    """The outputs by name. None has the name of an input in `mutates`."""
    stored, leaves = _stored(returned, mutates), labelled(returned)
    taken = {*stored, *map(mutated_name, mutates)}
    names = (_name(label, taken) if at else OUT for at, label in enumerate(leaves))
    return dict(zip(names, leaves.values(), strict=True)) | stored


def _stored(returned: Any, mutates: Collection[str]) -> dict[str, Any]:
    stored = returned.stored if isinstance(returned, WithStored) else {}
    leaves = (each for key, x in stored.items() for each in labelled(x, f"{key}.").items())
    return {f"{OUT}:{'new.' * (label in mutates)}{label}": x for label, x in leaves}


def _name(label: str, taken: Collection[str]) -> str:
    return name if (name := f"{OUT}:{label}") not in taken else f"{OUT}:result.{label}"


def matched_outputs(
    returned: Any, names: Sequence[str], first: str | None, mutates: Collection[str]
) -> dict[str, Any]:
    """A kernel's outputs, under the reference's `names` where it has them.

    `first` is the reference's label for `out`, if that is known. Two tuples or two mappings must
    have the same structure. A tuple and a mapping go by position.
    """
    stored, leaves = _stored(returned, mutates), labelled(returned)
    taken = {*stored, *map(mutated_name, mutates)}
    wanted = [name for name in names if name not in stored]
    own = {_name(label, taken): x for label, x in leaves.items()}
    if first is not None:
        # A tuple's first entry may stand for the tuple, as `y` does for `(y, None)`.
        def key(name: str) -> str:
            return re.sub(r"(?<=:)0(\.0)*$|(\.0)+$", "", name)

        ours = {key(_name(first, taken) if name == OUT else name): name for name in wanted}
        found = {ours.get(key(name), name): x for name, x in own.items()}
        whole = returned.returned if isinstance(returned, WithStored) else returned
        is_keyed = [not re.match(r"\d+\b|$", each) for each in (first, next(iter(leaves), ""))]
        is_alike = is_keyed[0] == is_keyed[1] and not (is_keyed[1] and isinstance(whole, tuple))
        if is_alike or set(wanted) <= set(found):
            return found | stored
    elif set(names) <= set(found := named_outputs(returned, mutates)):
        return found
    return dict(zip([*wanted, *list(own)[len(wanted) :]], own.values(), strict=False)) | stored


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
