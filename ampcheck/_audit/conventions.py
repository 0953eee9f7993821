"""Says so when a kernel lacks an attribute, or reads one as another library does."""

import dataclasses
import re

from ampcheck._audit.calls import Replies
from ampcheck._audit.plan import Check
from ampcheck._judge.judge import Judge
from ampcheck._results import Status, Verdict
from ampcheck._spec.find import is_bundled
from ampcheck._tensors import OUT
from ampcheck._worker.messages import Answer


def with_conventions(
    check: Check, judge: Judge, replies: Replies, verdicts: dict[str, Verdict]
) -> dict[str, Verdict]:
    if not (check.kernel or check.kernel_grad):
        return verdicts
    if note := _other_reading(check, judge, replies, verdicts):
        return {
            name: each.noting(note) if each.status is Status.FAIL else each
            for name, each in verdicts.items()
        }
    if not is_bundled(check.spec.path.resolve()):  # in their own spec, users ask for each case
        return verdicts
    return {name: _unless_refused(check, each) for name, each in verdicts.items()}


def _other_reading(
    check: Check, judge: Judge, replies: Replies, verdicts: dict[str, Verdict]
) -> str | None:
    """The op's note, if the failed output is right for its other reading of the attributes."""
    mistaken_for, reply = check.case.op.mistaken_for, replies.get(OUT)
    if not (mistaken_for and isinstance(reply, Answer) and OUT in reply.tensors):
        return None
    if verdicts[OUT].status is not Status.FAIL or not (other := mistaken_for(check.case.attrs)):
        return None
    attrs, note = other
    judges = (judge.reference, judge.reference.but(attrs=attrs))
    asked, instead = (
        dataclasses.replace(judge, reference=each).verdicts([{OUT: reply.tensors[OUT]}])[0][OUT]
        for each in judges
    )
    is_explained = asked.status is Status.FAIL and instead.status in (Status.PASS, Status.WARN)
    return note if is_explained else None


def _unless_refused(check: Check, verdict: Verdict) -> Verdict:
    """A kernel need not have what an op gained later, as long as it does not guess."""
    if verdict.reason != "exception":
        return verdict
    said, later = verdict.detail or "", check.case.op.later_attrs(check.case.attrs)
    for name, value in later.items():
        if re.search(rf"TypeError: .*keyword argument '{name}'", said):
            detail = f"The kernel has no parameter `{name}`, so the cases that set it did not run."
        elif isinstance(value, str) and re.search(rf"(Type|Value)Error: .*(bool|'{value}')", said):
            detail = f'The kernel does not take {name}="{value}", so those cases did not run.'
        else:
            continue
        return Verdict(Status.UNSUPPORTED, "refused_attribute", detail)
    if not (later or check.case.op.has_recipes):
        return verdict
    if "NotImplementedError" in said:
        return Verdict(Status.UNSUPPORTED, "refused_attribute" if later else "refused_input", said)
    if not later:
        return verdict.noting("(To decline such a case, raise NotImplementedError.)")
    given = ", ".join(f"{name}={value!r}" for name, value in later.items())
    return verdict.noting(f"(This case sets {given}. To decline it, raise NotImplementedError.)")
