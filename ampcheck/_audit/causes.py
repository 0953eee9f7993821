"""Notes that name the cause of a finding: a library's flag, or another library's convention."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ampcheck._audit.calls import Replies, run_kernel
from ampcheck._audit.plan import Check, Target
from ampcheck._audit.state import verdicts_on_calls
from ampcheck._formats import same_bits
from ampcheck._judge.judge import Judge
from ampcheck._results import Finding, Reason, Status, Verdict
from ampcheck._tensors import OUT
from ampcheck._worker.messages import Answer


def flag_notes(
    check: Check, judge: Judge, target: Target, replies: Replies, verdicts: Mapping[str, Verdict]
) -> Iterator[tuple[str, Finding]]:
    """For each of these tensors, the flags without which it gets a better verdict."""
    answers = {
        name: reply
        for name in verdicts
        if isinstance(reply := replies[name], Answer) and name in reply.tensors
    }
    flags = {name: words for each in answers.values() for name, words in each.flags.items()}
    for flag, (what, remedy) in flags.items():
        again = run_kernel(check, judge.reference, target, without=flag)
        changed = [
            name
            for name, first in answers.items()
            if isinstance(reply := again[name], Answer)
            and not same_bits(first.tensors[name], reply.tensors.get(name))
        ]
        without = verdicts_on_calls(judge, check.case, [again])[0] if changed else {}
        for name in changed:
            status = without[name].status
            if without[name].measured and status.severity < verdicts[name].status.severity:
                yield name, Finding.of(Reason.LIBRARY_FLAG, flag=what, remedy=remedy, to=status)


def convention_notes(
    check: Check, judge: Judge, replies: Replies, verdicts: Mapping[str, Verdict]
) -> list[tuple[str, Finding]]:
    """The op's note for each failed tensor, if the output fits its attributes read otherwise."""
    mistaken_for, reply = check.case.op.mistaken_for, replies.get(OUT)
    failed = [name for name, verdict in verdicts.items() if verdict.status is Status.FAIL]
    if not (mistaken_for and (check.kernel or check.kernel_grad) and OUT in failed):
        return []
    other = mistaken_for(check.case.attrs)
    if not (other and isinstance(reply, Answer) and OUT in reply.tensors):
        return []
    attrs, note = other
    asked, instead = (
        replace(judge, reference=each).verdicts([{OUT: reply.tensors[OUT]}])[0][OUT].status
        for each in (judge.reference, judge.reference.but(attrs=attrs))
    )
    is_explained = asked is Status.FAIL and instead in (Status.PASS, Status.WARN)
    return [(name, Finding.of(Reason.ADVICE, note)) for name in failed if is_explained]
