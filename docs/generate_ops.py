"""Writes docs/ops.md from the ops' signatures, docstrings and traits."""

import inspect
import sys
from pathlib import Path

from ampcheck._ops import OPS, Op
from ampcheck._ops.registry import role_of

PAGE = Path(__file__).with_name("ops.md")
COMMAND = "python docs/generate_ops.py"

_PREAMBLE = f"""\
<!-- Generated from ampcheck/_ops/ by `{COMMAND}`. Do not edit. -->

# Ops

These are the bundled ops and their signatures. `ampcheck list` says what each computes, and
`ampcheck list OP` shows its cases. Where libraries disagree on an op's meaning, NumPy's holds.

A [kernel](your-code.md#your-kernel) for `layer_norm(x, weight?, bias?, *, eps=1e-05)` gets the
inputs before the `*` by position, and the attributes after it by keyword.

- An input marked `?` is `None` if the case leaves it out. One marked `:scalar` may be a Python
  number.
- An attribute marked `?` is passed only when the case sets it.
- `[dtype, device]` are those of the result, and are passed if the kernel takes them.

## Which corner is causal

When q and k differ in length, a causal mask can start in either corner. With two queries and four
keys, where 1 means that the query sees the key:

```
causal: true        causal: bottom_right
1 0 0 0             1 1 1 0
1 1 0 0             1 1 1 1
```

`true` is the top left, as with PyTorch's `is_causal`. `bottom_right` is what decoding with a cache
needs, and what flash-attention's own `causal=True` means. There, with more queries than keys, the
first queries see no key.
"""
_ROLES = ("scalar", "int64", "bool", "fp32")


def page() -> str:
    families: dict[str, list[Op]] = {}
    for op in OPS.values():
        families.setdefault(op.formula.__module__, []).append(op)
    sections = (_section(module, ops) for module, ops in sorted(families.items()))
    return "\n".join([_PREAMBLE, *sections])


def _section(module: str, ops: list[Op]) -> str:
    """The first paragraph of a module's docstring is for users, and the rest for developers."""
    title = module.rpartition(".")[2].capitalize().replace("_", " ")
    about = inspect.getdoc(sys.modules[module]).partition("\n\n")[0]
    alike: dict[tuple[str, str], list[str]] = {}
    for op in ops:
        alike.setdefault((_signature(op), _notes(op)), []).append(f"`{op.name}`")
    lines = (
        f"- {', '.join(names)}: `({signature})`. {notes}".rstrip()
        for (signature, notes), names in alike.items()
    )
    return "\n".join([f"## {title}", "", _escaped(about), "", *lines, ""])


def _signature(op: Op) -> str:
    attrs = [_attribute(each, each.name in op.optional) for each in op.attrs.values()]
    if op.told_dtype or not op.inputs:
        attrs.append("[dtype, device]")
    inputs = list(map(_input, op.inputs.values()))
    return ", ".join([*inputs, "*", *attrs] if attrs else inputs)


def _input(parameter: inspect.Parameter) -> str:
    mark, role = "?" if parameter.default is None else "", role_of(parameter)
    return parameter.name + mark + (f":{role}" if role in _ROLES else "")


def _attribute(parameter: inspect.Parameter, is_optional: bool) -> str:
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
    return parameter.name + ("?" if is_optional else "") + default.replace("'", '"')


def _notes(op: Op) -> str:
    """What `ampcheck list` leaves out: a docstring of several lines, and unaudited gradients."""
    doc = inspect.getdoc(op.formula)
    notes = [] if doc == op.summary else doc.split()
    if op.buffers:
        notes.append(f"No gradient is audited for {' and '.join(f'`{x}`' for x in op.buffers)}.")
    if op.inputs and not op.differentiable:
        notes.append("No gradient is audited.")
    return _escaped(" ".join(notes))


def _escaped(text: str) -> str:
    return text.replace("*", r"\*")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
