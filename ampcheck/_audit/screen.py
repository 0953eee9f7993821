"""Passes a searched input after one exact run of the reference, if no error is above the floor.

Twins could only allow more. Most inputs end here, and only the others have their logic checked.
"""

import math
from dataclasses import replace

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._audit.calls import run_kernel
from ampcheck._audit.plan import Check, Target
from ampcheck._audit.references import exact_only
from ampcheck._floors import Floor, share_of
from ampcheck._formats import Array, widen
from ampcheck._judge.scope import wrong_dtype
from ampcheck._judge.squares import ratio
from ampcheck._oracle.distances import energy
from ampcheck._oracle.reference import Reference
from ampcheck._results import Reason, Verdict
from ampcheck._tensors import is_gradient, output_label
from ampcheck._worker.messages import Answer

_NO_ANSWER = (Reason.REFUSED_INPUT, Reason.TOO_LARGE)


def screened(check: Check, target: Target) -> dict[str, Verdict] | None:
    """By tensor. None if the judge has to decide on any."""
    if check.required or not (reference := exact_only(check)):
        return None
    found = {}
    for name, reply in run_kernel(check, reference, target).items():
        if isinstance(reply, Verdict):
            verdict = reply if reply.reasons in ([x] for x in _NO_ANSWER) else None
        else:
            verdict = _on_answer(reference, name, reply, check.case.floors.get(name, Floor()))
        if not verdict:
            return None
        found[name] = verdict
    return found


def _on_answer(reference: Reference, name: str, answer: Answer, floor: Floor) -> Verdict | None:
    """The verdict on its first call, if that and all its others are close."""
    others = (replace(answer, tensors=x) for x in answer.history.others.values())
    found = []
    for each in (answer, *answer.tuned.values(), *others):
        if isinstance(each, Verdict) or each.findings or each.detached or each.unchecked:
            return None
        found.append(
            name in each.tensors and _on_tensor(reference, name, each.tensors[name], floor)
        )
    if not (found[0] and all(found)):
        return None
    return replace(found[0], interpreted=answer.interpreted, work=answer.work)


@np.errstate(all="ignore")
def _on_tensor(reference: Reference, name: str, got: Array, floor: Floor) -> Verdict | None:
    exact, fmt = reference.tight[name].value, reference.format_of(name)
    if got.shape != exact.shape or not got.size or wrong_dtype(got, exact, fmt):
        return None
    passed = Verdict(max_abs=0.0, judged=got.size, unjudged=0)
    if exact.dtype.kind != "f":
        return passed if np.array_equal(got, exact) else None
    got, exact = widen(got).ravel(), exact.ravel()
    signal = exact
    if (written := output_label(name)) in reference.mutated:
        signal = exact - reference.wide_inputs[written].ravel()
    if not (finite := np.isfinite(exact)).all():
        # Such a gradient has no true value, and the judge says so.
        if is_gradient(name) or not np.array_equal(got[~finite], exact[~finite], equal_nan=True):
            return None
        got, exact, signal = (np.where(finite, x, 0) for x in (got, exact, signal))
    errors, share = got - exact, share_of(name, fmt, reference.precision.working)
    beyond = np.maximum(np.abs(errors) - fmt.ulp(exact) / 2, 0)  # the last rounding
    typical, size = math.sqrt(energy(signal) / signal.size), energy(exact)
    used = np.square(np.where(beyond == 0, 0, beyond / floor.around(signal, typical, share)))
    if not (math.isfinite(typical) and _is_slight(used)):
        return None
    if abs(np.copysign(beyond, errors) @ exact) > floor.gain(share) * size:
        return None
    return replace(passed, max_abs=float(np.abs(errors).max()), rel_l2=ratio(energy(errors), size))


def _is_slight(used: Array) -> bool:
    """Whether these squared shares of the floor pass as a whole, as a peak and in any part."""
    room = (thresholds.PASS_NOISE[1] ** 2 - 1) * thresholds.MIN_ELEMENTS
    is_over = np.maximum(used - 1, 0).sum() > room or used.max() > thresholds.PASS_PEAK**2
    return bool(used.mean() <= 1 / 2 and not is_over)
