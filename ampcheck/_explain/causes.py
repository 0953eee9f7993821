"""Names a finding's likely cause. Nothing here knows an op by name."""

import itertools
from collections.abc import Callable

import numpy as np

from ampcheck._explain.experiments import digits, limits, logic, memory, quantized, state, sums
from ampcheck._explain.trial import Cause, Observations, Trial
from ampcheck._results import Reason

Experiment = Callable[[Trial], Observations]

ACCUMULATOR = "a 16-bit accumulator"
CANCELLATION = "cancellation"
FLUSH = "flushed subnormals"
LAYOUT = "dependence on layout or position"
LOGIC = "a logic error that fp32 shares"
RANGE = "intermediate overflow or underflow"
READS_OUTSIDE = "a read outside a tensor"
ROUNDING = "truncation or double rounding"


def _if_reason(reason: Reason, evidence: str) -> Experiment:
    """For a cause that the audit has already shown. `evidence` may have {detail} and {format}."""

    def experiment(finding: Trial) -> Observations:
        if finding.verdict.reason == reason:
            yield evidence.format(detail=finding.verdict.detail, format=finding.format.name)

    return experiment


_UNMASKED = "{detail} Look for a %s without a mask, or with a wrong stride."
_TF32 = (
    "A product whose operands keep 11 bits makes the same errors. In PyTorch, "
    "torch.set_float32_matmul_precision('highest') turns that off. "
    "If TF32 is meant, audit with --dtype tf32."
)
_SCALARS = "Every element is right if the Python scalars are rounded to {format}."

# Any of these spoils the runs that the numerical experiments lean on.
_IN_MEMORY: list[tuple[str, Experiment]] = [
    ("a 32-bit offset", memory.wraps_offsets),
    ("a write outside a tensor", _if_reason(Reason.WROTE_OUTSIDE, _UNMASKED % "store")),
    (READS_OUTSIDE, _if_reason(Reason.READ_OUTSIDE, _UNMASKED % "load")),
    ("a false hint", _if_reason(Reason.FALSE_HINT, "{detail}")),
    ("a loop that never ends", _if_reason(Reason.NEVER_ENDS, "{detail}")),
    (READS_OUTSIDE, memory.reads_outside),
    ("uninitialised memory", memory.reads_uninitialised),
]
# Each test counts on those above it having found nothing: the narrowest evidence comes first.
_MECHANISMS: list[tuple[str, Experiment]] = [
    ("TF32 in place of fp32", _if_reason(Reason.TF32, _TF32)),
    ("swapped halves of a byte", quantized.swaps_nibbles),
    ("fp8 tensor cores' sums that are never added into fp32", quantized.never_promotes),
    ("a scale from the wrong place", quantized.misplaces_scales),
    (FLUSH, limits.flushes),
    (ROUNDING, _if_reason(Reason.SCALAR_ROUNDED, _SCALARS)),
    ("a single fp32 accumulator", sums.sums_in_turn),
    (ACCUMULATOR, sums.accumulates),
    (ROUNDING, digits.truncates),
    (RANGE, limits.leaves_range),
    ("backward from a rounded output", digits.reads_rounded_output),
    (LAYOUT, memory.depends_on_position),
    (LOGIC, logic.errs_on_ordinary_values),
    (CANCELLATION, digits.cancels_in_fp32),
    (CANCELLATION, digits.needs_an_offset),
    (RANGE, limits.vanishes_in_fp32),
    (CANCELLATION, digits.cancels),
    (ROUNDING, digits.rounds_twice),
    (LOGIC, logic.errs_in_fp32),
]


@np.errstate(all="ignore")
def causes_of(finding: Trial) -> list[Cause]:
    """The causes that have evidence, the likeliest first."""

    def tried(*experiments: tuple[str, Experiment]) -> list[Cause]:
        found = (Cause(title, seen) for title, run in experiments for seen in run(finding))
        return list(itertools.islice(found, 1))

    if stray := tried(*_IN_MEMORY):
        return stray
    layout = tried((LAYOUT, memory.depends_on_layout))
    if finding.got is None or not finding.worst_elements:
        return layout or tried((LOGIC, logic.errs_in_fp32))
    if one_path := tried((state.GRAD_MODE, state.only_without_gradients)):
        return one_path + tried(*_MECHANISMS)
    numeric = finding.expected.dtype.kind == "f"
    if finding.verdict.reason == Reason.OVER_TOLERANCE and not finding.wrong.any():
        return []
    if varies := tried((state.NONDETERMINISM, state.varies)):
        # One run of such a kernel proves little. Atomics in 16 bits are still worth naming.
        return (tried((ACCUMULATOR, sums.accumulates)) if numeric else []) + varies
    if not numeric:
        return layout or tried((FLUSH, limits.flushes), (LOGIC, logic.errs_in_fp32))
    found = tried(*_MECHANISMS)
    if found and found[0].title == ACCUMULATOR:
        found += tried((RANGE, limits.leaves_range))
    # The other experiments lean on runs that a bug in the layout spoils too.
    return layout + [each for each in found if not layout or each.title in (ACCUMULATOR, FLUSH)]
