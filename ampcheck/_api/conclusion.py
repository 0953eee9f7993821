"""Turns a run into what a test expects: rows, a warning or an AssertionError.

Every public function that judges ends in `return conclude(run, strict)`, which also puts it under
pytest's `--ampcheck-*` options. For those, each row needs an id of its own that is the same in
every run, and a `Setup` whose digest changes with the example's shapes. The run's one `Call`, if
it has one, says which options narrow the check.
"""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

from ampcheck._api.types import AuditError, AuditWarning, Row
from ampcheck._gate.outcome import outcome_of
from ampcheck._gate.record import Baseline
from ampcheck._gate.review import review
from ampcheck._reports.faults import faults_of
from ampcheck._reports.findings import as_text
from ampcheck._results import Reason, Run
from ampcheck._results.calls import Call
from ampcheck._results.file import as_row
from ampcheck._results.review import Review
from ampcheck._results.wording import worded
from ampcheck._tensors import is_gradient

_DOUBTS = {Reason.ONE_COTANGENT, Reason.NO_TRITON_KERNEL, Reason.CONFIGURATION_SKIPPED}
_MOST_UNJUDGED, _MOST_OF_A_GRADIENT = 0.25, 0.9  # at a mask's -inf there is no gradient to judge

# It hears each call, and says whether it will judge the call's findings itself.
Listener = Callable[[Run, Call], bool]
_LISTENERS: list[Listener] = []


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _LISTENERS.append(listener)
    try:
        yield
    finally:
        _LISTENERS.remove(listener)


def conclude(
    run: Run,
    strict: bool,
    baseline: Baseline | None = None,
    backends: Sequence[str] = (),
    places: Sequence[str] = (),
) -> list[Row]:
    """The rows of a green run, with a warning for whatever makes it less than a full pass."""
    __tracebackhide__ = True
    found = review(run, baseline, strict)
    outcome = outcome_of(found, backends, places)
    is_gated = _is_gated(found, strict, _lack(run, backends, places))
    rows = [cast(Row, as_row(result)) for result in run.results]
    if outcome.code and not is_gated:
        parts = [as_text(found), outcome.message]  # a failure comes first, if there is one
        message = "\n".join(filter(None, parts if found.red else parts[::-1]))
        raised = (x.raised for each in faults_of(found) for x in each.worst.verdict.findings)
        error = AuditError(message, rows)
        error.__cause__ = next(filter(None, raised), None)
        raise error
    doubts = [] if is_gated else [as_text(found, with_expected=False)]
    measured = [result.verdict for result in run.results if result.verdict.measured]
    findings = (each for verdict in measured for each in verdict.findings)
    doubts += dict.fromkeys(worded(each) for each in findings if each.reason in _DOUBTS)
    doubts += _largely_unjudged(run)
    if any(doubts):
        warnings.warn("\n".join(filter(None, doubts)), AuditWarning, stacklevel=3)
    return rows


def _is_gated(found: Review, strict: bool, lack: str | None) -> bool:
    """Tells the listener, if there is one. A call with a baseline of its own must satisfy that."""
    if not _LISTENERS:
        return False
    call = next(iter(found.run.calls.values()), Call())
    excused = tuple(row.id for row in found.run.results if found.excuses(row.id))
    call = replace(call, options=replace(call.options, strict=strict), expected=excused, lack=lack)
    return _LISTENERS[-1](found.run, call) and not (lack or found.has_baseline)


def _lack(run: Run, backends: Sequence[str], places: Sequence[str]) -> str | None:
    """Why the run would not be green even if all its findings were known."""
    verdicts = [result.verdict for result in run.results]
    has_only_raised = any(x.is_finding for x in verdicts) and not any(x.measured for x in verdicts)
    outcome = outcome_of(Review(run), backends, places)
    return outcome.message if outcome.code and not has_only_raised else None


def _largely_unjudged(run: Run) -> Iterator[str]:
    unjudged, sizes = Counter[tuple[str, float]](), Counter[tuple[str, float]]()
    for result in run.results:
        name = f"{result.tensor} of {result.op} in {result.dtype}"
        key = name, _MOST_OF_A_GRADIENT if is_gradient(result.tensor) else _MOST_UNJUDGED
        unjudged[key] += result.verdict.unjudged or 0
        sizes[key] += (result.verdict.unjudged or 0) + (result.verdict.judged or 0)
    for (name, most), size in sizes.items():
        if (share := unjudged[name, most] / (size or 1)) > most:
            yield (
                f"{name}: {share:.0%} of its elements were not judged. Their right value is not "
                "known, as where even float64 overflows or a masked row puts NaN in a gradient."
            )
