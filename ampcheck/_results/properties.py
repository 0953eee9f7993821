"""What holds for a kernel as a whole: required properties, and a gradient in all cases or none."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

from ampcheck._errors import InputError, unknown
from ampcheck._results import BATCH_INVARIANT, DETERMINISTIC, PROPERTIES, Finding, Reason, Result
from ampcheck._results.review import kernel_of
from ampcheck._results.wording import listed

_BROKEN = {DETERMINISTIC: Reason.NOT_DETERMINISTIC, BATCH_INVARIANT: Reason.NOT_BATCH_INVARIANT}
# In how many results each must be measured: any call can be repeated, but few cases have a batch.
_NEEDED = {
    DETERMINISTIC: (all, "some results are from one call only"),
    BATCH_INVARIANT: (any, "no case has several rows that are independent of each other"),
}


def property_names(given: str | Iterable[str]) -> tuple[str, ...]:
    texts = [given] if isinstance(given, str) else given
    names = [word.strip().replace("-", "_") for text in texts for word in str(text).split(",")]
    for name in names:
        if name not in PROPERTIES:
            raise InputError(unknown("property", name, PROPERTIES))
    return tuple(dict.fromkeys(names))


def requiring(result: Result, properties: Collection[str]) -> Result:
    """It fails if it lacks one of them."""
    new = [name for name in properties if name not in result.required]
    broken = [Finding(_BROKEN[name]) for name in new if getattr(result.verdict, name) is False]
    verdict = result.verdict.plus(*broken)
    return dataclasses.replace(result, verdict=verdict, required=(*result.required, *new))


def unmeasured(results: Iterable[Result]) -> str | None:
    """Says which required properties the results show neither to hold nor to be broken."""
    lines, measured = [], [each for each in results if each.verdict.measured]
    for name, (enough, why) in _NEEDED.items():
        seen: dict[str, list[bool]] = {}
        for result in (each for each in measured if name in each.required):
            is_seen = getattr(result.verdict, name) is not None
            seen.setdefault(kernel_of(result.id)[0], []).append(is_seen)
        if kernels := listed((kernel for kernel in seen if not enough(seen[kernel])), 4):
            lines.append(f"{name} is required, but was not measured for {kernels}: {why}.")
    return "\n".join(lines) or None


def with_lost_gradients(results: Sequence[Result]) -> list[Result]:
    """A kernel that has a gradient in some cases fails in those where it silently has none."""

    def kernel(result: Result) -> tuple[object, ...]:
        return result.subject, result.backend, result.place, result.kernel

    # A fault of the forward pass fails the gradient's row too, though no gradient came back.
    gradients = (r for r in results[::-1] if r.direction == "grad" and r.verdict.measured)
    trained = {kernel(r): r for r in gradients if r.verdict.budget_used is not None}

    def judged(result: Result) -> Result:
        if not (result.verdict.is_forward_only and (other := trained.get(kernel(result)))):
            return result
        lost = Finding.of(Reason.GRADIENT_LOST, case=other.case, dtype=other.dtype)
        return dataclasses.replace(result, verdict=result.verdict.plus(lost))

    return list(map(judged, results))
