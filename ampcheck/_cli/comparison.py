"""From a problem's and a solution's files to results, for `compare`, its batches and `explain`."""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ampcheck._cli.startup import start_workers_early
from ampcheck._emulation import NeedsCuda, is_emulating, lacks_cuda
from ampcheck._errors import InputError
from ampcheck._places import EMULATED
from ampcheck._results import Reason, Run
from ampcheck._results.review import Outcome, Review

if TYPE_CHECKING:  # they import the numerics
    from ampcheck._cli.sized import Judged
    from ampcheck._compare.kernelbench.plan import Request
    from ampcheck._compare.kernelbench.source import Settings
    from ampcheck._compare.plan import Plan
    from ampcheck._memo import Memo


@dataclass(frozen=True)
class Options:
    """Those of `ampcheck compare` that decide a verdict."""

    settings: "Settings"
    grad: bool
    may_overwrite: Sequence[str]
    keep: Sequence[str]
    assume: str | None
    effort: float
    strict: bool
    chosen: Mapping[str, Any]  # fields of a Selection
    typed: Mapping[str, Sequence[str]]  # by option, the words that a finding's command repeats


@dataclass(frozen=True)
class Comparison:
    run: Run
    plans: Sequence["Plan"]
    notes: Sequence[str]
    trouble: Outcome | None  # what cut it short
    options: Options  # with the virtual device's defaults, if that is on

    def reviewed(self) -> tuple[Review, Outcome]:
        """What is red, and the exit code with the last words. The notes come before those."""
        from ampcheck._gate.outcome import outcome_of
        from ampcheck._gate.review import review

        found, chosen = review(self.run, None, self.options.strict), self.options.chosen
        return found, self.trouble or outcome_of(found, chosen["backends"], chosen["places"])


def compare_files(
    problem: Path, solution: Path, options: Options, memo: "Memo | None" = None
) -> Comparison:
    """Raises NeedsCuda if it has to start again with the virtual device.

    `memo` keeps the problem and its runs for later solutions.
    """
    from ampcheck._backends.registry import TORCH_BACKEND

    chosen = dict(options.chosen)
    if is_emulating():
        chosen |= _when_emulating(solution, chosen)
    elif list(chosen["places"]) == [EMULATED]:
        raise NeedsCuda
    options = dataclasses.replace(options, chosen=chosen)
    backends = chosen["backends"] or [TORCH_BACKEND]
    start_workers_early(chosen | {"names": [problem], "kernel": solution, "backends": backends})
    from ampcheck._audit.selection import Selection
    from ampcheck._cli.sized import at_its_sizes
    from ampcheck._compare.kernelbench.plan import Request
    from ampcheck._compare.kernelbench.sizing import Sizer
    from ampcheck._compare.kernelbench.source import Source, require_defined
    from ampcheck._memo import Memo

    selection = dataclasses.replace(Selection(**chosen), backends=backends, jobs=1)
    ours, theirs = (Source(each, options.settings) for each in (problem, solution))
    require_defined(options.settings, [ours, theirs])
    given = options.grad, options.may_overwrite, options.keep, options.assume, options.effort
    request = Request(ours, theirs, selection, *given, _repeated(options), memo or Memo())
    is_chosen = bool(options.settings or options.typed.get("max-elements"))
    sizing = ours, selection.seed, selection.max_elements, options.assume, is_chosen
    sizer = request.memo.get(("sizer", *sizing), lambda: Sizer(*sizing))
    found = at_its_sizes(request, sizer, lambda each: _judged(each, options))
    return Comparison(*found, options)


def _judged(request: "Request", options: Options) -> "Judged":
    """At the sizes that the request's sources have."""
    from ampcheck._cli.collect import collect_comparison
    from ampcheck._cli.sized import Judged
    from ampcheck._compare.kernelbench.plan import plan_files
    from ampcheck._results.properties import with_lost_gradients

    selection, chosen = request.selection, options.chosen
    with contextlib.redirect_stdout(sys.stderr):  # the problem may print, and `--json -` must parse
        try:
            plans, notes = plan_files(request)
        except InputError as error:
            if lacks_cuda(error) and not selection.places:
                raise NeedsCuda from None
            raise
        results, trouble = collect_comparison(selection, plans)
    is_unlaunched = any(Reason.NEEDS_TRITON in each.verdict.reasons for each in results.results)
    if not selection.places and results.needs_cuda:
        raise NeedsCuda
    if not selection.places and is_unlaunched and not chosen["backends"]:
        raise NeedsCuda("The solution launches a Triton kernel, which needs a device.")
    results = dataclasses.replace(
        results,
        environment=results.environment | {"notes": notes},
        scopes=(),  # it has no specs
        results=with_lost_gradients(results.results),
    )
    return Judged(plans[0].completed(results), plans, notes, trouble)


def _when_emulating(solution: Path, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults with the virtual device. Only Triton's backend audits each configuration."""
    from ampcheck._backends.registry import TRITON_BACKEND

    backends = [TRITON_BACKEND] if b"triton" in solution.read_bytes() else []
    return {"places": chosen["places"] or [EMULATED], "backends": chosen["backends"] or backends}


def _repeated(options: Options) -> list[str]:
    """The options that a finding's command needs besides its case and dtype."""
    chosen = options.chosen
    lists = {
        "set": (),  # its place in the order. The words are those that were typed
        "may-overwrite": options.may_overwrite,
        "keep": options.keep,
        "backend": chosen["backends"],
        "place": chosen["places"],
        "require": chosen["require"],
        **options.typed,
    }
    words = [word for name, values in lists.items() for x in values for word in (f"--{name}", x)]
    return words + ["--grad"] * options.grad
