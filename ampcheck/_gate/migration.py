"""Turns a baseline of an earlier format into today's record, once, as it is loaded.

An entry lists under `unknown` what the release that wrote it did not record, so that an unchanged
kernel stays green. The gate knows only that key, and no format.
"""

from collections.abc import Iterator

from ampcheck._errors import DEVICE_FAULT, shortened
from ampcheck._gate.record import FORMAT, Baseline, Entry, Measured
from ampcheck._results import Reason, Status
from ampcheck._results.wording import LONGEST_CAUSE, WITH_CAUSE, without_advice
from ampcheck._tensors import is_gradient

# Up to format 3, each of these hid those after it, and ended the checks of state.
_MEMORY = [Reason.READ_OUTSIDE, Reason.WROTE_OUTSIDE, Reason.WRONG_DEVICE, Reason.INPUT_MODIFIED]
_STATE = [Reason.OUTPUT_OVERWRITTEN, Reason.UNREPEATABLE, Reason.FROZEN_INPUT]


def migrated(baseline: Baseline) -> Baseline:
    if baseline.format == FORMAT:
        return baseline
    findings = {}
    for key, entry in baseline.findings.items():
        check = baseline.checks.get(key.rpartition("/")[0])
        unknown = map(str, [*_hidden(key, entry, check), *(() if check else _unrecorded(entry))])
        cause = entry.cause and shortened(without_advice(entry.cause), LONGEST_CAUSE)
        findings[key] = entry.model_copy(update={"cause": cause, "unknown": tuple(unknown)})
    # Format 1 measured element by element only.
    unpooled = baseline.measured if baseline.format == 1 else baseline.unpooled
    return baseline.model_copy(
        update={"format": FORMAT, "findings": findings, "unpooled": unpooled}
    )


def _hidden(key: str, entry: Entry, check: Measured | None) -> Iterator[Reason]:
    """The reasons that a row could have up to format 3, without saying so."""
    *_, backend, _, _, tensor = key.split("/")
    if entry.reason == Reason.EXCEPTION and DEVICE_FAULT.search(entry.cause or ""):
        yield Reason.DEVICE_FAULT
    if entry.status not in (Status.WARN, Status.FAIL):
        return
    if backend == "triton" and Reason.RACE not in (entry.reason, *entry.behind):
        yield Reason.RACE
    has_one_output = check and sum(not is_gradient(name) for name in check.tensors) == 1
    if is_gradient(tensor) and not has_one_output:
        yield Reason.DETACHED_OUTPUT
    if entry.reason in _MEMORY:
        yield from _MEMORY[_MEMORY.index(Reason(entry.reason)) + 1 :] + _STATE


def _unrecorded(entry: Entry) -> Iterator[str]:
    """Formats 1 and 2 have no `checks`, no `cause` and no `behind`."""
    if entry.reason not in WITH_CAUSE or entry.cause:
        return
    yield "cause"
    if entry.reason == Reason.WRONG_DTYPE:  # its values were not judged, so a warning is no news
        yield from ("figures", Reason.STEPWISE)
    elif entry.status is Status.FAIL:  # its figures will tell
        yield Reason.OVER_BUDGET
