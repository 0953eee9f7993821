"""JUnit XML, as GitLab and Jenkins read it: a suite per op and a test per result."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from ampcheck._errors import printable
from ampcheck._reports.properties import interpreted_lines
from ampcheck._results import Result, Status, grouped
from ampcheck._results.review import Exit, Outcome, Review
from ampcheck._results.wording import described


def to_junit(review: Review, outcome: Outcome) -> str:
    root = Element("testsuites", name="ampcheck")
    for op, results in grouped(review.run.results, lambda r: r.subject).items():
        suite = SubElement(root, "testsuite", name=printable(op))
        suite.extend(_case(result, review) for result in results)
        if remarks := interpreted_lines(results):
            SubElement(suite, "system-out").text = printable("\n".join(remarks))
    if review.lost:
        suite = SubElement(root, "testsuite", name="baseline")
        for key, why in review.lost.items():
            case = SubElement(
                suite, "testcase", classname="baseline", name=printable(key), time="0"
            )
            SubElement(case, "failure", message=printable(why)).text = printable(f"{key} {why}.")
    if outcome.code not in (Exit.OK, Exit.FINDINGS):
        # A missing GPU or a run cut short has no row of its own, and must not look green.
        suite = SubElement(root, "testsuite", name="ampcheck")
        case = SubElement(suite, "testcase", classname="ampcheck", name="run", time="0")
        SubElement(case, "error", message=printable(outcome.message or ""))
    for suite in (*root, root):
        tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
        suite.attrib |= {key: str(sum(1 for _ in suite.iter(tag))) for key, tag in tags.items()}
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _case(result: Result, review: Review) -> Element:
    verdict = result.verdict
    case = Element(
        "testcase",
        classname=printable(".".join((result.subject, result.backend, result.place, result.dtype))),
        name=printable(f"{result.case}/{result.tensor}"),
        time="0",
    )
    if result.spec_file:
        case.set("file", printable(result.spec_file))
    summary = printable(
        verdict.status + f" ({verdict.reason}): {verdict.detail}" * bool(verdict.reason)
    )
    lines = [summary, *([described(verdict.worst)] if verdict.worst else []), result.command]
    if result.id in review.red:
        tag = "error" if verdict.status is Status.ERROR else "failure"
        message = ": ".join(filter(None, [review.red[result.id], summary]))
        # GitLab shows the text, and Jenkins the message too.
        failure = SubElement(case, tag, message=message, type=printable(verdict.reason or ""))
        failure.text = printable("\n".join([message, *lines[1:]]))
    elif review.excuses(result.id):
        note = review.known.get(result.id, "The baseline is from before it was flagged.")
        SubElement(case, "skipped", message=printable(f"known {summary} {note}".strip()))
    elif not verdict.measured:
        SubElement(case, "skipped", message=printable(f"{verdict.status} ({verdict.reason})"))
    elif verdict.reason:
        SubElement(case, "system-out").text = printable("\n".join(lines))
    return case
