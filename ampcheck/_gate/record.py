"""What a baseline holds: known findings, and which kernels were measured."""

import itertools
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ampcheck._machine import LIBRARY_DEFAULT
from ampcheck._results import Status
from ampcheck._results.calls import call_name
from ampcheck._spec.scalars import Real, Whole
from ampcheck._spec.schema import Model

FORMAT = 4
_OrEmpty = BeforeValidator(lambda value: value or {})


class Entry(Model):
    status: Status
    reason: str | None = None
    cause: str | None = None
    behind: tuple[str, ...] = ()  # its further reasons
    needs: tuple[str, ...] = ()  # what the input of a search must have changed to show it
    # What the release that wrote it did not record: `cause`, `figures`, or reasons it may have had.
    unknown: tuple[str, ...] = ()
    noise: Real | None = None
    error: Real | None = None
    outside: Whole | None = None
    unbounded: Whole | None = None
    varies: bool = False
    max_abs: Real | None = None  # only where it varies
    spec: str | None = None  # unless it is bundled
    note: str | None = None


class Measured(Model):
    """What one check measured, and with what."""

    tensors: list[str]
    digest: str | None = None  # of the case
    spec: str | None = None  # unless it is bundled
    kernel: str | None = None
    kernel_grad: str | None = None
    named: tuple[Literal["backend", "place", "dtype"], ...] = ()  # on the command line only
    required: tuple[str, ...] = ()
    one_cotangent: bool = False


# `op/backend/place/dtype` -> its directions
Kernels = Annotated[dict[str, list[Literal["forward", "grad"]]], _OrEmpty]


class Called(Model):
    """A test's call. The first keys are its `Options`."""

    cases: tuple[str, ...] = ()
    effort: Real = 1
    keep: tuple[str, ...] = ()
    assume: str | None = None
    may_overwrite: tuple[str, ...] = ()
    strict: bool = False
    arguments: str | None = None
    values: str | None = None
    catalogue: str | None = None
    noise: dict[str, Real] = Field(default={})  # of the rows that passed, where it is over 1
    logic: tuple[str, ...] = ()  # the tensors whose logic was checked on the example
    note: str | None = None
    # In the file, these are among the baseline's own, and their keys begin with the call's name.
    findings: dict[str, Entry] = Field(default={})
    measured: Kernels = Field(default={})
    unsupported: Kernels = Field(default={})
    checks: dict[str, Measured] = Field(default={})


SECTIONS = ("findings", "measured", "unsupported", "checks")


class Baseline(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Whole
    seed: Whole
    threads: Annotated[Whole, Field(ge=0)] | Literal["auto"] = LIBRARY_DEFAULT
    catalogue: str | None = None  # the digest of the bundled specs
    note: str | None = None
    findings: Annotated[dict[str, Entry], _OrEmpty] = {}
    measured: Kernels = {}
    unsupported: Kernels = {}
    # Those that were measured element by element only, and so have no noise on record.
    unpooled: Kernels = {}
    # Those that were last run on the bundled specs of an earlier `catalogue`.
    outdated: Annotated[list[str], BeforeValidator(lambda value: value or [])] = []
    checks: Annotated[dict[str, Measured], _OrEmpty] = {}  # by `op/case/backend/place/dtype`
    calls: Annotated[dict[str, Called], _OrEmpty] = {}  # by their names
    end: bool = True  # the last line, so that a cut shows

    def calls_of(self, test: str) -> dict[str, Called]:
        names = (call_name(test, number) for number in itertools.count(1))
        return {x: self.calls[x] for x in itertools.takewhile(self.calls.__contains__, names)}
