"""From a selection to the list of checks."""

import dataclasses
import fnmatch
import functools
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ampcheck._audit.searched import with_searched_cases
from ampcheck._audit.selection import Selection, posix_path
from ampcheck._backends.registry import DEFAULT_BACKEND, TORCH_BACKEND, traits_of
from ampcheck._emulation import is_emulating
from ampcheck._errors import InputError, shown_path, unknown
from ampcheck._formats import FORMATS, Format
from ampcheck._machine import usual_threads
from ampcheck._places import EMULATED
from ampcheck._results import BUNDLED_MARK, Setup
from ampcheck._results.calls import arguments_text
from ampcheck._spec.cases import Case, Spec
from ampcheck._spec.digest import case_digest
from ampcheck._spec.find import BUNDLED, find_specs, is_bundled
from ampcheck._spec.load import load_spec, load_specs
from ampcheck._usercode import Code, CodeRef, LiveCode, digest_of
from ampcheck._worker.client import Worker, worker_for

Target = tuple[str, str]  # a backend and a place


@dataclass(frozen=True)
class Check:
    """One case in one dtype. All its backends and places share one reference."""

    selection: Selection
    spec: Spec
    case: Case
    format: Format
    kernel: Code | None
    kernel_grad: Code | None

    @property
    def targets(self) -> list[Target]:
        places = self.selection.places or self.spec.places
        backends = self.selection.backends or [self._usual_backend]
        # The CPU stands in for the spec's GPU, and the virtual device does that better.
        moves = is_emulating() and not self.selection.places and "cuda" in places
        found = (
            (name, EMULATED if moves and place == "cpu" and traits_of(name).emulates else place)
            for name in backends
            for place in places
        )
        return list(dict.fromkeys(found))

    @property
    def _usual_backend(self) -> str:
        return TORCH_BACKEND if self.case.op.in_pytorch else DEFAULT_BACKEND

    @functools.cached_property
    def case_digest(self) -> str:
        return case_digest(self.spec, self.case, self.format.name)

    @property
    def out_formats(self) -> dict[str, Format]:
        """By tensor, where it is not the dtype under test."""
        stated = {name: FORMATS[dtype] for name, dtype in self.case.out_dtypes.items()}
        return self.case.op.out_formats(self.case.attrs, self.format) | stated

    def setup(self, backend: str, place: str) -> Setup:
        is_listed = {
            "backend": backend == self._usual_backend,
            "place": place in self.spec.places,
            "dtype": self.format.name in self.spec.dtypes,
        }
        kernel, grad = (str(each) if each else None for each in (self.kernel, self.kernel_grad))
        named = tuple(kind for kind, listed in is_listed.items() if not listed)
        return Setup(self.case_digest, kernel, grad, named)

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        """Each tensor and attribute in words."""
        tensors = (f"{name}: {x.words(self.format.name)}" for name, x in self.case.inputs.items())
        return *tensors, *filter(None, [arguments_text(self.case.attrs)])

    @property
    def key(self) -> tuple[str, str, str]:
        return self.spec.op, self.case.name, self.format.name

    @property
    def required(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.spec.require, *self.selection.require]))

    @property
    def threads(self) -> int:
        return self._usual_threads if self.selection.threads is None else self.selection.threads

    def with_settings(self, **changes: Any) -> "Check":
        return dataclasses.replace(self, selection=dataclasses.replace(self.selection, **changes))

    def worker(self, backend: str) -> Worker:
        isolated = not any(isinstance(each, LiveCode) for each in (self.kernel, self.kernel_grad))
        return worker_for(backend, self.threads, self.selection.timeout, isolated)

    @property
    def digest(self) -> str:
        return digest_of([self.kernel, self.kernel_grad, self.spec.reference], self.spec.path)

    def __reduce__(self) -> tuple[Any, ...]:
        """A case holds functions, so another process gets its name and loads the spec itself."""
        path = self.spec.path
        spec = Path(path.name) if is_bundled(path) else path.absolute()
        selection = dataclasses.replace(self.selection, names=(), cases=(), threads=self.threads)
        return _reload, (selection, spec, self.key, self.digest, self.kernel, self.kernel_grad)

    @property
    def _usual_threads(self) -> int:
        return usual_threads(bool(self.kernel or self.kernel_grad))

    @property
    def exhaustive(self) -> bool:
        """Whether the inputs are the whole domain: every value of a lone operand."""
        if len(self.case.inputs) != 1 or not self.case.op.pointwise:
            return False
        (x,) = self.case.inputs.values()
        altered = x.values.special or x.values.hide or x.values.scaled
        return (
            x.values.exhaustive and not altered and FORMATS[x.dtype or self.format.name].bits <= 16
        )

    @property
    def source(self) -> str:
        path = self.spec.path
        file = BUNDLED_MARK + path.name if is_bundled(path) else posix_path(path)
        return f"{file}:{self.case.line}"

    def command(self, backend: str, place: str) -> str:
        """The command line or the call that repeats this check."""
        if self.spec.command:
            return self.spec.command(self.case.name)
        spec = self.spec.op if is_bundled(self.spec.path) else shown_path(self.spec.path)
        chosen, defaults = self.selection, Selection()
        if any(isinstance(x, LiveCode) and not x.has_name for x in (self.kernel, self.kernel_grad)):
            return self._as_call(spec, backend, place)
        options = {"case": self.case.name, "dtype": self.format.name, "backend": backend}
        options["place"] = place
        for name in ("kernel", "kernel_grad", "seed", "max_elements", "timeout"):
            if (value := getattr(chosen, name)) != getattr(defaults, name):
                options[name.replace("_", "-")] = str(LiveCode(value) if callable(value) else value)
        if self.threads != self._usual_threads:
            options["threads"] = str(self.threads)
        if chosen.require:
            options["require"] = ",".join(chosen.require)
        flags = (word for name, value in options.items() for word in (f"--{name}", value))
        return shlex.join(["ampcheck", "run", spec, *flags])

    def _as_call(self, spec: str, backend: str, place: str) -> str:
        chosen = self.selection
        options = {"cases": self.case.name, "dtypes": self.format.name, "backend": backend}
        given = options | {"places": place, "seed": chosen.seed, "require": list(chosen.require)}
        words = ["kernel" if chosen.kernel else "None", repr(spec)]
        words += ["grad=grad"] * bool(chosen.kernel_grad)
        words += [f"{name}={value!r}" for name, value in given.items() if value]
        return f"ampcheck.check({', '.join(words)})"


