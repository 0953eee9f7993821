"""The result record."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from ampcheck._results.coverage import Scope, Setup
from ampcheck._tensors import is_gradient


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
BUNDLED_MARK = "<bundled>/"
BLIND, NOTHING_JUDGED = "blind", "nothing_judged"
ONE_COTANGENT, DETACHED_OUTPUT = "one_cotangent", "detached_output"
OUTPUT_OVERWRITTEN, UNREPEATABLE = "output_overwritten", "unrepeatable"
FORWARD_ONLY, GRADIENT_LOST, FROZEN_INPUT = "forward_only", "gradient_lost", "frozen_input"
# What can be required of a kernel. Each is a field of a verdict.
PROPERTIES = DETERMINISTIC, BATCH_INVARIANT = "deterministic", "batch_invariant"
NOT_DETERMINISTIC, NOT_BATCH_INVARIANT = "not_deterministic", "not_batch_invariant"
READ_OUTSIDE, WROTE_OUTSIDE, RACE = "read_outside", "wrote_outside", "race"
# These skip one case, where other skips are of a whole place.
NO_HUGE_STRIDES, TOO_LARGE = "no_huge_strides", "too_large"
NEEDS_TRITON, NO_TRITON_KERNEL = "needs_triton", "no_triton_kernel"
CONFIGURATION_SKIPPED, TRITON_INTERPRET = "configuration_skipped", "triton_interpret"


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    got: float
    expected: float


@dataclass(frozen=True)
class Verdict:
    status: Status
    reason: str | None = None  # a short, stable code
    detail: str | None = None  # a sentence for people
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
    worst: Element | None = None
    next_worst: tuple[Element, ...] = ()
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
    caveats: tuple[str, ...] = ()  # ways in which the run was not what the case asked for
    behind: tuple[str, ...] = ()  # the reasons that it would have without the fault in `reason`
    # The relative L2 error that quantising the inputs has caused. No verdict depends on it.
    quantization_error: float | None = None
    interpreted: bool | None = None  # for Triton kernels: in the interpreter, or compiled

    def behind_fault(self, fault: "Verdict") -> "Verdict":
        """The fault is what is reported. The figures and reasons stay, for a baseline."""
        own = (self.reason,) if self.is_finding and self.reason else ()
        return replace(
            self,
            status=fault.status,
            reason=fault.reason,
            detail=fault.detail,
            worst=None,
            next_worst=(),
            behind=(*fault.behind, *own, *self.behind),
        )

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
        return judged and self.reason != NOTHING_JUDGED

    @property
    def is_absent(self) -> bool:
        """Skipped for what this machine lacks. A case that is too large is so on every machine."""
        return self.status is Status.SKIPPED and self.reason != TOO_LARGE

    @property
    def is_forward_only(self) -> bool:
        """For a gradient: whether the user's kernel has none here, and did not say so."""
        return FORWARD_ONLY in self.caveats

    def failing(self, reason: str, detail: str) -> "Verdict":
        """With one more fault, that no element is to blame for. A failure keeps its reason."""
        if self.status is Status.FAIL:
            return replace(self.noting(detail), behind=(*self.behind, reason))
        return self.behind_fault(Verdict(Status.FAIL, reason, detail))

    def with_caveats(self, caveats: Mapping[str, str]) -> "Verdict":
        """By reason, each with its detail. The last matters most."""
        if not caveats:
            return self
        noted, reason = self.noting(" ".join(caveats.values())), self.reason or [*caveats][-1]
        return replace(noted, reason=reason, caveats=(*self.caveats, *caveats))

    def noting(self, note: str) -> "Verdict":
        return replace(self, detail=" ".join(filter(None, [self.detail, note])))


@dataclass(frozen=True)
class Origin:
    """Where in a model a captured case comes from."""

    calls: int
    modules: tuple[str, ...]  # the values are from the first
    statistics: tuple[str, ...]  # the tensors that are drawn from statistics, not the model's own
    witness: bool = True  # False if the reference is the captured call itself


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
    captured: Origin | None = None
    setup: Setup | None = None
    required: tuple[str, ...] = ()  # of PROPERTIES

    @property
    def id(self) -> str:
        return "/".join((self.op, self.case, self.backend, self.place, self.dtype, self.tensor))

    @property
    def direction(self) -> str:
        return "grad" if is_gradient(self.tensor) else "forward"

    @property
    def spec_file(self) -> str | None:
        """None for a bundled spec."""
        file = self.source.rpartition(":")[0]
        return None if file.startswith(BUNDLED_MARK) else file or None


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
