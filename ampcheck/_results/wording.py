"""Findings in words: "1.5% too large throughout", "rows 32 to 47 of head 1".

Besides the blanks of its reason's sentence, any finding may have these facts:

    exception, message, source    what was raised, and the `file:line` of the kernel's code
    line, caller, root            that line, the user's own call, and what it was raised from
    rel_l2, twin_rel_l2           the relative error of the whole tensor, and a sound twin's
    local_rel_l2, worst_rel       that within the region, and that of the worst element
    gain                          the error is mostly one factor throughout
    relation                      how the values relate to the right ones
    noise, most_noise             the noise, against a tolerance
    count, judged, diagonal       how many elements are wrong, of how many, and on which side
    hint                          what to do about it
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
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
_RELATIONS = {
    "constant": "{it} is all {value:.6g}.",
    "factor": "{it} is the right result times {factor}.",
    "offset": "{it} is the right result {sign} {offset:.3g}.",
    "factors": "{it} is the right result times a factor for each {line}, from {least} to {most}.",
    "offsets": "{it} is the right result plus a number for each {line}, from {least} to {most}.",
    "shifted": "{it} is the right result shifted by {steps} towards the {end} of dim {axis}.",
    "reversed": "{it} is the right result reversed along dim {axis}.",
    "repeated": "{it} repeats the right result's first index along dim {axis}.",
    "transposed": "{it} is the right result with the last two dims swapped.",
    "permuted": "{it} has the right values in another order.",
}
_BLAMED_FOR = ("beyond the result's own rounding", "it"), ("in its worst elements", "they")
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


def worded(finding: Finding, tensor: str | None = None) -> str:
    """With `tensor`, the words begin with that name."""
    facts, named = finding.facts, tensor and f"{tensor}:"
    if finding.said is not None:
        return _joined(named, finding.said)
    size, sentence = _size(finding, tensor or "It"), _sentence(finding)
    is_some = "count" in facts and not (size and facts["count"] > 0.9 * facts["judged"])
    count = "It affects {count:,} of {judged:,} elements.".format_map(facts) if is_some else ""
    rest = _noise(facts), _where(finding), count, _relation(facts.get("relation"))
    if not size:
        return _joined(named, sentence, _exception(facts), *rest, facts.get("hint"))
    # Beside the two errors, that sentence would only repeat them.
    sentence *= finding.reason is not Reason.OVER_BUDGET
    return _joined(size, *rest, sentence, facts.get("hint"))


def percent(share: float) -> str:
    """A relative error to two digits, without an exponent."""
    if not share < 100:
        return f"{share:.2g} times its size"
    return f"{Decimal(f'{100 * share:.2g}'):,f}%"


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
        case Reason.ROUNDING_LINE:
            where, it = _BLAMED_FOR[facts["is_local"]]
            shares = {"share": f"{facts['share']:.0%}", "left": percent(facts["left"])}
            return finding.reason.sentence.format_map({**facts, **shares, "where": where, "it": it})
        case Reason.WRITTEN_BY:
            return _written_by(facts)
        case Reason.OTHER_CALL:
            return _OTHER_CALLS[facts["call"]][not facts["is_worse"]].format(facts["status"])
    # A tuple holds names. A list, such as a shape, stays as it is.
    blanks = {key: ", ".join(x) if isinstance(x, tuple) else x for key, x in facts.items()}
    return finding.reason.sentence.format_map(blanks)


def _written_by(facts: Mapping[str, Any]) -> str:
    which = "The" if facts["share"] == 1 else f"{math.floor(100 * facts['share'])}% of the"
    by = ""
    if "kernel" in facts:
        guilty, programs = facts["guilty"], f"program{'s' * (facts['guilty'] > 1)}"
        some = f"{programs} {facts['programs']} ({guilty:,} of {facts['all']:,})"
        by = f", by {'every program' if guilty == facts['all'] else some} of {facts['kernel']}"
    return f"{which} wrong elements were written at {facts['at']}{by}."


def _raised(facts: Mapping[str, Any]) -> str:
    return (
        shortened(f"{facts['exception']}: {facts['message']}", 600) if "exception" in facts else ""
    )


def _exception(facts: Mapping[str, Any]) -> str:
    source = f"{facts['source']}:" if facts.get("source") else ""
    raised = f"{facts['exception']} {facts['line']}" if facts.get("line") else _raised(facts)
    root = f"(It was raised from {facts['root']})" if "root" in facts else ""
    caller = f"(It was called at {facts['caller']}.)" if "caller" in facts else ""
    return _joined(source, raised, root, caller)


def _size(finding: Finding, subject: str) -> str:
    """How large the error is, where, and what would be usual."""
    if "rel_l2" not in (facts := finding.facts):
        return ""
    error, gain, usual = percent(facts["rel_l2"]), facts.get("gain", 1), facts.get("twin_rel_l2")
    if "local_rel_l2" in facts:
        size = (
            f"off by {percent(facts['local_rel_l2'])} in {_region(finding)}, and by {error} overall"
        )
    elif abs(gain) < 0.995:
        size = f"{percent(abs(gain))} too {'large' if gain > 0 else 'small'} throughout"
    elif "worst_rel" in facts:
        size = f"off by {percent(facts['worst_rel'])} in its worst element, and by {error} overall"
    else:
        size = f"off by {error}"
    # A bias is flagged well below the size of a sound kernel's random errors.
    is_larger = usual and usual < max(
        facts.get(x, 0) for x in ("rel_l2", "local_rel_l2", "worst_rel")
    )
    is_telling = is_larger and finding.reason not in (Reason.OVER_TOLERANCE, Reason.NOT_EXACT)
    sound = f", where a sound kernel may be off by {percent(usual or 0)}" * bool(is_telling)
    return f"{subject} is {size}{sound}."


def _noise(facts: Mapping[str, Any]) -> str:
    if "most_noise" not in facts:
        return ""
    noise, most = facts["noise"], facts["most_noise"]
    return f"The noise is {noise:.{3 if noise > 1.01 * most else 9}g}, and may be {most:g}."


def _where(finding: Finding) -> str:
    if "diagonal" in finding.facts:
        return f"The wrong elements lie {finding.facts['diagonal']} the diagonal."
    is_new = finding.region and "local_rel_l2" not in finding.facts
    return f"The error is in {_region(finding)}." if is_new else ""


def _region(finding: Finding) -> str:
    return " of ".join(map(_span, finding.region))


def _span(span: Span) -> str:
    listed = ", ".join(f"{a} to {b}" if b > a else str(a) for a, b in span.ranges)
    if span.step > 1:
        listed = f"{span.ranges[0][0]}, {span.ranges[0][0] + span.step}, ... {span.ranges[0][1]}"
    if not span.name:
        return f"index {listed} on axis {span.axis}"
    is_several = span.ranges[-1][1] > span.ranges[0][0]
    return f"{span.name}{('es' if span.name.endswith('ch') else 's') * is_several} {listed}"


def _relation(relation: Mapping[str, Any] | None) -> str:
    if not relation:
        return ""
    blanks = dict(relation, it="There it" if relation.get("is_local") else "It")
    numbers = {key: relation[key] for key in relation.keys() & {"factor", "least", "most"}}
    # A factor of 1.0002 needs more digits than one of 2.
    away = max((abs(x - 1) for x in numbers.values()), default=1)
    digits = (
        2
        if relation["kind"] == "offsets"
        else min(max(2 - math.floor(math.log10(away or 1)), 3), 9)
    )
    blanks |= {key: f"{x:.{digits}g}" for key, x in numbers.items()}
    if offset := relation.get("offset"):
        blanks |= {"offset": abs(offset), "sign": "plus" if offset > 0 else "minus"}
    if steps := relation.get("steps"):
        blanks |= {"steps": abs(steps), "end": "end" if steps > 0 else "start"}
    return _RELATIONS[relation["kind"]].format_map(blanks)


def _joined(*parts: str | None) -> str:
    return " ".join(filter(None, parts))
