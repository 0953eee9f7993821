"""From a selection to the list of checks."""

import fnmatch
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ampcheck._errors import InputError, shown_path, unknown
from ampcheck._formats import FORMATS, Format
from ampcheck._spec import limits
from ampcheck._spec.cases import Case, Spec
from ampcheck._spec.find import find_specs, is_bundled
from ampcheck._spec.load import load_specs
from ampcheck._usercode import CodeRef


@dataclass(frozen=True)
class Selection:
    """What the command line asks for. An empty list leaves the choice to each spec."""

    names: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    places: Sequence[str] = ()
    backends: Sequence[str] = ()
    cases: Sequence[str] = ()
    kernel: str | None = None
    kernel_grad: str | None = None
    specs_dir: Path | None = None
    seed: int = 0
    jobs: int | None = None
    max_elements: int = limits.ELEMENTS
    timeout: float = limits.SECONDS


@dataclass(frozen=True)
class Check:
    """One case in one dtype. All its backends and places share one reference."""

    selection: Selection
    spec: Spec
    case: Case
    format: Format
    kernel: CodeRef | None
    kernel_grad: CodeRef | None

    @property
    def targets(self) -> list[tuple[str, str]]:
        places = self.selection.places or self.spec.places
        return [
            (name, place) for name in self.selection.backends or ["builtin"] for place in places
        ]

    @property
    def exhaustive(self) -> bool:
        """Whether the inputs are the whole domain: every value of a lone 16-bit operand."""
        if len(self.case.inputs) != 1 or not self.case.op.pointwise:
            return False
        (x,) = self.case.inputs.values()
        return (
            x.values.exhaustive and not x.values.special and (x.dtype or self.format.name) != "fp32"
        )

    @property
    def source(self) -> str:
        path = self.spec.path
        return (
            f"{f'bundled {path.name}' if is_bundled(path) else shown_path(path)}:{self.case.line}"
        )

    def command(self, backend: str, place: str) -> str:
        """The command line that repeats this check."""
        spec = self.spec.op if is_bundled(self.spec.path) else shown_path(self.spec.path)
        chosen, defaults = self.selection, Selection()
        options = {"case": self.case.name, "dtype": self.format.name, "backend": backend}
        options["place"] = place
        for name in ("kernel", "kernel_grad", "seed", "max_elements", "timeout"):
            if (value := getattr(chosen, name)) != getattr(defaults, name):
                options[name.replace("_", "-")] = str(value)
        flags = (word for name, value in options.items() for word in (f"--{name}", value))
        return shlex.join(["ampcheck", "run", spec, *flags])


def plan(selection: Selection) -> list[Check]:
    paths = find_specs(selection.names, selection.specs_dir)
    specs = load_specs(paths, selection.max_elements)
    kernel, kernel_grad = (
        CodeRef.parse(text, Path.cwd()) if text else None
        for text in (selection.kernel, selection.kernel_grad)
    )
    if (kernel or kernel_grad) and len({spec.op for spec in specs}) > 1:
        raise InputError(
            "a kernel implements one op. Name that op or its spec: run OP --kernel ..."
        )
    _require_matches(selection.cases, specs)
    return [
        Check(
            selection,
            spec,
            case,
            FORMATS[dtype],
            kernel or spec.kernel,
            # The spec's backward belongs to the spec's kernel.
            kernel_grad or (None if kernel else spec.kernel_grad),
        )
        for spec in specs
        for dtype in selection.dtypes or spec.dtypes
        for case in spec.cases
        if (case.dtypes is None or dtype in case.dtypes) and _chosen(case, selection.cases)
    ]


def _chosen(case: Case, patterns: Sequence[str]) -> bool:
    # A name may itself hold brackets or stars, so it also matches as plain text.
    names = (case.name, case.group, case.name.partition(":")[0])
    return not patterns or any(
        name == pattern or fnmatch.fnmatchcase(name, pattern)
        for pattern in patterns
        for name in names
    )


def _require_matches(patterns: Sequence[str], specs: Sequence[Spec]) -> None:
    cases = [case for spec in specs for case in spec.cases]
    for pattern in patterns:
        if not any(_chosen(case, [pattern]) for case in cases):
            groups = dict.fromkeys(case.group for case in cases)
            raise InputError(f"{unknown('case', pattern, groups)} `ampcheck list OP` shows them.")
