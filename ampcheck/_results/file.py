"""Results as JSON: written, read back and merged."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from ampcheck._errors import InputError
from ampcheck._results import Finding, Reason, Result, Run, Status, Verdict
from ampcheck._results.calls import Ending
from ampcheck._results.findings import Element, Span
from ampcheck._results.wording import WITH_CAUSE, as_cause, cause_of, without_advice, worded

FORMAT = 1
_TRAILER = ("coverage", "length", "kernel", "source", "command")
_FIGURES = [
    f.name for f in dataclasses.fields(Verdict) if f.name not in ("findings", "elements", "work")
]
_OF_A_VERDICT = ("status", "reason", "detail", *_FIGURES, "worst", "next_worst", "caveats")
_IF_ANY = ("behind", "interpreted", "quantization_error", "picture", "logic")
_adapter = functools.cache(TypeAdapter)  # slow to make, and pytest reads a run for each test


class _StoredFinding(BaseModel):
    reason: str
    status: Status | None
    detail: str
    cause: str | None = None
    facts: dict[str, Any] = {}
    region: tuple[Span, ...] = ()


class _StoredRow(BaseModel):
    """The keys of a row that a verdict derives."""

    status: Status
    reason: str | None = None
    detail: str | None = None
    worst: Element | None = None
    next_worst: tuple[Element, ...] = ()
    caveats: tuple[str, ...] = ()
    behind: tuple[str, ...] = ()
    findings: list[_StoredFinding] | None = None

    def into(self, figures: Verdict) -> Verdict:
        findings = [
            Finding(Reason.of(x.reason, x.status), x.facts, x.region, x.detail, x.cause)
            for x in self.findings or ()
        ]
        listed = Verdict(tuple(findings))
        if (listed.status, listed.reason) != (self.status, self.reason):
            findings = self._unlisted()
        elements = (self.worst, *self.next_worst) if self.worst else ()
        return dataclasses.replace(figures, findings=tuple(findings), elements=elements)

    def _unlisted(self) -> list[Finding]:
        """The findings of a row from before rows listed them. It has one text for them all."""
        reason, said = Reason.of(self.reason or "", self.status), self.detail or ""
        if self.status is Status.ERROR:
            words = without_advice(re.sub(r"^.*?:\d+: (?=\w+:)", "", said))
        else:
            words = re.split(r"(?<=\.) ", said)[0]
        cause = as_cause(reason, words) if said and reason in WITH_CAUSE else None
        statuses = {str(each): each.status for each in Reason}
        others = [Reason.of(code, statuses.get(code, Status.FAIL)) for code in self.behind]
        others += [Reason.of(code, Status.PASS) for code in self.caveats if code != reason]
        return [Finding(reason, said=said, cause=cause), *(Finding(x, said="") for x in others)]


def as_row(result: Result) -> dict[str, Any]:
    fields = dict(vars(result))
    trailer, verdict = {name: fields.pop(name) for name in _TRAILER}, fields.pop("verdict")
    optional = ("captured", "required", "setup", "inputs", "call")
    trailer |= {name: plain(each) for name in optional if (each := fields.pop(name))}
    fields = {name: x for name, x in fields.items() if x is not None}
    own = {name: plain(getattr(verdict, name)) for name in (*_OF_A_VERDICT, "behind")}
    own["findings"] = list(map(_as_stored, verdict.ranked))
    own = {name: x for name, x in own.items() if name not in _IF_ANY or x not in (None, [])}
    return {"id": result.id, **fields, **own, **trailer}


def _as_stored(finding: Finding) -> dict[str, Any]:
    reason = finding.reason
    head = {"reason": reason, "status": reason.status, "detail": worded(finding)}
    rest = {"cause": cause_of(finding), "facts": dict(finding.facts), "region": finding.region}
    return {key: plain(x) for key, x in (head | rest).items() if x or key in head}


def to_json(run: Run) -> str:
    """One result to a line, which keeps a large file small and fit for grep."""
    head: dict[str, Any] = {"format": FORMAT, "complete": run.complete, "all_cases": run.all_cases}
    head |= {"count": len(run.results), "scopes": run.scopes}
    head |= {"shards": run.shards} if run.shards else {}
    head |= {"environment": run.environment}
    head |= {"calls": run.calls, "tests": run.tests} if run.calls or run.tests else {}
    lines = [f'"{key}": {dumps(value)}' for key, value in head.items()]
    rows = ",\n".join(dumps(as_row(result)) for result in run.results)
    return "{" + ",\n".join([*lines, f'"results": [\n{rows}\n]']) + "}\n"


def dumps(value: Any) -> str:
    return json.dumps(plain(value, strict=True), allow_nan=False, default=str)


def plain(value: Any, strict: bool = False) -> Any:
    """As dicts and lists. JSON has no NaN or inf, so if `strict` they become strings."""
    value = str(value) if isinstance(value, Reason) else value
    value = vars(value) if dataclasses.is_dataclass(value) else value
    if isinstance(value, dict):
        return {key: plain(each, strict) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each, strict) for each in value]
    return str(value) if strict and isinstance(value, float) and not math.isfinite(value) else value


def results_from(rows: list[dict[str, Any]]) -> list[Result]:
    """The results that these rows hold. A row is flat: it has the verdict's keys beside its own."""
    nested = [row | {"verdict": {key: row[key] for key in _FIGURES if key in row}} for row in rows]
    # Under the file's own key, so that an error says where it is.
    stored = _adapter(dict[str, list[_StoredRow]]).validate_python({"results": rows})
    results = _adapter(dict[str, list[Result]]).validate_python({"results": nested})
    return [
        dataclasses.replace(result, verdict=row.into(result.verdict))
        for result, row in zip(results["results"], stored["results"], strict=True)
    ]


