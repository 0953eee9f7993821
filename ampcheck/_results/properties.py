"""What holds for a kernel as a whole: required properties, and a gradient in all cases or none."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

from ampcheck._errors import InputError, unknown
from ampcheck._results import BATCH_INVARIANT, DETERMINISTIC, PROPERTIES, Finding, Reason, Result

_BROKEN = {DETERMINISTIC: Reason.NOT_DETERMINISTIC, BATCH_INVARIANT: Reason.NOT_BATCH_INVARIANT}
_WHY_UNMEASURED = {
    DETERMINISTIC: "some results are from one call only",
    BATCH_INVARIANT: "no case has several rows that are independent of each other",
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
    seen: dict[tuple[str, str], list[bool]] = {}
    for result in (each for each in results if each.verdict.measured):
        kernel = "/".join((result.op, result.backend, result.place, result.dtype))
        for name in result.required:
            seen.setdefault((name, kernel), []).append(getattr(result.verdict, name) is not None)
    lines = []
    # Any call can be repeated, but only some cases have a batch.
    for name, enough in ((DETERMINISTIC, all), (BATCH_INVARIANT, any)):
        if kernels := [key[1] for key, each in seen.items() if key[0] == name and not enough(each)]:
            listed = ", ".join(kernels[:4]) + f" and {len(kernels) - 4} more" * (len(kernels) > 4)
            lines.append(
                f"{name} is required, but was not measured for {listed}: {_WHY_UNMEASURED[name]}."
            )
    return "\n".join(lines) or None


def with_lost_gradients(results: Sequence[Result]) -> list[Result]:
    """A kernel that has a gradient in some cases fails in those where it silently has none."""

    def kernel(result: Result) -> tuple[object, ...]:
        return result.op, result.backend, result.place, result.kernel

    # A fault of the forward pass fails the gradient's row too, though no gradient came back.
    gradients = (r for r in results[::-1] if r.direction == "grad" and r.verdict.measured)
    trained = {kernel(r): r for r in gradients if r.verdict.budget_used is not None}

    def judged(result: Result) -> Result:
        if not (result.verdict.is_forward_only and (other := trained.get(kernel(result)))):
            return result
        lost = Finding.of(Reason.GRADIENT_LOST, case=other.case, dtype=other.dtype)
        return dataclasses.replace(result, verdict=result.verdict.plus(lost))

    return list(map(judged, results))
