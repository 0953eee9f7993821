"""A call of a kernel, and its answer. A Verdict in place of an answer says why there is none."""

import enum
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ampcheck._exact import ExactRun
from ampcheck._formats import FORMATS, Array, Format, format_of
from ampcheck._layouts import Layout
from ampcheck._results import Finding, Status, Verdict
from ampcheck._tensors import cotangent_name, mutated_name
from ampcheck._usercode import Code

ALLOCATIONS = "what the kernel allocates"  # no tensor can have this name
OTHER_DTYPES = "The library does not combine dtypes as the captured call did."

Tensors = dict[str, Array]


class Step(enum.Enum):
    """One call of a series. Its tensors are those of the step before, with new values."""

    OWN = enum.auto()  # the case's values
    PERTURBED = enum.auto()  # other values, which are not judged
    PERTURBED_ELSEWHERE = enum.auto()  # the same in other tensors
    INTERLEAVED = enum.auto()  # OWN, with a PERTURBED forward pass before its backward
    FOR_GRADIENTS = enum.auto()  # OWN, forward only, but on inputs that require gradients
    FROZEN = enum.auto()  # OWN, with other inputs frozen. These are calls outside the series


@dataclass(frozen=True)
class Call:
    """Runs the op forward or, with cotangents, backward. The reply is an Answer."""

    place: str
    op: str
    dtype: str
    input_names: tuple[str, ...]  # in order: the tensors and the Python scalars
    attrs: dict[str, Any]
    inputs: dict[str, Array] = field(default_factory=dict)
    scalars: dict[str, float | None] = field(default_factory=dict)  # None: the case leaves it out
    layouts: dict[str, Layout] = field(default_factory=dict)
    out_dtypes: dict[str, str] = field(default_factory=dict)
    told_dtype: bool = False
    reference: Code | None = None
    kernel: Code | None = None
    kernel_grad: Code | None = None
    in_pytorch: bool = False  # whether `reference` is a PyTorch function
    outputs: tuple[str, ...] = ()  # the reference's names for what it returns
    first_label: str | None = None  # the key of `out`, if the reference returns a mapping
    mutates: tuple[str, ...] = ()  # the inputs that the kernel is meant to change
    may_overwrite: Collection[str] = ()  # those that it may destroy, and "cotangents"
    cotangents: dict[str, Array] = field(default_factory=dict)  # by output
    gradients: tuple[str, ...] | None = None  # the inputs to differentiate; None: every float one
    with_outputs: bool = False  # an autodiff also returns what its forward pass gave
    steps: tuple[Step, ...] = (Step.OWN,)  # the answer is that of the first on the case's values
    constants: Collection[str] = ()  # the inputs that are never perturbed
    inference: bool = False  # autodiff is switched off for a forward call
    may_compile: bool = True  # False for a call that is not worth a compiler's time
    without: tuple[str, ...] = ()  # the library's precision flags that are turned off for it
    # For experiments: the tensors that lie between zeros and not NaNs, and `ALLOCATIONS`.
    zeroed: tuple[str, ...] = ()
    exact: ExactRun | None = None  # for `execute_exactly`
    tuning: int = 0  # which of `Answer.tunings` to take
    seconds: float = math.inf  # of estimated work that an interpreter may spend on all the steps
    # What the kernel may decline by raising: any inputs, an op's later options, or mixed dtypes.
    may_refuse: Literal["inputs", "options", "dtypes"] | None = None

    @property
    def code(self) -> Code | None:
        """The user's function that this call runs."""
        return (self.kernel_grad if self.cotangents else None) or self.kernel

    @property
    def values(self) -> Tensors:
        return self.inputs | {cotangent_name(name): x for name, x in self.cotangents.items()}

    @property
    def written(self) -> dict[str, str]:
        """The inputs in `mutates`, by their names as outputs."""
        return {mutated_name(name): name for name in self.mutates}

    @property
    def floats(self) -> list[str]:
        return [name for name, x in self.inputs.items() if format_of(x)]

    def may_change(self, tensor: str) -> bool:
        """Whether the kernel may write to this input or cotangent."""
        name = tensor if tensor in self.inputs else "cotangents"
        return tensor in self.mutates or name in self.may_overwrite

    def format_of(self, output: str) -> Format:
        if output in self.out_dtypes:
            return FORMATS[self.out_dtypes[output]]
        return FORMATS[self.dtype].stored


@dataclass(frozen=True)
class History:
    """What the other steps of a series showed."""

    repeats: Mapping[str, bool] = field(default_factory=dict)  # by tensor: the same bits each time?
    others: Mapping[Step, Tensors] = field(default_factory=dict)  # answers with other bits
    stale: Collection[str] = ()  # the tensors whose bits are the same as for the perturbed inputs
    overwritten: Collection[str] = ()  # those that a later call changed
    # Those inputs, if some tensor is stale or the calls on them gave different bits. In the
    # second case, what each gave.
    perturbed: Mapping[str, Array] = field(default_factory=dict)
    on_perturbed: Sequence[Tensors] = ()


@dataclass(frozen=True)
class Answer:
    tensors: Tensors
    findings: tuple[Finding, ...] = ()  # what the worker saw. They hold for every tensor
    # Outputs whose cotangents the gradients leave out: because the backward takes only one,
    unchecked: tuple[str, ...] = ()
    # or because the kernel has cut them off from autodiff.
    detached: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()  # outputs that the reference lacks
    history: History = History()
    interpreted: bool | None = None  # None if no Triton kernel was launched
    work: float = 0  # the seconds that an interpreter estimates for one call, under each tuning
    tunings: tuple[str, ...] = ()  # each choice of autotune configurations, in words
    tuned: Mapping[int, "Answer | Verdict"] = field(default_factory=dict)  # under those that differ
    # The library's precision flags that were on, each with what it is and how to turn it off.
    flags: dict[str, tuple[str, str]] = field(default_factory=dict)

    @property
    def fault(self) -> Verdict | None:
        """What fails every tensor, whatever its values."""
        faults = tuple(each for each in self.findings if each.reason.status is Status.FAIL)
        return Verdict(faults) if faults else None

    def plus(self, *findings: Finding) -> "Answer":
        return replace(self, findings=(*self.findings, *findings))
