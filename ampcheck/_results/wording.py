"""Findings in words: "1.5% too large throughout", "rows 32 to 47 of head 1".

Besides the blanks of its reason's sentence, any finding may have these facts:

    exception, message, source    what was raised, and the `file:line` of the user's code
    gain                          the error is one factor throughout
    noise, most_noise             the noise, against a tolerance
    noise, twin_noise             the noise, against a sound twin's
    count, judged                 how many elements are wrong, and of how many
    hint                          what to do about it
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ampcheck._errors import printable, shortened
from ampcheck._results.findings import Element, Finding, Span
from ampcheck._results.reasons import Reason, Status

# By how another call differs: what to say if it is the worse one, and if it is the better one.
_OTHER_CALLS = {
    "repeated": (
        "This is a repeated call. The first one gave `{}`.",
        "A repeated call gave `{}`.",
    ),
    "interleaved": (
        "Another forward pass ran before this backward. Without it, the verdict is `{}`.",
        "A repeated call gave `{}`.",
    ),
    "with_gradients": (
        "This is the forward pass with gradients. Without them, the verdict is `{}`.",
        "This is the forward pass without gradients. With them, the verdict is `{}`.",
    ),
    "frozen": (
        "Here another input requires no gradient. If all do, the verdict is `{}`.",
        "If another input requires no gradient, the verdict is `{}`.",
    ),
}
# The reasons that stand for many faults, which a baseline tells apart.
WITH_CAUSE = {Reason.EXCEPTION, Reason.DEVICE_FAULT, Reason.CRASH, Reason.INTERNAL_ERROR}
WITH_CAUSE |= {Reason.WRONG_DTYPE, Reason.WRONG_SHAPE, Reason.WRONG_DEVICE}
WITH_CAUSE |= {Reason.INPUT_MODIFIED, Reason.READ_OUTSIDE, Reason.WROTE_OUTSIDE}
# Addresses, paths, line numbers, process ids, sizes in memory and times differ from run to run.
_VOLATILE = re.compile(r"0x[0-9a-fA-F]+|(?<![\w/])/[^\s'\":]+|(?<=\w:)\d+|\d+\.\d+|\d{3,}")
_ADVICE = re.compile(
    r" \((It is called as|Without --backend|On the CPU|Triton \S+ is|A module runs|To decline such"
    r"|This case sets)| This is so in | Its first call returns"
)
LONGEST_CAUSE = 170  # where such a file cuts a cause off at 200, the advice can still be told


def detail_of(findings: Sequence[Finding]) -> str | None:
    """A row's findings, given worst first: its reason, its further problems, then the rest."""
    first = [worded(each) for each in findings[:1]]
    problems = [
        f"Also {each.reason}: {words}"
        for each in findings[1:]
        if each.reason.is_problem and (words := worded(each))
    ]
    notes = [worded(each) for each in findings[1:] if not each.reason.status]
    caveats = [worded(each) for each in findings[1:] if each.reason.is_caveat]
    return _joined(*first, *problems, *notes, *caveats) or None


def worded(finding: Finding) -> str:
    if finding.said is not None:
        return finding.said
    facts = finding.facts
    source = f"{facts['source']}:" if facts.get("source") else ""
    count = f"({facts['count']:,} of {facts['judged']:,} elements)" if "count" in facts else ""
    region = f"It is in {' of '.join(map(_span, finding.region))}." if finding.region else ""
    words = _sentence(finding), source, _raised(facts), region or _size(facts), count
    return _joined(*words, facts.get("hint"))


def cause_of(finding: Finding) -> str | None:
    """What tells two faults of one reason apart, less what differs while a fault stays the same."""
    if finding.said is not None or finding.reason not in WITH_CAUSE:
        return finding.cause
    return as_cause(finding.reason, _joined(_sentence(finding), _raised(finding.facts)))


def as_cause(reason: Reason, words: str) -> str:
    is_error = reason.status is Status.ERROR
    return shortened(printable(_VOLATILE.sub("_", words) if is_error else words), LONGEST_CAUSE)


def without_advice(cause: str) -> str:
    """A cause from a file that kept the advice on an error as part of its message."""
    return _ADVICE.split(cause)[0]


def listed(names: Iterable[str], most: int | None = None) -> str:
    """Each name once, and beyond the first `most` only their number."""
    shown = (every := list(dict.fromkeys(names)))[:most]
    return ", ".join(shown) + f" and {len(every) - len(shown)} more" * (shown != every)


def described(element: Element) -> str:
    where = f"at {list(element.index)}: " if element.index else ""
    return f"{where}got {element.got:.8g}, expected {element.expected:.8g}"


def _sentence(finding: Finding) -> str:
    facts = finding.facts
    match finding.reason:
        case Reason.BLIND if facts.get("zeros_pass"):
            return "All zeros would pass too."
        case Reason.BLIND:
            return f"An error of {facts['error']:.0%} might pass too."
        case Reason.NOTHING_JUDGED:
            why = "is empty" if facts["empty"] else "has no element with a defined value and budget"
            return f"Only shape and dtype were checked: the tensor {why}."
        case Reason.OTHER_CALL:
            return _OTHER_CALLS[facts["call"]][not facts["is_worse"]].format(facts["status"])
    # A tuple holds names. A list, such as a shape, stays as it is.
    blanks = {key: ", ".join(x) if isinstance(x, tuple) else x for key, x in facts.items()}
    return finding.reason.sentence.format_map(blanks)


def _raised(facts: Mapping[str, Any]) -> str:
    return (
        shortened(f"{facts['exception']}: {facts['message']}", 600) if "exception" in facts else ""
    )


def _size(facts: Mapping[str, Any]) -> str:
    match facts:
        case {"noise": noise, "most_noise": most}:
            return f"The noise is {noise:.{3 if noise > 1.01 * most else 9}g}, and may be {most:g}."
        case {"gain": gain} if abs(gain) < 0.995:
            percent = float(f"{100 * abs(gain):.2g}")
            return f"It is {percent:g}% too {'large' if gain > 0 else 'small'} throughout."
        case {"gain": gain}:
            return f"It is {1 + gain:.3g} times the right value throughout."
        case {"noise": noise, "twin_noise": usual}:
            return f"The noise is {noise:,.1f}, and a sound twin's {usual:,.1f}."
    return ""


def _span(span: Span) -> str:
    listed = ", ".join(f"{a} to {b}" if b > a else str(a) for a, b in span.ranges)
    if not span.name:
        return f"index {listed} on axis {span.axis}"
    is_several = span.ranges[-1][1] > span.ranges[0][0]
    return f"{span.name}{('es' if span.name.endswith('ch') else 's') * is_several} {listed}"


def _joined(*parts: str | None) -> str:
    return " ".join(filter(None, parts))
