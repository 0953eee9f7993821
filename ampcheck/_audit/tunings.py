"""Judges a kernel under each choice of autotune configurations. Any of them may win somewhere."""

from dataclasses import replace

from ampcheck._audit.calls import Replies
from ampcheck._audit.verdicts import verdicts_on
from ampcheck._formats import same_bits
from ampcheck._judge.judge import Judge
from ampcheck._results import Finding, Reason, Status, Verdict
from ampcheck._spec.cases import Case
from ampcheck._worker.messages import Answer


def with_each_tuning(
    judge: Judge, case: Case, replies: Replies, verdicts: dict[str, Verdict]
) -> dict[str, Verdict]:
    """`verdicts` are those under the usual choice. For each tensor, the worst counts."""
    answers = {name: x for name, x in replies.items() if isinstance(x, Answer) and x.tuned}
    if not answers:
        return verdicts
    judged: dict[int, dict[str, Verdict]] = {}
    for number in range(max(len(x.tunings) for x in answers.values())):
        own = {name: x.tuned.get(number, x) for name, x in answers.items()}
        if not all(_is_same(own[name], x, name) for name, x in answers.items()):
            judged[number] = verdicts_on(judge, case, [own])[0]
    found = dict(verdicts)
    for name, answer in answers.items():
        each = [verdicts[name]] * len(answer.tunings)
        for number in judged.keys() & answer.tuned.keys():
            each[number] = judged[number][name]
        found[name] = _worst(dict(zip(answer.tunings, each, strict=True)))
    return found


def _is_same(other: Answer | Verdict, usual: Answer, name: str) -> bool:
    if isinstance(other, Verdict) or name not in usual.tensors:
        return False
    is_alike = _problems(other) == _problems(usual)
    return is_alike and same_bits(usual.tensors[name], other.tensors.get(name))


def _problems(answer: Answer) -> list[Finding]:
    return [each for each in answer.findings if each.reason.is_problem]


def _worst(by_tuning: dict[str, Verdict]) -> Verdict:
    usual, *_ = by_tuning.values()
    tuning, worst = max(by_tuning.items(), key=lambda each: each[1].status.severity)
    alike = sum(each.status is worst.status for each in by_tuning.values())
    if worst.status is not Status.PASS and alike < len(by_tuning):
        share = {"alike": alike, "all": len(by_tuning), "configuration": tuning}
        worst = worst.plus(Finding(Reason.SOME_CONFIGURATIONS, share))
    if left_out := [words for words, each in by_tuning.items() if each.status is Status.SKIPPED]:
        skipped = Finding.of(Reason.CONFIGURATION_SKIPPED, configurations="; ".join(left_out))
        worst = worst.plus(skipped)
    return replace(worst, deterministic=usual.deterministic)
