"""Names a finding's likely cause. Nothing here knows an op by name."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ampcheck._explain.experiments import (
    conditions,
    digits,
    limits,
    logic,
    memory,
    quantized,
    state,
    sums,
)
from ampcheck._explain.shared_runs import SharedRuns
from ampcheck._results import Reason

Experiment = Callable[[SharedRuns], str | None]  # the evidence, if it finds any

TITLES = {
    "nondeterminism": "non-determinism",
    "layout": "dependence on layout or position",
    "flush": "flushed subnormals",
    "accumulator": "a 16-bit accumulator",
    "sequential": "a single fp32 accumulator",
    "range": "intermediate overflow or underflow",
    "rounded_output": "backward from a rounded output",
    "cancellation": "cancellation",
    "rounding": "truncation or double rounding",
    "tf32": "TF32 in place of fp32",
    "logic": "a logic error that fp32 shares",
    "writes_outside": "a write outside a tensor",
    "reads_outside": "a read outside a tensor",
    "uninitialised": "uninitialised memory",
    "int32_offset": "a 32-bit offset",
    "unpromoted": "fp8 tensor cores' sums that are never added into fp32",
    "scales": "a scale from the wrong place",
    "nibbles": "swapped halves of a byte",
    **state.TITLES,
}


def _if_reason(reason: Reason, evidence: str) -> Experiment:
    """For a cause that the audit has already shown. `evidence` may have {detail} and {format}."""

    def experiment(runs: SharedRuns) -> str | None:
        if runs.finding.verdict.reason != reason:
            return None
        return evidence.format(detail=runs.finding.verdict.detail, format=runs.finding.format.name)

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
    ("int32_offset", memory.wraps_offsets),
    ("writes_outside", _if_reason(Reason.WROTE_OUTSIDE, _UNMASKED % "store")),
    ("reads_outside", _if_reason(Reason.READ_OUTSIDE, _UNMASKED % "load")),
    ("reads_outside", memory.reads_outside),
    ("uninitialised", memory.reads_uninitialised),
]
# Each test counts on those above it having found nothing: the narrowest evidence comes first.
_MECHANISMS: list[tuple[str, Experiment]] = [
    ("tf32", _if_reason(Reason.TF32, _TF32)),
    ("nibbles", quantized.swaps_nibbles),
    ("unpromoted", quantized.never_promotes),
    ("scales", quantized.misplaces_scales),
    ("flush", limits.flushes),
    ("rounding", _if_reason(Reason.SCALAR_ROUNDED, _SCALARS)),
    ("sequential", sums.sums_in_turn),
    ("accumulator", sums.accumulates),
    ("rounding", digits.truncates),
    ("range", limits.leaves_range),
    ("rounded_output", digits.reads_rounded_output),
    ("layout", conditions.depends_on_position),
    ("logic", logic.errs_on_ordinary_values),
    ("cancellation", digits.cancels_in_fp32),
    ("cancellation", digits.needs_an_offset),
    ("range", limits.vanishes_in_fp32),
    ("cancellation", digits.cancels),
    ("rounding", digits.rounds_twice),
    ("logic", logic.errs_in_fp32),
]


@dataclass(frozen=True)
class Cause:
    code: str
    evidence: str

    @property
    def title(self) -> str:
        return TITLES[self.code]


def causes_of(runs: SharedRuns) -> list[Cause]:
    """The causes that have evidence, the likeliest first."""

    def tried(*experiments: tuple[str, Experiment]) -> list[Cause]:
        found = (Cause(code, evidence) for code, run in experiments if (evidence := run(runs)))
        return [first] if (first := next(found, None)) else []

    finding = runs.finding
    with np.errstate(all="ignore"):
        if stray := tried(*_IN_MEMORY):
            return stray
        layout = tried(("layout", memory.depends_on_layout))
        if finding.got is None or not runs.worst_elements:
            return layout or tried(("logic", logic.errs_in_fp32))
        if one_path := tried(("grad_mode", state.only_without_gradients)):
            return one_path + tried(*_MECHANISMS)
        numeric = finding.expected.dtype.kind == "f"
        if finding.verdict.reason == Reason.OVER_TOLERANCE and not runs.wrong.any():
            return []
        if varies := tried(("nondeterminism", conditions.varies)):
            # One run of such a kernel proves little. Atomics in 16 bits are still worth naming.
            return (tried(("accumulator", sums.accumulates)) if numeric else []) + varies
        if not numeric:
            return layout or tried(("flush", limits.flushes), ("logic", logic.errs_in_fp32))
        found = tried(*_MECHANISMS)
        if found and found[0].code == "accumulator":
            found += tried(("range", limits.leaves_range))
    # The other experiments lean on runs that a bug in the layout spoils too.
    return layout + [each for each in found if not layout or each.code in ("accumulator", "flush")]
