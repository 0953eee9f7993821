"""A baseline as YAML: read and written."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ampcheck._audit.selection import Selection
from ampcheck._errors import InputError
from ampcheck._gate.migration import migrated
from ampcheck._gate.record import FORMAT, SECTIONS, Baseline, Entry
from ampcheck._results import Result
from ampcheck._results.calls import test_of, within
from ampcheck._spec import limits
from ampcheck._spec.document import Document
from ampcheck._spec.scalars import number
from ampcheck._spec.schema import Model

_ROOM = 16  # it has a line for each check, of many specs
_HEADER = """\
# Known findings. `ampcheck report --update-baseline` rewrites this file and keeps each `note`.
# `error`: the share of the tight budget used. `outside`, `unbounded`: elements beyond it, or NaN.
"""
_CUT_OFF = "the baseline is cut off. Restore it, or delete it and run --update-baseline."


def _two_digits(value: float | None) -> float | None:
    """So that the last bits of an error make no diff."""
    return None if value is None else float(f"{value:.2g}")


def entry_for(result: Result, note: str | None) -> Entry:
    verdict = result.verdict
    return Entry.model_construct(
        status=verdict.status,
        reason=verdict.reason,
        cause=verdict.cause,
        behind=verdict.behind,
        needs=verdict.needs,
        noise=_two_digits(verdict.noise),
        error=_two_digits(verdict.finite_budget_used),
        max_abs=_two_digits(verdict.max_abs) if verdict.varies else None,
        unbounded=verdict.unbounded or None,
        outside=verdict.outside,
        varies=bool(verdict.varies),
        spec=result.spec_file,
        note=note,
    )


def read_baseline(path: Path) -> Baseline:
    if not path.exists():
        raise InputError(f"{path} does not exist. --update-baseline writes it.")
    document = Document(path, _ROOM)
    version = number(document.data.get("format")) if isinstance(document.data, dict) else None
    if isinstance(version, int) and version > FORMAT:
        newer = f"format {version} is newer than {FORMAT}. Upgrade ampcheck."
        raise document.error(["format"], newer)
    if version not in range(1, FORMAT + 1) or "findings" not in document.data:
        raise document.error([], "this is not an ampcheck baseline")
    baseline = document.validated(Baseline)
    for key in baseline.findings:
        if key.count("/") < 5:
            raise document.error(["findings", key], "an id is op/case/backend/place/dtype/tensor")
    for key in baseline.checks:
        if key.count("/") < 4:
            raise document.error(["checks", key], "a check is op/case/backend/place/dtype")
    # What formats 1 and 2 lose by a cut after this key only makes the gate stricter.
    if ("end" if baseline.format > 2 else "unsupported") not in document.data:
        raise document.error([[*document.data][-1]], _CUT_OFF)
    for name in baseline.calls:
        if name not in baseline.calls_of(test_of(name)):
            raise document.error(["calls", name], "a test's calls are numbered without a gap")
    return _by_call(_with_comments_as_notes(migrated(baseline), document))


def _by_call(flat: Baseline) -> Baseline:
    """With each call's lines under that call, where the gate of specs does not see them."""
    parts = {call: {name: dict[str, Any]() for name in SECTIONS} for call in (None, *flat.calls)}
    for name in SECTIONS:
        for key, value in getattr(flat, name).items():
            starts = (key[: found.start()] for found in re.finditer("::", key))
            call = max(filter(flat.calls.__contains__, starts), key=len, default=None)
            parts[call][name][key.removeprefix(within(call, "")) if call else key] = value
    calls = {call: each.model_copy(update=parts[call]) for call, each in flat.calls.items()}
    return flat.model_copy(update={**parts[None], "calls": calls})


def _flat(baseline: Baseline) -> Baseline:
    sections = {name: dict(getattr(baseline, name)) for name in SECTIONS}
    for call, each in baseline.calls.items():
        for name in SECTIONS:
            sections[name] |= {within(call, key): x for key, x in getattr(each, name).items()}
    empty: dict[str, Any] = {name: {} for name in SECTIONS}
    calls = {call: each.model_copy(update=empty) for call, each in baseline.calls.items()}
    return baseline.model_copy(update={**sections, "calls": calls})


