"""Every reason for a verdict, with its stable code, its status and its sentence."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, TypeVar

Value = TypeVar("Value")


class Status(StrEnum):
    """From best to worst."""

    SKIPPED = "skipped"
    PASS = "pass"
    UNSUPPORTED = "unsupported"
    WARN = "warn"
    FAIL = "fail"
    ERROR = "error"

    @property
    def severity(self) -> int:
        return _SEVERITIES[self]


_SEVERITIES = {status: rank for rank, status in enumerate(Status)}
SKIPPED, PASS, UNSUPPORTED, WARN, FAIL, ERROR = Status
NOTE = None  # in place of a status: it explains a row's other findings, and decides nothing


class Reason(StrEnum):
    """A code, its status, and a sentence whose blanks are a finding's facts.

    Of two reasons with one status, the later is the graver. Those without a sentence are worded
    by the backend that gives them, or in `wording.py`.
    """

    status: Status | None
    sentence: str

    def __new__(cls, code: str, status: Status | None = NOTE, sentence: str = "") -> "Reason":
        reason = str.__new__(cls, code)
        reason._value_, reason.status, reason.sentence = code, status, sentence
        return reason

    # What this machine lacks.
    NOT_INSTALLED = "not_installed", SKIPPED
    IMPORT_FAILED = "import_failed", SKIPPED
    UNTESTED_VERSION = "untested_version", SKIPPED
    OTHER_PLACE = "other_place", SKIPPED
    CPU_ONLY_BUILD = "cpu_only_build", SKIPPED
    CUPY_MISSING = "cupy_missing", SKIPPED
    NO_DEVICE = "no_device", SKIPPED
    NO_DRIVER = "no_driver", SKIPPED
    DRIVER_TOO_OLD = "driver_too_old", SKIPPED
    TOOLKIT_MISSING = "toolkit_missing", SKIPPED
    CUDA_UNUSABLE = "cuda_unusable", SKIPPED
    NO_HUGE_STRIDES = "no_huge_strides", SKIPPED

    # What is left out on every machine.
    TOO_LARGE = (
        "too_large",
        SKIPPED,
        "Too large to interpret. Use smaller tensors or --place cuda, or allow ten times the work "
        "with AMPCHECK_TRITON_EFFORT=10.",
    )
    STATED_SIZE_ONLY = (
        "stated_size_only",
        SKIPPED,
        "The solution may work only at the stated sizes, which are too large to judge. {why}",
    )
    NOT_VARIED = "not_varied", SKIPPED, "{argument} keeps the example's values: {why}."
    VARIED = "varied", SKIPPED  # no gap: the row says what a comparison did with an argument
    EXCLUDED = "excluded", SKIPPED, "`assume` excludes these inputs."
    NOT_COMPARED = "not_compared", SKIPPED, "Not compared by itself: {why}."
    REFERENCE_RAISED = "reference_raised", SKIPPED, "The reference raises on these inputs."
    REFERENCE_UNSOUND = (
        "reference_unsound",
        SKIPPED,
        "In its own types, the reference overflows or is far off here, in {tensors}.",
    )

    # What the library or the kernel does not offer.
    NO_BINDING = "no_binding", UNSUPPORTED
    NO_KERNEL = "no_kernel", UNSUPPORTED
    NO_DTYPE = "no_dtype", UNSUPPORTED
    NO_AUTODIFF = "no_autodiff", UNSUPPORTED
    NO_BACKWARD = "no_backward", UNSUPPORTED, "The library computes no gradient for this input."
    NO_COUNTERPART = "no_counterpart", UNSUPPORTED
    NOT_AS_GIVEN = (
        "not_as_given",
        UNSUPPORTED,
        "{argument} shares memory with a tensor of another dtype, or with one that lies far apart. "
        "It got memory of its own, so the kernel was not checked with that sharing.",
    )
    NOT_INTERPRETABLE = "not_interpretable", UNSUPPORTED
    NO_REFERENCE_GRADIENT = (
        "no_reference_gradient",
        UNSUPPORTED,
        "The reference cannot be traced. With an explicit grad tolerance, inputs of up to "
        "{elements:,} elements are checked against central differences.",
    )
    REFUSED_ATTRIBUTE = "refused_attribute", UNSUPPORTED
    REFUSED_INPUT = "refused_input", UNSUPPORTED, "The kernel raised."

    # Caveats: ways in which the run was not what the case asked for.
    FORWARD_ONLY = "forward_only", PASS
    NO_TRITON_KERNEL = (
        "no_triton_kernel",
        PASS,
        "No Triton kernel was launched, so this is a verdict on PyTorch code only.",
    )
    CONFIGURATION_SKIPPED = (
        "configuration_skipped",
        PASS,
        "Not audited, being too large to interpret: {configurations}.",
    )
    ONE_COTANGENT = ("one_cotangent", PASS, "The gradient through {outputs} was not checked: {why}")
    LAYOUT_IGNORED = "layout_ignored", PASS, "The library has no layouts: it ran contiguous."
    MEMORY_NOT_FILLED = "memory_not_filled", PASS
    FP32_FALLBACK = "fp32_fallback", PASS
    TRITON_INTERPRET = (
        "triton_interpret",
        PASS,
        "TRITON_INTERPRET is set, and Triton's own interpreter gets bf16, fp8 and TF32 wrong. "
        "Pass --backend triton.",
    )
    CALLED_ONCE = (
        "called_once",
        PASS,
        "State between calls was not checked, since a series ended in `{ending}`.",
    )

    # A pass that proves little.
    BLIND = "blind", PASS
    NOTHING_JUDGED = "nothing_judged", PASS

    # What several calls, or several cases, show.
    DETACHED_OUTPUT = (
        "detached_output",
        WARN,
        "No gradient flows through the kernel's {outputs}. If that is a saved statistic, say so: "
        "detach it in a PyTorch reference, or give the case `cotangents: {{{label}: null}}`.",
    )
    RACE = "race", WARN
    READ_UNWRITTEN = "read_unwritten", WARN
    GRADIENT_LOST = (
        "gradient_lost",
        FAIL,
        "The result is cut off from autograd, though it has a gradient in the case {case} in "
        "{dtype}. Training would silently lose it here.",
    )
    NOT_BATCH_INVARIANT = (
        "not_batch_invariant",
        FAIL,
        "A row alone gave other bits than in its batch. The kernel must be batch_invariant.",
    )
    NOT_DETERMINISTIC = (
        "not_deterministic",
        FAIL,
        "A repeated call gave other bits. The kernel must be deterministic.",
    )
    UNREPEATABLE = (
        "unrepeatable",
        FAIL,
        "Of two calls with the same values, only the {which} is wrong.",
    )
    OUTPUT_OVERWRITTEN = (
        "output_overwritten",
        FAIL,
        "A later call changed this result, so the kernel uses its memory again.",
    )

    # A tensor's values: from here to FROZEN_INPUT.
    FLUSHED = "flushed_subnormals", WARN, "Subnormal values are treated as zero."
    SCALE_FLOOR = "scale_floor", WARN, "Tiny blocks get a larger scale than they need."
    SCALAR_ROUNDED = "scalar_rounded", WARN, "A Python scalar is rounded to 16 bits."
    OUT_OF_RANGE = "fp32_overflow", WARN, "The usual formula leaves the range even of fp32."
    SEQUENTIAL = "sequential_sum", WARN, "As inexact as one fp32 accumulator."
    STEPWISE = "stepwise_rounding", WARN, "As inexact as rounding after each step."
    NOISIER = "noisier", WARN, "Up to twice as inexact as the reference in its own types."
    ROUNDED_OPERANDS = (
        "rounded_operands",
        WARN,
        "As inexact as products of 16-bit operands, which the reference keeps in fp32.",
    )
    INEXACT_REFERENCE = (
        "inexact_reference",
        WARN,
        "Far off, but so is the reference in its own types. Have it compute in fp32.",
    )
    AS_IN_PYTORCH = (
        "as_in_pytorch",
        WARN,
        "More error than rounding explains, but it comes from PyTorch's own kernels.",
    )
    MASKED_ROW = (
        "masked_row",
        WARN,
        "A query that sees no key, as under left padding, has no one right result, and the two "
        "models give it different ones.",
    )
    EAGER_ATTENTION = (
        "eager_attention",
        WARN,
        "As inexact as attention that rounds its scores, which the reference keeps in fp32.",
    )
    CANCELLATION = "cancellation", WARN, "Results near 0 keep a trace of larger terms."
    BIASED = "biased", WARN, "A systematic error, of less than two roundings."
    OVER_BUDGET = "over_budget", FAIL, "More error than rounding explains."
    TF32 = "tf32", FAIL, "The operands of a matrix product are rounded to TF32."
    OVER_TOLERANCE = "over_tolerance", FAIL, "Beyond the spec's tolerance."
    NOT_EXACT = "not_exact", FAIL, "The result must be exact."
    WRONG_INDEX = (
        "wrong_index",
        FAIL,
        "An index is out of range, repeated, or selects another value than is shown.",
    )
    WRONG_LOGIC = (
        "wrong_logic",
        FAIL,
        "The logic is wrong: it differs even with all rounding switched off.",
    )
    NOT_FINITE = "not_finite", FAIL, "NaN or inf where the result fits {format}."
    NAN_LOST = "nan_lost", FAIL, "The result must be NaN."
    INF_LOST = "inf_lost", FAIL, "The result must be infinite."
    OVERFLOW_LOST = "overflow_lost", FAIL, "The result is too large for {format}."
    FROZEN_INPUT = "frozen_input", FAIL, "The gradient is wrong with a frozen input."

    # What the kernel returned, and which memory it touched.
    MISSING_OUTPUT = "missing_output", FAIL, "The kernel did not return or store it."
    WRONG_DTYPE = "wrong_dtype", FAIL, "The dtype is {got}, not {expected}."
    WRONG_SHAPE = "wrong_shape", FAIL, "The shape is {got}, not {expected}."
    INPUT_MODIFIED = "input_modified", FAIL, "The kernel changed {tensors}."
    WRONG_DEVICE = "wrong_device", FAIL, "The result is on {got}, not on {expected}."
    NEVER_ENDS = "never_ends", FAIL
    FALSE_HINT = "false_hint", FAIL
    WROTE_OUTSIDE = "wrote_outside", FAIL, "The kernel wrote to the memory {where}."
    READ_OUTSIDE = "read_outside", FAIL

    # No result came.
    EXCEPTION = "exception", ERROR
    DEVICE_FAULT = "device_fault", ERROR
    NEEDS_CUDA = (
        "needs_cuda",
        ERROR,
        "The code asks for CUDA, and there is none. Use --place emulated.",
    )
    NEEDS_TRITON = "needs_triton", ERROR, "{advice}"
    CRASH = "crash", ERROR, "The process died {how}."
    TIMEOUT = (
        "timeout",
        ERROR,
        "No answer within {seconds:g} s. If it is merely slow, raise --timeout.",
    )
    OUT_OF_MEMORY = "out_of_memory", ERROR, "The {who} ran out of memory. Use a smaller case."
    NO_REFERENCE = (
        "no_reference",
        ERROR,
        "The reference gave no result on the model's values: {why}",
    )
    INTERNAL_ERROR = "internal_error", ERROR, "ampcheck itself failed here; please report it."
    ROW_REFUSED = (
        "row_refused",
        ERROR,
        "batch_invariant is required, but a row alone gave no result.",
    )

    # Notes.
    OTHER_CALL = "other_call", NOTE
    STALE_RESULT = (
        "stale_result",
        NOTE,
        "It has the very bits of the call before, whose right result was another. So it is left "
        "over from an earlier call, or ignores an input.",
    )
    MISSING_TERMS = "missing_terms", NOTE, "It is the right result without {terms}."
    SOME_CONFIGURATIONS = (
        "some_configurations",
        NOTE,
        "This is so in {alike} of {all} autotune configurations, such as {configuration}.",
    )
    LIBRARY_FLAG = (
        "library_flag",
        NOTE,
        "The cause is {flag}. With {remedy}, the verdict is `{to}`.",
    )
    INPUT = "input", NOTE  # how a case differs from the example. `tensors` has those that do
    RIGHT_LOGIC = (
        "right_logic",
        NOTE,
        "The logic is right: with its rounding switched off, the kernel matches the reference.",
    )
    ROUNDING_LINE = (
        "rounding_line",
        NOTE,
        "{at} {does}: {share} of the error {where}. Without that, {it} would be off by {left}.",
    )
    WRITTEN_BY = "written_by", NOTE  # a line, and for a Triton kernel its programs
    LOGIC_UNCHECKED = (
        "logic_unchecked",
        NOTE,
        "Its logic was not checked with rounding switched off, since {why}.",
    )
    NEEDS = "needs", NOTE  # of the input, by a search
    ADVICE = "advice", NOTE

    @classmethod
    def of(cls, code: str, status: Status | None) -> "Reason":
        """The reason with this code and status. A plugin may give one that is not listed here."""
        if (listed := _BY_CODE.get(code)) and listed.status is status:
            return listed
        reason = str.__new__(cls, code)
        reason._name_, reason._value_, reason.status, reason.sentence = code, code, status, ""
        return reason

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Reason.of, (str(self), self.status)

    @property
    def rank(self) -> tuple[int, int]:
        """For sorting, from the mildest. Notes come first, and in no order."""
        return (self.status.severity, _POSITIONS.get(self, -1)) if self.status else (-1, 0)

    @property
    def is_problem(self) -> bool:
        return self.status in (WARN, FAIL, ERROR)

    @property
    def is_caveat(self) -> bool:
        return self.status is PASS and self not in (Reason.BLIND, Reason.NOTHING_JUDGED)

    @property
    def is_about_values(self) -> bool:
        position = _POSITIONS.get(self, -1)
        return _POSITIONS[Reason.FLUSHED] <= position <= _POSITIONS[Reason.FROZEN_INPUT]


_BY_CODE = {str(reason): reason for reason in Reason}
_POSITIONS = {reason: position for position, reason in enumerate(Reason)}


def status_of(reason: Reason | None) -> Status:
    return (reason and reason.status) or PASS


def severity_of(reason: Reason | None) -> tuple[int, int]:
    """For sorting elements. All failures are equally severe."""
    return reason.rank if reason and reason.status is WARN else (status_of(reason).severity, 0)


def in_order(excuses: Mapping[Reason, Value]) -> list[tuple[Reason, Value]]:
    """Excuses are tried from the mildest, so that a convention is named and not lost in a bound."""
    return [(reason, excuses[reason]) for reason in Reason if reason in excuses]
