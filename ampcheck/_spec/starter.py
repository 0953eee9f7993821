"""The starter files of `ampcheck new`."""

import json
from pathlib import Path
from typing import Any

from ampcheck._errors import InputError, unknown
from ampcheck._ops import OPS
from ampcheck._spec.cases import Case
from ampcheck._spec.document import Document
from ampcheck._spec.find import BUNDLED
from ampcheck._spec.load import load_spec

_SPEC = """\
# Run it with `ampcheck run {name}`. A spec in ./specs takes the place of the bundled one.
op: {name}
{reference}dtypes: {dtypes}
places: [cpu, cuda]
tolerance:
  forward: auto   # derived; or {{noise: 2}}, exact, {{ulp: 1}}, {{atol: 1e-3, rtol: 1e-2}}
  grad: auto
cases:
  # An input has a shape and one source of values:
  #   uniform: [lo, hi]   normal: [mean, std]   constant: v   values: [...]
  #   integers: [lo, hi]  exhaustive: true      file: x.npy
  # It may add special: [nan, inf], dtype: int32 or layout: transposed.
  - name: first
{case}    # sweep: {{attribute: [a, b]}} makes one case per value.
    # cotangent: {{constant: 1}} sets the gradient that flows in.
"""
_SETS = "\n  # Ready-made hard inputs; `ampcheck list --sets` shows them all.\n"
_REFERENCE = '''\
import numpy as np


def {name}(x, scale=1.0):
    """Your op in plain NumPy. Inputs arrive as float64; the other parameters are attributes."""
    return scale * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True))
'''


def starter_files(name: str, path: Path, own: bool) -> dict[Path, str]:
    if not own:
        if name not in OPS:
            raise InputError(f"{unknown('op', name, OPS)} For an op of your own, add --own.")
        spec = load_spec(BUNDLED / f"{name}.yaml")
        case, dtypes = _written_out(spec.cases[0]), _flow(spec.dtypes)
        text = _SPEC.format(name=name, reference="", dtypes=dtypes, case=case)
        return {path: text + _first_sets(spec.path)}
    if not name.isidentifier():
        raise InputError(f"{name!r} cannot be the name of a Python function")
    source = path.with_name(f"{name}_reference.py")
    reference = f"reference: {source.name}:{name}   # this code runs when the spec is loaded\n"
    case = "    inputs:\n      x: {shape: [16, 256], normal: [0, 1]}\n    attrs: {scale: 0.5}\n"
    text = _SPEC.format(name=name, reference=reference, dtypes="[fp16, bf16]", case=case)
    text += f"{_SETS}  - sets: [ordinary, tails, long_rows]\n"
    return {path: text, source: _REFERENCE.format(name=name)}


def _written_out(case: Case) -> str:
    """The case as lines of YAML, with every input and attribute."""
    lines = ["    inputs:"] if case.inputs else []
    for name, x in case.inputs.items():
        source = x.values.model_dump(include={x.values.source}, exclude_none=True)
        entry = {"shape": x.shape, **(source or {"normal": (0, 1)})}
        entry |= {"dtype": x.dtype} if x.dtype else {}
        entry |= {} if x.layout == "contiguous" else {"layout": x.layout}
        lines.append(f"      {name}: {_flow(entry)}")
    attrs = {key: x for key, x in case.attrs.items() if x is not None or key in case.op.attrs}
    lines += [f"    attrs: {_flow(attrs)}"] if attrs else []
    return "".join(f"{line}\n" for line in lines)


def _first_sets(path: Path) -> str:
    """The bundled spec's first case sets, which the starter would otherwise hide."""
    entry = Document(path).data["cases"][0]
    lines = [f"{key}: {_flow(value)}" for key, value in entry.items()]
    return _SETS + "  - " + "\n    ".join(lines) + "\n" if "sets" in entry else ""


def _flow(value: Any) -> str:
    """One line of YAML. Our own specs hold no text that needs quotes."""
    return json.dumps(value).replace('"', "")
