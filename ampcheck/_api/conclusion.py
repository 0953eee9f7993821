"""Turns a run into what a test expects: rows, a warning or an AssertionError.

Every public function that judges ends in `return conclude(run, strict)`, which also puts it under
pytest's `--ampcheck-*` options. For those, each row needs an id of its own that is the same in
every run, and a `Setup` whose digest changes with the example's shapes.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import cast

from ampcheck._api.types import AuditError, AuditWarning, Row
from ampcheck._gate.outcome import outcome_of
from ampcheck._gate.record import Baseline
from ampcheck._gate.review import review
from ampcheck._reports.faults import faults_of
from ampcheck._reports.findings import as_text
from ampcheck._results import Reason, Run
from ampcheck._results.file import as_row
from ampcheck._results.wording import worded
from ampcheck._tensors import is_gradient

_DOUBTS = {Reason.ONE_COTANGENT, Reason.NO_TRITON_KERNEL, Reason.CONFIGURATION_SKIPPED}
_MOST_UNJUDGED, _MOST_OF_A_GRADIENT = 0.25, 0.9  # at a mask's -inf there is no gradient to judge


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
    rows = [cast(Row, as_row(result)) for result in run.results]
    if outcome.code:
        parts = [as_text(found), outcome.message]  # a failure comes first, if there is one
        message = "\n".join(filter(None, parts if found.red else parts[::-1]))
        raised = (x.raised for each in faults_of(found) for x in each.worst.verdict.findings)
        error = AuditError(message, rows)
        error.__cause__ = next(filter(None, raised), None)
        raise error
    doubts = [as_text(found, with_expected=False)]
    measured = [result.verdict for result in run.results if result.verdict.measured]
    findings = (each for verdict in measured for each in verdict.findings)
    doubts += dict.fromkeys(worded(each) for each in findings if each.reason in _DOUBTS)
    doubts += _largely_unjudged(run)
    if any(doubts):
        warnings.warn("\n".join(filter(None, doubts)), AuditWarning, stacklevel=3)
    return rows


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
