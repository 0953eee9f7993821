"""What the auditor and a worker say to each other. A Verdict in reply means there is no result."""

from dataclasses import dataclass, field
from typing import Any

from ampcheck._formats import FORMATS, Array, Format, Shape
from ampcheck._results import Verdict
from ampcheck._usercode import Code, CodeRef


@dataclass(frozen=True)
class Warm:
    """Imports what is slow to import, while the auditor is busy too. Nobody reads the reply."""

    dtype: str


@dataclass(frozen=True)
class Open:
    """Imports the library and opens the place. The reply is the backend's description."""

    place: str


@dataclass(frozen=True)
class Load:
    """Imports a user's function. The reply is None, or an InputError."""

    code: Code


@dataclass(frozen=True)
class Ping:
    """Copies a tensor to the place and back. The reply is True while the place still works."""

    place: str


@dataclass(frozen=True)
class Call:
    """Runs the op forward or, with a cotangent, backward. The reply is an Answer."""

    place: str
    op: str
    inputs: dict[str, Array]
    layouts: dict[str, str | Shape]
    attrs: dict[str, Any]
    dtype: str
    out_dtypes: dict[str, str]
    input_names: tuple[str, ...]  # in order: the tensors and the Python scalars
    scalars: dict[str, float | None]  # None for an input that the case leaves out
    told_dtype: bool = False
    reference: CodeRef | None = None
    kernel: Code | None = None
    kernel_grad: Code | None = None
    cotangent: Array | None = None
    gradients: tuple[str, ...] | None = None  # the inputs to differentiate; None: every float one
    with_outputs: bool = False  # an autodiff also returns what its forward pass gave

    def format_of(self, output: str) -> Format:
        return FORMATS[self.out_dtypes.get(output, self.dtype)]


@dataclass(frozen=True, kw_only=True)
class Rows(Call):
    """Runs a binary op on each x from the bits `first` up to `last`, with every y.

    The worker makes the inputs itself. The reply is a Screened.
    """

    first: int
    last: int


@dataclass(frozen=True)
class Answer:
    tensors: dict[str, Array]
    # Reason -> detail, for ways in which the run was not what the case asked for.
    caveats: dict[str, str] = field(default_factory=dict)
    # A fault that fails every tensor, whatever its values.
    fault: Verdict | None = None
