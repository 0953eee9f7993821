"""Writes a record as specs, one for each op, or for each call that is its own reference."""

from collections.abc import Sequence
from typing import Any

import yaml

from ampcheck._capture.record import Entry, Record
from ampcheck._results import grouped
from ampcheck._spec.captures import CALLS, SUFFIX
from ampcheck._spec.schema import FORMAT
from ampcheck._tensors import OUT, output_label

_HEADER = """\
# Written by `ampcheck capture`, and yours to edit. A case stands for `calls` calls that are alike.
# The tensors named under `statistics` are drawn at random: they are not the model's data.
"""
_SAME_CALL = """\
# No independent witness: the reference is the same call in float64, and shares any wrong formula.
"""
_PARTIAL = """\
# A partial capture: captured.json says why. To accept it, delete each line `partial: true`.
"""
_CALLS_HEADER = """\
# Written by `ampcheck capture`: the calls that have no bundled formula, as the specs' references.

import torch
"""


class _Text(str):
    """The user's own words, quoted so that `None` or `<<` stays text."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # an edit to one case must not change another


class _Line(dict[str, Any]):
    """A mapping that is written on one line."""


_TAG = "tag:yaml.org,2002:"
_Dumper.add_representer(_Text, lambda d, text: d.represent_scalar(f"{_TAG}str", str(text), '"'))
_Dumper.add_representer(_Line, lambda d, line: d.represent_mapping(f"{_TAG}map", line, True))


def spec_texts(record: Record) -> dict[str, str]:
    """The specs, and the Python file that holds their references, by file name."""
    texts, functions, partial = {}, [], record.is_partial
    header = _HEADER + _PARTIAL * partial
    for op, entries in sorted(grouped(record.entries, lambda entry: entry.op).items()):
        # A spec has one reference, so an op can have several specs. They share its case names.
        names: set[str] = set()
        kinds = grouped(entries, lambda entry: (entry.expression, entry.mutates))
        for number, ((expression, mutates), alike) in enumerate(kinds.items(), 1):
            if not expression:
                texts[op + SUFFIX] = header + _spec({"op": op}, alike, names, partial)
                continue
            function = f"{op.removeprefix('torch.')}_{number}"
            parameters = ", ".join(alike[0].inputs)
            functions.append(f"def {function}({parameters}):\n    return {expression}\n")
            keys: dict[str, Any] = {"op": op, "torch_reference": f"{CALLS}:{function}"}
            keys |= {"mutates": list(mutates)} if mutates else {}
            spec = _spec(keys, alike, names, partial)
            texts[f"torch.{function}{SUFFIX}"] = header + _SAME_CALL + spec
    return texts | ({CALLS: "\n\n".join([_CALLS_HEADER, *functions])} if functions else {})


def _spec(keys: dict[str, Any], entries: Sequence[Entry], names: set[str], partial: bool) -> str:
    cases = []
    # If all cases share one 16-bit dtype, they do not name it, so that --dtype can replace it.
    dtypes = sorted({entry.dtype for entry in entries})
    stated = any(entry.dtype in entry.out_dtypes.values() for entry in entries)
    pinned = len(dtypes) > 1 or dtypes == ["fp32"] or stated
    for entry in entries:
        name, number = entry.modules[0], 1
        while name in names:
            number += 1
            name = f"{entry.modules[0]}#{number}"
        names.add(name)
        cases.append(_case(name, entry, pinned, partial))
    places = sorted({entry.place for entry in entries})
    spec = {"format": FORMAT, **keys, "dtypes": dtypes, "places": places, "cases": cases}
    style: dict[str, Any] = {"sort_keys": False, "default_flow_style": None, "allow_unicode": True}
    return str(yaml.dump(spec, Dumper=_Dumper, width=100, **style))


def _case(name: str, entry: Entry, pinned: bool, partial: bool) -> dict[str, Any]:
    captured = {"calls": entry.calls, "modules": list(map(_Text, entry.modules))}
    captured |= {"witness": False} if entry.expression else {}
    captured |= {"partial": True} if partial else {}
    cotangents = {key: x and _Line(x) for key, x in entry.cotangents.items() if entry.gradients}
    first = cotangents.pop(OUT) if list(cotangents) == [OUT] else None
    outputs = {output_label(key): dtype for key, dtype in entry.out_dtypes.items()}
    case = {
        "name": _Text(name),
        "captured": captured | ({"statistics": entry.statistics} if entry.statistics else {}),
        "dtypes": [entry.dtype] if pinned else None,
        "out_dtype": outputs.get(OUT) if list(outputs) == [OUT] else outputs or None,
        "inputs": {key: _Line(x) for key, x in entry.inputs.items()},
        "attrs": _Line(entry.attrs) or None,
        "cotangent": first,
        "cotangents": {output_label(key): x for key, x in cotangents.items()} or None,
        "gradients": [key for key in entry.inputs if key in entry.gradients],
    }
    return {key: value for key, value in case.items() if value is not None}
