"""Judges every backend's tensors against one reference, a block at a time and on threads."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ampcheck._formats import Array, Shape
from ampcheck._judge.decide import Subject, decide
from ampcheck._judge.figures import Figures
from ampcheck._judge.measure import Request, measure
from ampcheck._judge.pooling import Effort
from ampcheck._judge.reasons import status_of
from ampcheck._oracle.blocks import BLOCK, Block, blocks_of, cuts_hold
from ampcheck._oracle.device import Device
from ampcheck._oracle.reference import LARGE, Method, Reference, directly
from ampcheck._oracle.regions import part_of
from ampcheck._oracle.tables import Table
from ampcheck._oracle.ties import with_ties_like
from ampcheck._oracle.tuning import lean_numerics
from ampcheck._results import Status, Verdict, wrong_shape
from ampcheck._spec.schema import Limit, Tolerance
from ampcheck._tensors import input_name, is_gradient

Tensors = Mapping[str, Array]  # what one backend returned on one place
Key = tuple[int, str]  # the answer's number, and the tensor

_RUNS, _RUNS_IF_LARGE = 8, 4  # of a twin, with another luck each


@dataclass(frozen=True)
class Jury:
    reference: Reference
    tolerance: Callable[[str], Tolerance] = lambda _: "auto"
    profiled: bool = False
    threads: int = 1
    device: Device | None = None
    large: int = LARGE
    block_size: int = BLOCK

    def verdicts(self, answers: Sequence[Tensors]) -> list[dict[str, Verdict]]:
        with lean_numerics():
            return self._checked(answers)

    def _checked(self, answers: Sequence[Tensors]) -> list[dict[str, Verdict]]:
        reference = self.reference
        in_blocks = reference.size > self.large and reference.cuts is not None
        found = self._verdicts(answers, in_blocks)
        failed = any(v.status is Status.FAIL for each in found for v in each.values())
        # A trial on a few rows can miss that a user's formula counts its rows.
        if (
            in_blocks
            and failed
            and not reference.op.shape
            and not cuts_hold(reference, self.block_size)
        ):
            return self._verdicts(answers, in_blocks=False)
        return found

    def _verdicts(self, answers: Sequence[Tensors], in_blocks: bool) -> list[dict[str, Verdict]]:
        found: dict[Key, Verdict] = {}
        pending: dict[Effort, list[Key]] = defaultdict(list)
        for number, tensors in enumerate(answers):
            for name, x in tensors.items():
                if misfit := wrong_shape(x.shape, self._shape(name, in_blocks)):
                    found[number, name] = misfit
                else:
                    pending[Effort()].append((number, name))
        while pending:
            effort = next(iter(pending))
            measured = self._measured(answers, pending.pop(effort), effort, in_blocks)
            for (number, name), figures in measured.items():
                if isinstance(figures, Verdict):
                    found[number, name] = figures
                    continue
                subject = self._subject(name, answers[number][name].shape)
                found[number, name] = verdict = decide(figures, subject)
                if more := self._more_effort(effort, figures, verdict):
                    pending[more].append((number, name))
        return [{name: found[number, name] for name in each} for number, each in enumerate(answers)]

    def _more_effort(self, spent: Effort, figures: Figures, verdict: Verdict) -> Effort | None:
        """No twin condemns a kernel before its own luck has been measured."""
        by_elements = status_of(figures.finding.reason)
        if figures.pool is None or verdict.status is by_elements:
            return None
        runs = _RUNS_IF_LARGE if self.reference.is_large else _RUNS
        if not spent.sound and (by_elements is Status.PASS or figures.truncation):
            return Effort(runs, spent.eager)
        return (
            Effort(spent.sound, runs) if verdict.status is Status.FAIL and not spent.eager else None
        )

    def _shape(self, tensor: str, in_blocks: bool) -> Shape:
        if is_gradient(tensor):
            return self.reference.inputs[input_name(tensor)].shape
        if in_blocks and self.reference.cuts:
            return self.reference.cuts.outputs[tensor].shape
        return self.reference.tight[tensor].value.shape

    def _subject(self, tensor: str, shape: Shape) -> Subject:
        reference, tolerance = self.reference, self.tolerance(tensor)
        return Subject(
            shape,
            reference.format_of(tensor),
            reference.precision.working,
            reference.op.leading_axes,
            tolerance.noise if isinstance(tolerance, Limit) else None,
        )

    def _measured(
        self, answers: Sequence[Tensors], keys: Sequence[Key], effort: Effort, in_blocks: bool
    ) -> dict[Key, Figures | Verdict]:
        names = list(dict.fromkeys(name for _, name in keys))
        if not in_blocks:
            whole = Block(names, dict.fromkeys(names, ()), lambda: self.reference)
            return self._of_block(answers, keys, effort, whole)
        # Tied gradients are judged together, so a block has them all.
        names += [
            n for each in answers for n in each if self.reference.op.rivals and is_gradient(n)
        ]
        blocks = blocks_of(
            self.reference, list(dict.fromkeys(names)), self.block_size, self._method()
        )
        totals: dict[Key, Figures | Verdict] = {}
        threads = ThreadPoolExecutor(self.threads)
        try:
            for found in threads.map(
                functools.partial(self._of_block, answers, keys, effort), blocks
            ):
                for key, new in found.items():
                    old = totals.get(key)
                    adds = isinstance(old, Figures) and isinstance(new, Figures)
                    totals[key] = old + new if adds else new  # type: ignore[operator]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return totals

    def _method(self) -> Method:
        """The quickest way to a block's tight bound."""
        return Table(self.reference) if Table.suits(self.reference) else self.device or directly

    def _of_block(
        self, answers: Sequence[Tensors], keys: Sequence[Key], effort: Effort, block: Block
    ) -> dict[Key, Figures | Verdict]:
        shared, found = block.make(), dict[Key, Figures | Verdict]()
        for number, tensors in enumerate(answers):
            regions = {name: block.regions[name] for name in block.tensors if name in tensors}
            parts = {name: part_of(tensors[name], region) for name, region in regions.items()}
            beside = parts if shared is not self.reference else tensors
            reference = with_ties_like(shared, beside)
            for name in (name for name in parts if (number, name) in keys):
                shape = tensors[name].shape
                corner = tuple(span.start or 0 for span in regions[name]) or (0,) * len(shape)
                profiled = self.profiled and shared is self.reference
                request = Request(name, shape, corner, self.tolerance(name), effort, profiled)
                misfit = _wrong_dtype(parts[name], reference, name)
                found[number, name] = misfit or measure(parts[name], reference, request)
        return found


def judge(got: Array, reference: Reference, tensor: str, tolerance: Tolerance = "auto") -> Verdict:
    return Jury(reference, lambda _: tolerance).verdicts([{tensor: got}])[0][tensor]


def _wrong_dtype(got: Array, reference: Reference, tensor: str) -> Verdict | None:
    expected = reference.tight[tensor].value
    wanted = reference.format_of(tensor).dtype if expected.dtype.kind == "f" else expected.dtype
    # Frameworks differ on the width of an index.
    if got.dtype != wanted and not (got.dtype.kind in "iu" and wanted.kind in "iu"):
        return Verdict(Status.FAIL, "wrong_dtype", f"The dtype is {got.dtype}, not {wanted}.")
    return None
