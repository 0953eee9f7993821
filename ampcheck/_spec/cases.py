"""A spec as the rest of the program sees it: checked, with sweeps and defaults worked out."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ampcheck._errors import shortened
from ampcheck._floors import Floor
from ampcheck._formats import Array, Shape
from ampcheck._layouts import Layout
from ampcheck._memo import Memo
from ampcheck._ops import Op
from ampcheck._results import Origin
from ampcheck._spec.schema import Cotangent, Tolerance, Tolerances, Values
from ampcheck._tensors import cotangent_name, is_gradient
from ampcheck._usercode import Code


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    values: Values  # its `file` is an absolute path
    dtype: str | None = None  # None: the dtype under test
    layout: Layout = "contiguous"
    make: Callable[[], Array] | None = None  # in place of `values`, for a case that no file has

    def words(self, dtype: str) -> str:
        """As in `bf16 [4, 64], transposed, uniform: [0, 1]`."""
        layout = self.layout if isinstance(self.layout, str) else "strides of its own"
        stated = {} if self.make else self.values.model_dump(exclude_defaults=True)
        values = (shortened(f"{key}: {x}") for key, x in stated.items())
        parts = [f"{self.dtype or dtype} {list(self.shape)}", layout * (layout != "contiguous")]
        return ", ".join(filter(None, [*parts, *values]))


@dataclass(frozen=True)
class Case:
    name: str
    group: str  # the name in the file, which the cases of one sweep or template share
    line: int
    op: Op
    inputs: dict[str, Tensor]  # in the op's order
    attrs: dict[str, Any]  # with defaults filled in, and the inputs that are scalars or None
    cotangent: Cotangent
    tolerances: tuple[Tolerances, ...]  # the most specific first
    dtypes: list[str] | None
    out_dtypes: dict[str, str]  # by tensor, where it is not the dtype under test
    length: int | None  # of the axis that the op works along, if it has one
    gradients: tuple[str, ...] | None = None  # the inputs to differentiate; None: every float one
    origin: Origin | None = None
    # By output, in place of `cotangent`. None: the output has no gradient.
    cotangents: dict[str, Cotangent | None] = field(default_factory=dict)
    searches: bool = False  # whether more cases are made from it, in other sizes
    is_variation: bool = False  # nobody asked for it, so either function may refuse it
    values_of: "Case | None" = None  # whose inputs and cotangents it has, in other layouts
    made_up: bool = False  # so are its values. It is dropped if the reference is unsound on them
    extreme: bool = False  # its values are meant to provoke gross faults, and only those count
    floors: Mapping[str, Floor] = field(default_factory=dict)  # by tensor, for an extreme case
    forward: Any = None  # a search's run of the reference. With it, the case is screened first
    checks_logic: bool = False  # a variation gets an exact run if it fails, and with this always
    seconds: float | None = None  # that an interpreter may spend on it, if not the usual
    # Whether the kernel may get these tensors in place of the case's own.
    allows: Callable[[Mapping[str, Array]], bool] = lambda _: True
    constants: Collection[str] = ()  # inputs that a kernel may take to be the same in every call
    may_overwrite: Collection[str] = ()  # inputs that a kernel may destroy, and "cotangents"
    memo: Memo = Memo()  # noqa: RUF009  (it is frozen) For the runs of `op`, if kernels share them

    def layouts(self, outputs: Iterable[str] = ()) -> dict[str, Layout]:
        """Those of the inputs, and of these outputs' cotangents."""
        incoming = {name: self.cotangents.get(name, self.cotangent) for name in outputs}
        found = {name: tensor.layout for name, tensor in self.inputs.items()}
        return found | {cotangent_name(name): x.layout for name, x in incoming.items() if x}

    def tolerance(self, dtype: str, tensor: str) -> Tolerance:
        direction = "grad" if is_gradient(tensor) else "forward"
        found = (each.lookup(dtype, direction) for each in self.tolerances)
        return next(filter(None, found), "auto")


@dataclass(frozen=True)
class Spec:
    path: Path
    op: str
    dtypes: list[str]
    places: list[str]
    cases: list[Case]
    reference: Code | None
    kernel: Code | None
    kernel_grad: Code | None
    # For a spec that no file has: from a case's name to the words that repeat it.
    command: Callable[[str], str] | None = None
    require: tuple[str, ...] = ()  # the properties that the kernel must have
    # The tensors that fail on a comparison's example, which runs first. Its rows say why.
    failing: set[str] = field(default_factory=set, compare=False)
    # By case, the references that are kept for other cases with the same values, and their judges.
    references: dict[str, Any] = field(default_factory=dict, compare=False)
    judges: dict[Any, Any] = field(default_factory=dict, compare=False)