def baseline_to_update(path: Path) -> Baseline | None:
    """An update may start from nothing."""
    return read_baseline(path) if path.is_file() and path.stat().st_size else None


def as_recorded(selection: Selection, baseline: Baseline | None) -> Selection:
    """With the threads of the baseline's run, since findings depend on them."""
    if baseline is None or baseline.threads == "auto" or selection.threads is not None:
        return selection
    return dataclasses.replace(selection, threads=int(baseline.threads))


def _comments(path: Path) -> Iterator[tuple[int, int | None, str]]:
    """(line, its column if it has the line to itself, text) of each comment but our own."""
    text = yaml.reader.Reader(path.read_bytes()).prefix(_ROOM * limits.FILE_BYTES).rstrip("\0")
    if text.count("#") == _HEADER.count("#") and _HEADER.splitlines()[0] in text:
        return  # the scanner is slow
    end, last = 0, text.rfind("#")
    for token in yaml.scan(text):
        assert token.start_mark  # the scanner gives every token both marks
        assert token.end_mark
        for found in re.compile(r"#+ *([^\r\n]*)").finditer(text, end, token.start_mark.index):
            before = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
            if found[0] not in _HEADER.splitlines() and found[1]:
                column = None if before.strip() else len(before)
                yield text.count("\n", 0, found.start()) + 1, column, found[1].strip()
        end = max(end, token.end_mark.index)
        if end > last:
            return


def _with_comments_as_notes(baseline: Baseline, document: Document) -> Baseline:
    """People annotate YAML with comments, and a rewrite must not lose them."""
    starts = {key: document.line(["findings", key]) for key in baseline.findings}
    first = document.line(["findings"])
    later = (document.line([key]) for key in document.data)
    last = min((line for line in later if line > first), default=math.inf)
    notes = {None: baseline.note} | {key: each.note for key, each in baseline.findings.items()}
    for line, column, text in _comments(document.path):
        above = [key for key, start in starts.items() if start <= line][-1:]
        below = [key for key, start in starts.items() if start > line][:1]
        # A comment on a line of its own introduces the next entry, unless it is indented into one.
        owners = below + above if column is not None and column <= 2 else above + below
        owner = owners[0] if owners and first < line < last else None
        notes[owner] = " ".join(filter(None, [notes[owner], text]))
    findings = {
        key: e.model_copy(update={"note": notes[key]}) for key, e in baseline.findings.items()
    }
    return baseline.model_copy(update={"findings": findings, "note": notes[None]})


def to_yaml(baseline: Baseline) -> str:
    """One line to an entry, sorted, so that a diff shows just what changed."""
    lines = []
    for name, value in _flat(baseline):
        if isinstance(value, dict) and (value or name in SECTIONS):
            lines += [f"{name}:", *(f"  {_flow(k)}: {_flow(value[k])}" for k in sorted(value))]
        elif isinstance(value, list) and value:
            lines += [f"{name}:", *(f"  - {_flow(each)}" for each in value)]
        elif value or name in ("seed", "end"):
            lines.append(f"{name}: {_flow(value)}")
    return _HEADER + "\n".join(lines) + "\n"


def _flow(value: Any) -> str:
    """YAML on one line. An entry leaves out its defaults."""
    if isinstance(value, Model):
        fields = type(value).model_fields
        pairs = (f"{name}: {_flow(x)}" for name, x in value if x != fields[name].default)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_flow(key)}: {_flow(x)}' for key, x in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, float):
        return ".inf" if math.isinf(value) else f"{value:.10g}"
    is_word = re.fullmatch(r"[a-z][\w./]*(:\w+)?", str(value), re.ASCII) and value != "null"
    return str(value) if is_word else json.dumps(value, ensure_ascii=False)
