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
    **memory.TITLES,
    **quantized.TITLES,
    **state.TITLES,
}

# Each test counts on those above it having found nothing: the narrowest evidence comes first.
_MECHANISMS: list[tuple[str, Experiment]] = [
    ("tf32", digits.rounds_to_tf32),
    *quantized.EXPERIMENTS,
    ("flush", limits.flushes),
    ("rounding", digits.rounds_scalars),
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
        if stray := tried(*memory.EXPERIMENTS):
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
