"""The result record."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, TypeVar

from ampcheck._results.calls import Call, Ending, within
from ampcheck._results.findings import Element, Finding, Picture
from ampcheck._results.reasons import Reason, Status, status_of
from ampcheck._results.wording import cause_of, detail_of
from ampcheck._tensors import is_gradient

__all__ = ["Element", "Finding", "Reason", "Status"]  # besides what is defined here

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")

BUNDLED_MARK = "<bundled>/"
# What can be required of a kernel. Each is a field of a verdict.
PROPERTIES = DETERMINISTIC, BATCH_INVARIANT = "deterministic", "batch_invariant"
# What a comparison left out of its own accord, and says so. The kernel is not to blame.
_LEFT_OUT = {Reason.NOT_VARIED, Reason.VARIED, Reason.EXCLUDED}
_LEFT_OUT |= {Reason.REFERENCE_RAISED, Reason.REFERENCE_UNSOUND, Reason.NOT_COMPARED}
_TOO_LARGE = Reason.TOO_LARGE, Reason.STATED_SIZE_ONLY


class Logic(StrEnum):
    """What a run of the kernel without its roundings showed."""

    RIGHT = "right"
    WRONG = "wrong"
    UNCHECKED = "unchecked"


@dataclass(frozen=True)
class Verdict:
    """A tensor's findings and figures. The worst finding decides; without one, it is a pass."""

    findings: tuple[Finding, ...] = ()
    max_abs: float | None = None
    max_rel: float | None = None
    max_ulp: float | None = None
    budget_used: float | None = None
    rel_l2: float | None = None
    noise: float | None = None  # the L2 error over that of one rounding
    gain: float | None = None  # the systematic relative error
    detects: float | None = None  # the least uniform relative error that would have been flagged
    judged: int | None = None
    unjudged: int | None = None
    blind: int | None = None
    elements: tuple[Element, ...] = ()  # the worst few, worst first
    picture: Picture | None = field(default=None, compare=False)  # only of a finding
    # For a baseline. These three count against the tolerance or the tight budget, without the room
    # for declared roundings and tensor cores. One NaN makes `budget_used` infinite, so the last two
    # tell how the rest of the tensor fares.
    outside: int | None = None
    unbounded: int | None = None
    finite_budget_used: float | None = None
    varies: bool | None = None  # whether a second run gave other bits; only findings are rerun
    deterministic: bool | None = None  # a repeated call gave the same bits
    batch_invariant: bool | None = None  # a row gave the same bits alone as in its batch
    # For an exhaustive case: (an input, the most ULPs in its range of inputs), ascending.
    profile: tuple[tuple[float, float], ...] = ()
    # The relative L2 error that quantising the inputs has caused. No verdict depends on it.
    quantization_error: float | None = None
    interpreted: bool | None = None  # for Triton kernels: in the interpreter, or compiled
    logic: Logic | None = None  # None if no such run was due
    work: float = field(default=0, compare=False)  # that it estimates, in seconds. No file has it

    @classmethod
    def of(cls, reason: Reason, /, said: str | None = None, **facts: Any) -> "Verdict":
        """One finding and no figures, as for a kernel that gave no result."""
        return cls((Finding(reason, facts, said=said),))

    def plus(self, *findings: Finding) -> "Verdict":
        return replace(self, findings=(*self.findings, *findings)) if findings else self

    @cached_property
    def ranked(self) -> list[Finding]:
        """The findings, worst first."""
        return sorted(self.findings, key=lambda finding: finding.reason.rank, reverse=True)

    @property
    def reasons(self) -> list[Reason]:
        """Worst first, each once, and without the notes."""
        return list(dict.fromkeys(each.reason for each in self.ranked if each.reason.status))

    @cached_property
    def reason(self) -> Reason | None:
        return next(iter(self.reasons), None)

    @property
    def status(self) -> Status:
        return status_of(self.reason)

    @property
    def detail(self) -> str | None:
        return detail_of(self.ranked)

    @property
    def cause(self) -> str | None:
        """What a baseline knows the fault in `reason` by."""
        return cause_of(self.ranked[0]) if self.findings else None

    @property
    def behind(self) -> tuple[Reason, ...]:
        """The problems besides the one in `reason`."""
        return tuple(reason for reason in self.reasons[1:] if reason.is_problem)

    @property
    def caveats(self) -> tuple[Reason, ...]:
        return tuple(reason for reason in reversed(self.reasons) if reason.is_caveat)

    @property
    def needs(self) -> tuple[str, ...]:
        """For a finding of a search, what an input must have changed to show it."""
        return tuple(x for each in self.findings for x in each.facts.get("changes", ()))

    @property
    def worst(self) -> Element | None:
        """The worst element, unless `reason` is a fault that no element is to blame for."""
        is_shown = not (self.reason and self.reason.is_problem) or self.reason.is_about_values
        return self.elements[0] if self.elements and is_shown else None

    @property
    def next_worst(self) -> tuple[Element, ...]:
        return self.elements[1:] if self.worst and self.is_finding else ()

    @property
    def badness(self) -> tuple[int, float]:
        """Findings within their budgets come after the others, in the order of their noise."""
        used = self.budget_used or 0
        if self.is_finding and self.noise and used <= 1:
            used = 1 - 1 / self.noise
        return self.status.severity, used

    @property
    def is_finding(self) -> bool:
        return self.status in (Status.WARN, Status.FAIL, Status.ERROR)

    @property
    def measured(self) -> bool:
        judged = self.status in (Status.PASS, Status.WARN, Status.FAIL)
        return judged and self.reason is not Reason.NOTHING_JUDGED

    @property
    def is_left_out(self) -> bool:
        """Whether it stands for a variation or an argument that a comparison left out."""
        return self.reason in _LEFT_OUT

    @property
    def is_absent(self) -> bool:
        """Skipped for what this machine lacks. A case that is too large is so on every machine."""
        is_everywhere = self.is_left_out or self.reason in _TOO_LARGE
        return self.status is Status.SKIPPED and not is_everywhere

    @property
    def is_gap(self) -> bool:
        """Whether no 16-bit kernel ran."""
        return self.status is Status.UNSUPPORTED or Reason.FP32_FALLBACK in self.caveats

    @property
    def is_forward_only(self) -> bool:
        """For a gradient: whether the user's kernel has none here, and did not say so."""
        return self.status is Status.UNSUPPORTED and Reason.FORWARD_ONLY in self.caveats


