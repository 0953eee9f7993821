"""Tells a kernel that declines a case, as it may, from one that breaks on it."""

from collections.abc import Mapping

from ampcheck._audit.plan import Check
from ampcheck._backends.registry import traits_of
from ampcheck._formats import format_of
from ampcheck._oracle.reference import Reference
from ampcheck._results import Finding, Reason, Verdict
from ampcheck._results.wording import worded
from ampcheck._spec.find import is_bundled
from ampcheck._tensors import OUT


def on_no_result(check: Check, reply: Verdict) -> Verdict:
    """The verdict on a call that gave no result, for the reason in `reply`."""
    if reply.reason is not Reason.EXCEPTION:
        return reply
    facts, op = reply.ranked[0].facts, check.case.op
    if check.case.is_variation:  # its author never gave it these inputs
        return Verdict.of(Reason.REFUSED_INPUT, **facts)
    # In their own spec, users ask for each case.
    if not ((check.kernel or check.kernel_grad) and is_bundled(check.spec.path.resolve())):
        return reply
    # A kernel need not have what an op gained later, as long as it does not guess.
    kind, message, later = facts["exception"], facts["message"], op.later_attrs(check.case.attrs)
    for name, value in later.items():
        is_named = isinstance(value, str) and ("bool" in message or f"'{value}'" in message)
        if kind == "TypeError" and f"keyword argument '{name}'" in message:
            said = f"The kernel has no parameter `{name}`, so the cases that set it did not run."
            return Verdict.of(Reason.REFUSED_ATTRIBUTE, said)
        if kind.endswith(("TypeError", "ValueError")) and is_named:
            said = f'The kernel does not take {name}="{value}", so those cases did not run.'
            return Verdict.of(Reason.REFUSED_ATTRIBUTE, said)
    if not (later or op.has_recipes):
        return reply
    if "NotImplementedError" in f"{kind} {message}":
        return Verdict.of(Reason.REFUSED_ATTRIBUTE if later else Reason.REFUSED_INPUT, **facts)
    given = ", ".join(f"{name}={value!r}" for name, value in later.items())
    how = f"This case sets {given}. To decline it" if later else "To decline such a case"
    return reply.plus(Finding.of(Reason.ADVICE, f"({how}, raise NotImplementedError.)"))


def dtype_refusal(
    check: Check, reference: Reference, backend: str, verdicts: Mapping[str, Verdict]
) -> Verdict | None:
    """A captured case has its model's mix of dtypes, which another library's op need not take."""
    if not check.case.origin or check.kernel or traits_of(backend).mixes_dtypes:
        return None
    out, mixed = verdicts[OUT], len({format_of(x) for x in reference.inputs.values()} - {None}) > 1
    if out.reason is not Reason.WRONG_DTYPE and not (mixed and out.reason is Reason.EXCEPTION):
        return None
    said = f"The library does not combine dtypes as the captured call did. {worded(out.ranked[0])}"
    return Verdict.of(Reason.NO_KERNEL, said)
