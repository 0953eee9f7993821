"""Names the library's setting that causes a finding, by running the kernel again without it."""

from ampcheck._audit.calls import Replies, run_kernel
from ampcheck._audit.plan import Check, Target
from ampcheck._audit.state import verdicts_on_series
from ampcheck._audit.tunings import with_each_tuning
from ampcheck._formats import same_bits
from ampcheck._judge.judge import Judge
from ampcheck._results import Finding, Reason, Verdict
from ampcheck._worker.messages import Answer


def with_shortcuts_named(
    check: Check, judge: Judge, target: Target, replies: Replies, found: dict[str, Verdict]
) -> dict[str, Verdict]:
    # A kernel that varies could get a better verdict by luck.
    answers = {
        name: reply
        for name, reply in replies.items()
        if isinstance(reply, Answer) and name in reply.tensors
        if found[name].is_finding and not found[name].varies
    }
    notes = {name: note for each in answers.values() for name, note in each.shortcuts.items()}
    for shortcut, (flag, remedy) in notes.items():
        again = run_kernel(check, judge.reference, target, without=shortcut)
        changed = [
            name
            for name, first in answers.items()
            if isinstance(reply := again[name], Answer)
            and not same_bits(first.tensors[name], reply.tensors.get(name))
        ]
        if not changed:
            continue
        (usual,) = verdicts_on_series(judge, check.case, [again])
        verdicts = with_each_tuning(judge, check.case, again, usual)
        found = found | {
            name: found[name].plus(
                Finding.of(Reason.LIBRARY_FLAG, flag=flag, remedy=remedy, to=verdicts[name].status)
            )
            for name in changed
            if verdicts[name].measured
            and verdicts[name].status.severity < found[name].status.severity
        }
    return found