def _reload(
    selection: Selection, path: Path, key: tuple[str, ...], digest: str, *code: Code | None
) -> Check:
    (spec, cases), (_, case, dtype) = _load(BUNDLED / path, selection.max_elements, digest), key
    check = case in cases and Check(selection, spec, cases[case], FORMATS[dtype], *code)
    if not check or check.digest != digest:
        raise InputError(
            f"{shown_path(path)}, its code or ampcheck's version is another where the "
            "check ran. All machines need the same files at the same paths, unchanged."
        )
    return check


@functools.lru_cache(maxsize=1)  # checks come spec by spec
def _load(path: Path, max_elements: int, digest: str) -> tuple[Spec, dict[str, Case]]:
    spec = with_searched_cases(load_spec(path, max_elements))
    return spec, {case.name: case for case in spec.cases}


def plan(selection: Selection) -> list[Check]:
    paths = find_specs(selection.names, selection.specs_dir)
    specs = list(map(with_searched_cases, load_specs(paths, selection.max_elements)))
    if (selection.kernel or selection.kernel_grad) and len({spec.op for spec in specs}) > 1:
        raise InputError(
            "a kernel implements one op. Name that op or its spec: run OP --kernel ..."
        )
    _require_matches(selection.cases, specs)
    kernel, kernel_grad = _code(selection.kernel), _code(selection.kernel_grad)

    def code(spec: Spec) -> tuple[Code | None, Code | None]:
        """The spec's backward belongs to the spec's kernel."""
        return (kernel, kernel_grad) if kernel else (spec.kernel, kernel_grad or spec.kernel_grad)

    return [
        Check(selection, spec, case, FORMATS[dtype], *code(spec))
        for spec in specs
        for dtype in selection.dtypes or spec.dtypes
        for case in spec.cases
        if (case.dtypes is None or dtype in case.dtypes)
        and matches(case.name, case.group, selection.cases)
    ]


def files_read(selection: Selection, checks: Sequence[Check]) -> set[Path]:
    """The specs, also those that have no case to run, and the code and tensors that they name."""
    specs = {id(check.spec): check.spec for check in checks}.values()
    code = {each for check in checks for each in (check.kernel, check.kernel_grad)}
    code |= {each for spec in specs for each in (spec.reference, spec.kernel, spec.kernel_grad)}
    found = {Path(each.module) for each in code if each} | {spec.path for spec in specs}
    for case in (case for spec in specs for case in spec.cases):
        sources = [x.values for x in case.inputs.values()]
        cotangents = case.cotangent, *case.cotangents.values()
        found |= {Path(each.file) for each in (*sources, *cotangents) if each and each.file}
    return found | {*find_specs(selection.names, selection.specs_dir)}


def _code(given: str | Callable[..., Any] | None) -> Code | None:
    if callable(given):
        return LiveCode(given)
    return CodeRef.parse(given, Path.cwd()) if given else None


def matches(case: str, group: str, patterns: Sequence[str]) -> bool:
    # A name may itself hold brackets or stars, so it also matches as plain text.
    return not patterns or any(
        name == pattern or fnmatch.fnmatchcase(name, pattern)
        for pattern in patterns
        for name in (case, group, case.partition(":")[0])
    )


def _require_matches(patterns: Sequence[str], specs: Sequence[Spec]) -> None:
    cases = [case for spec in specs for case in spec.cases]
    for pattern in patterns:
        if not any(matches(case.name, case.group, [pattern]) for case in cases):
            groups = dict.fromkeys(case.group for case in cases)
            raise InputError(f"{unknown('case', pattern, groups)} `ampcheck list OP` shows them.")