def read_run(path: Path) -> Run:
    try:
        return from_json(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def from_json(text: str | bytes, path: str) -> Run:
    """`path` is what an error calls it."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is cut off, or is not JSON: {error}") from None
    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT and "environment" in document:
        raise InputError(f"{path} has format {version}, newer than {FORMAT}. Upgrade ampcheck.")
    rows = document.get("results") if version == FORMAT else None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{path} is not an ampcheck results file. `--json FILE` writes one.")
    if "complete" not in document:
        raise InputError(f"{path} is damaged: it does not say whether it is `complete`")
    try:
        run: Run = _adapter(Run).validate_python(document | {"results": results_from(rows)})
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"] if part != "verdict")
        raise InputError(f"{path} is damaged at {where}: {first['msg']}") from None
    others, count = run.environment.get("merged_with", []), document.get("count")
    if not isinstance(others, list) or not all(isinstance(each, dict) for each in others):
        raise InputError(f"{path} is damaged at environment.merged_with")
    if unlisted := {result.call for result in run.results} - {None, *run.calls}:
        raise InputError(f"{path} is damaged at calls: it lacks {unlisted.pop()}")
    has_all = not isinstance(count, int) or len({result.id for result in run.results}) >= count
    return run if has_all else dataclasses.replace(run, complete=False)


def _endings(runs: Sequence[Run]) -> dict[str, Ending]:
    """A test that one machine skips, another may finish."""
    pairs = (pair for run in runs for pair in run.tests.items())
    return dict(sorted(pairs, key=lambda pair: list(Ending).index(pair[1]), reverse=True))


def merged(runs: Sequence[Run]) -> Run:
    """Of two results with one id the worse stands, and any result stands before `skipped`."""
    chosen: dict[str, Result] = {}
    for result in (result for run in runs for result in run.results):
        rival = chosen.setdefault(result.id, result)
        if result.verdict.badness > rival.verdict.badness:
            chosen[result.id] = result
    first, *rest = (run.environment for run in runs)
    others = [part for each in rest for part in (each, *each.get("merged_with", []))]
    return Run(
        first | {"merged_with": [*first.get("merged_with", []), *others]} if others else first,
        list(chosen.values()),
        complete=all(run.complete for run in runs),
        all_cases=all(run.all_cases for run in runs),
        shards=tuple(dict.fromkeys(shard for run in runs for shard in run.shards)),
        scopes=tuple(dict.fromkeys(scope for run in runs for scope in run.scopes)),
        calls={name: call for run in runs for name, call in run.calls.items()},
        tests=_endings(runs),
    )
