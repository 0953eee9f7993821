"""Writes docs/ops.md from the ops' signatures, docstrings and traits."""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

from ampcheck._ops import OPS, Op
from ampcheck._spec.expand import role_of

PAGE = Path(__file__).with_name("ops.md")
COMMAND = "python docs/generate_ops.py"

_PREAMBLE = f"""\
<!-- Generated from ampcheck/_ops/ by `{COMMAND}`. Do not edit. -->

# Ops

These are the bundled ops. `ampcheck list` prints a summary of each, and `ampcheck list OP` shows
its cases. Where libraries disagree on an op's meaning, NumPy's holds.

A [kernel](your-code.md#your-kernel) gets the inputs by position, in the order shown, and the
attributes by keyword. A case must set each attribute that has no default. In the tables:

- An input marked `?` may be left out of a case, and the kernel then gets `None` for it. Of the
  bundled specs, only those of `batch_norm_eval` and `weight_only_matmul` leave one out.
- An input marked "or scalar" may be a Python scalar instead of a tensor.
- "Not judged" means that libraries differ at that point, and there is no one limit to agree on.
- "No gradient row" means that the report has no verdict on that gradient.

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
_ROLES = {"scalar": " (or scalar)", "int64": " (integer)", "bool": " (bool)", "fp32": " (fp32)"}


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
    header = "| Op | Inputs | Attributes | What it computes |\n|---|---|---|---|\n"
    return f"## {title}\n\n{_escaped(about)}\n\n{header}{''.join(map(_row, ops))}"


def _row(op: Op) -> str:
    inputs = ", ".join(map(_input, op.inputs.values()))
    attrs = ", ".join(map(_attribute, op.attrs.values()))
    about = " ".join([*inspect.getdoc(op.formula).split(), *_notes(op)])
    return f"| `{op.name}` | {inputs} | {attrs} | {_escaped(about)} |\n"


def _input(parameter: inspect.Parameter) -> str:
    mark = "?" if parameter.default is None else ""
    return f"`{parameter.name}{mark}`{_ROLES.get(role_of(parameter), '')}"


def _attribute(parameter: inspect.Parameter) -> str:
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
    return f"`{parameter.name}{default}`".replace("'", '"')


def _notes(op: Op) -> Iterator[str]:
    if op.told_dtype or not op.inputs:
        yield "The kernel also gets `dtype` and `device`, if it takes them."
    for name in op.optional:
        yield f"The kernel gets `{name}` only when a case sets it."
    if op.buffers:
        yield f"No gradient row for {' and '.join(f'`{name}`' for name in op.buffers)}."
    if op.inputs and not op.differentiable:
        yield "No gradient row."


def _escaped(text: str) -> str:
    return text.replace("|", r"\|").replace("*", r"\*")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
