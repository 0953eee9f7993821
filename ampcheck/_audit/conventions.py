"""Says so when a kernel lacks an attribute, or reads one as another library does."""

import dataclasses

from ampcheck._audit.calls import Replies
from ampcheck._audit.plan import Check
from ampcheck._judge.judge import Judge
from ampcheck._results import Finding, Reason, Status, Verdict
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
            name: each.plus(Finding.of(Reason.ADVICE, note)) if each.status is Status.FAIL else each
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
    if verdict.reason is not Reason.EXCEPTION:
        return verdict
    facts, later = verdict.ranked[0].facts, check.case.op.later_attrs(check.case.attrs)
    kind, message = facts["exception"], facts["message"]
    for name, value in later.items():
        is_named = isinstance(value, str) and ("bool" in message or f"'{value}'" in message)
        if kind == "TypeError" and f"keyword argument '{name}'" in message:
            detail = f"The kernel has no parameter `{name}`, so the cases that set it did not run."
        elif kind.endswith(("TypeError", "ValueError")) and is_named:
            detail = f'The kernel does not take {name}="{value}", so those cases did not run.'
        else:
            continue
        return Verdict.of(Reason.REFUSED_ATTRIBUTE, detail)
    if not (later or check.case.op.has_recipes):
        return verdict
    if kind == "NotImplementedError":
        return Verdict.of(Reason.REFUSED_ATTRIBUTE if later else Reason.REFUSED_INPUT, **facts)
    given = ", ".join(f"{name}={value!r}" for name, value in later.items())
    how = f"This case sets {given}. To decline it" if later else "To decline such a case"
    return verdict.plus(Finding.of(Reason.ADVICE, f"({how}, raise NotImplementedError.)"))