@dataclass(frozen=True)
class Origin:
    """Where in a model a captured case comes from."""

    calls: int
    modules: tuple[str, ...]  # the values are from the first
    statistics: tuple[str, ...]  # the tensors that are drawn from statistics, not the model's own
    witness: bool = True  # False if the reference is the captured call itself
    partial: bool = False  # the capture missed a part of its script, or a later one has not ended


@dataclass(frozen=True)
class Setup:
    """How one check was made."""

    digest: str  # of the case's shapes, values, layouts, attributes and tolerances
    kernel: str | None = None
    kernel_grad: str | None = None
    # Of `backend`, `place` and `dtype`, those that the spec would not have chosen by itself.
    named: tuple[str, ...] = ()


@dataclass(frozen=True)
class Result:
    op: str
    case: str
    backend: str
    place: str
    dtype: str
    tensor: str
    verdict: Verdict
    kernel: str | None = None  # the user's function, if it ran in place of the backend's op
    coverage: str = "sampled"  # `exhaustive` if the figures hold for every input value
    length: int | None = None  # of the axis that the op works along
    source: str = ""  # the case's `file:line`
    command: str = ""  # repeats this check
    module: str | None = None  # in a model that is compared layer by layer
    # The relative L2 distance of that module's input from its input in the reference's own run.
    inherited_error: float | None = None
    captured: Origin | None = None
    setup: Setup | None = None
    required: tuple[str, ...] = ()  # of PROPERTIES
    inputs: tuple[str, ...] = ()  # for a finding, each input in words
    call: str | None = None  # under pytest, the name of the test's call that gave it
    sizes: dict[str, int] | None = field(default=None, hash=False)  # that a problem was shrunk to

    @property
    def id(self) -> str:
        return "/".join(
            (self.subject, self.case, self.backend, self.place, self.dtype, self.tensor)
        )

    @property
    def subject(self) -> str:
        """The op, and the call that it is from."""
        return within(self.call, self.op) if self.call else self.op

    @property
    def direction(self) -> str:
        return "grad" if is_gradient(self.tensor) else "forward"

    @property
    def commands(self) -> list[str]:
        """One that repeats the result, and one that looks for its cause."""
        explain = re.sub("^ampcheck (run|compare) ", "ampcheck explain ", self.command)
        if self.module is not None:
            explain = explain.replace("ampcheck.compare(", "ampcheck.explain(", 1)
        return list(dict.fromkeys(filter(None, [self.command, explain])))

    @property
    def spec_file(self) -> str | None:
        """None for a bundled spec."""
        file = self.source.rpartition(":")[0]
        return None if file.startswith(BUNDLED_MARK) else file or None


@dataclass(frozen=True)
class Scope:
    """A selection, as a results file keeps it. An empty list leaves the choice to each spec."""

    paths: tuple[str, ...]  # specs and their folders
    ops: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    places: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Shard:
    number: int  # from 1
    count: int
    whole: str  # a digest of the checks of all shards together
    modules: tuple[tuple[str, str], ...] = ()  # that users' code imported: name, digest or version


@dataclass(frozen=True)
class Run:
    environment: dict[str, Any]
    results: list[Result]
    complete: bool = True  # False if the run was cut short
    all_cases: bool = False  # True if no case of its specs was left out
    shards: tuple[Shard, ...] = ()  # that the results come from
    scopes: tuple[Scope, ...] = ()  # what was asked for
    calls: dict[str, Call] = field(default_factory=dict)  # under pytest, by their names
    tests: dict[str, Ending] = field(default_factory=dict)

    @property
    def present(self) -> list[Result]:
        """Without those of a place that is not on this machine, which say nothing."""
        return [result for result in self.results if not result.verdict.is_absent]

    @property
    def needs_cuda(self) -> bool:
        """Whether the code under test asked for CUDA on a machine that has none."""
        return any(Reason.NEEDS_CUDA in result.verdict.reasons for result in self.results)

    @property
    def missing_shards(self) -> list[Shard]:
        wholes = dict.fromkeys((each.count, each.whole) for each in self.shards)
        needed = (Shard(n + 1, count, whole) for count, whole in wholes for n in range(count))
        found = {replace(each, modules=()) for each in self.shards}
        return [each for each in needed if each not in found]

    @property
    def changed_modules(self) -> list[str]:
        """Those that were not the same in all shards of one run."""
        seen = {(each.whole, *module) for each in self.shards for module in each.modules}
        counts = Counter((whole, name) for whole, name, _ in seen)
        return sorted({name for (_, name), count in counts.items() if count > 1})

    @property
    def has_every_case(self) -> bool:
        return self.all_cases and not self.missing_shards

    @property
    def seeds(self) -> set[int | None]:
        """None for a part that has no seed, or something else in its place."""
        parts = [self.environment, *self.environment.get("merged_with", [])]
        return {part["seed"] if type(part.get("seed")) is int else None for part in parts}

    @property
    def catalogue(self) -> str | None:
        """The digest of the bundled specs."""
        found = self.environment.get("catalogue")
        return found if isinstance(found, str) else None


def worst_of(results: Iterable[Result]) -> Result:
    return max(results, key=lambda result: result.verdict.badness)


def grouped(results: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups
