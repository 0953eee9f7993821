"""Judges every backend's tensors against one reference, a block at a time and on threads."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ampcheck._floors import Floor
from ampcheck._formats import Array, Shape, format_of
from ampcheck._judge.figures import Figures
from ampcheck._judge.measure import Request, measure, pool_again
from ampcheck._judge.quick import passed_quickly
from ampcheck._judge.rules import TensorInfo, decide
from ampcheck._judge.scope import in_bytes, in_due_format, wrong_dtype, wrong_shape
from ampcheck._oracle.blocks import BLOCK, Block, blocks_of, cuts_hold
from ampcheck._oracle.device import Device
from ampcheck._oracle.evidence import Evidence, TwinRuns
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.oracles import evidence_for
from ampcheck._oracle.reference import LARGE, Method, Reference, directly
from ampcheck._oracle.regions import part_of
from ampcheck._oracle.tables import Table
from ampcheck._oracle.ties import with_ties_like
from ampcheck._oracle.tuning import keep_freed_memory, single_threaded_blas
from ampcheck._results import Status, Verdict
from ampcheck._results.reasons import status_of
from ampcheck._spec.schema import Limit, Tolerance
from ampcheck._tensors import OUT, input_name, is_gradient

Tensors = Mapping[str, Array]  # what one backend returned on one place
Key = tuple[int, str]  # the answer's number, and the tensor
Measure = Callable[[Array, Evidence, Request], Figures]
Measured = dict[Key, Figures | Verdict]  # a verdict for the wrong dtype
Pass = Callable[[Mapping[Key, Measure], TwinRuns], Measured]

_RUNS, _RUNS_IF_LARGE = 8, 4  # of a twin, each with other random roundings


@dataclass(frozen=True)
class _Part:
    """What one block has of one answer's tensor."""

    key: Key
    got: Array
    evidence: Evidence
    request: Request

    def measured(self, wanted: Mapping[Key, Measure], twin_runs: TwinRuns) -> Measured:
        got, evidence = self.got, self.evidence
        misfit = wrong_dtype(got, evidence.estimate.value, evidence.format)
        request = dataclasses.replace(self.request, twin_runs=twin_runs)
        return {self.key: misfit or wanted[self.key](got, evidence, request)}


@dataclass(frozen=True)
class Judge:
    reference: Reference
    tolerance: Callable[[str], Tolerance] = lambda _: "auto"
    profiled: bool = False
    threads: int = 1
    device: Device | None = None
    floors: Mapping[str, Floor] = dataclasses.field(default_factory=dict)  # by tensor
    large: float = LARGE
    block_size: int = BLOCK
    # Twins run in full only for a kernel that needs them. That changes no clear verdict.
    takes_shortcuts: bool = True
    # Whether a tensor may have a quick pass, which does not say how sharp the check was.
    is_brief: bool = False
    # For a reference that has no cuts: (it, the tensors, a size) -> blocks of its results.
    slices: Callable[[Reference, Sequence[str], int], Iterable[Block]] | None = None

    def verdicts(self, answers: Sequence[Tensors]) -> list[dict[str, Verdict]]:
        keep_freed_memory()
        answers = [
            {name: in_due_format(x, self.reference, name) for name, x in each.items()}
            for each in answers
        ]
        with single_threaded_blas():
            found = self._verdicts(answers)
            if self._must_confirm_on_cpu(found.values()):
                return dataclasses.replace(self, device=None).verdicts(answers)
            doubts_cuts = self._must_confirm_cuts(found.values())
            if doubts_cuts and not cuts_hold(self.reference, self.block_size):
                return dataclasses.replace(self, large=math.inf).verdicts(answers)
        for key in found.keys() & {(number, OUT) for number in range(len(answers))}:
            error = self.reference.quantization_error
            found[key] = dataclasses.replace(found[key], quantization_error=error)
        return [{name: found[number, name] for name in each} for number, each in enumerate(answers)]

    @property
    def in_blocks(self) -> bool:
        return self.reference.size > self.large and self.reference.cuts is not None

    @lazy
    def _quickest(self) -> Method:
        return Table(self.reference) if Table.suits(self.reference) else self.device or directly

    def _must_confirm_on_cpu(self, verdicts: Iterable[Verdict]) -> bool:
        """No finding rests on the GPU's reference, and no pass on one that was found wanting."""
        if not (self.device and self.device.was_believed):
            return False
        return self.device.disagreed or any(each.is_finding for each in verdicts)

    def _must_confirm_cuts(self, verdicts: Iterable[Verdict]) -> bool:
        """The cut was found on a few rows, and a formula may depend on their number."""
        cuts = self.reference.cuts if self.in_blocks and not self.reference.op.shape else None
        least = Status.WARN if cuts and cuts.fold else Status.FAIL
        return bool(cuts) and any(each.status.severity >= least.severity for each in verdicts)

    def _verdicts(self, answers: Sequence[Tensors]) -> dict[Key, Verdict]:
        shapes = {(n, name): x.shape for n, each in enumerate(answers) for name, x in each.items()}
        misfits = {
            (n, name): in_bytes(answers[n][name], self.reference, name)
            or wrong_shape(shape, self.shape(name))
            for (n, name), shape in shapes.items()
        }
        found = {key: misfit for key, misfit in misfits.items() if misfit}
        for n, name in (shapes.keys() - found) if self.is_brief else ():
            if passed := self._quickly(answers[n][name], name):
                found[n, name] = passed
        fitting = {key: shape for key, shape in shapes.items() if key not in found}
        if fitting and (self.in_blocks or self.slices):
            return found | self._settled(fitting, functools.partial(self._of_blocks, answers))
        names = self._needed(answers, fitting)
        whole = Block(names, dict.fromkeys(names, ()), lambda: self.reference)
        # One after another, so that a tensor's evidence serves all its passes and is then freed.
        for part in self._parts(answers, fitting, whole):
            found |= self._settled({part.key: fitting[part.key]}, part.measured)
        return found

    def _quickly(self, got: Array, tensor: str) -> Verdict | None:
        reference = self.reference
        is_due = reference.has_one_answer and format_of(got) is reference.format_of(tensor)
        if not (is_due and self.tolerance(tensor) == "auto"):
            return None
        return passed_quickly(got, reference.tight[tensor].value, reference.as_written(tensor))

    def _settled(self, shapes: Mapping[Key, Shape], measured: Pass) -> dict[Key, Verdict]:
        """The verdicts on these tensors, after as many passes as each needs."""
        found: dict[Key, Verdict] = {}
        known: dict[Key, Figures] = {}
        pending: dict[TwinRuns, dict[Key, Measure]] = defaultdict(dict)
        first = TwinRuns() if self.takes_shortcuts else TwinRuns(self._runs)
        pending[first] = dict.fromkeys(shapes, measure)
        while pending:
            twin_runs = next(iter(pending))
            for key, new in measured(pending.pop(twin_runs), twin_runs).items():
                if isinstance(new, Verdict):
                    found[key] = new
                    continue
                figures = new
                if key in known:
                    figures = dataclasses.replace(known[key], squares=new.squares, pools=new.pools)
                found[key] = decide(figures, self._info(key[1], shapes[key]))
                if more := self._more_runs(twin_runs, figures, found[key]):
                    if not (figures.rests_on_twins or figures.exempts):
                        known[key] = figures
                    pending[more][key] = pool_again if key in known else measure
        return found

    @property
    def _runs(self) -> int:
        return _RUNS_IF_LARGE if self.reference.is_large else _RUNS

    def _more_runs(self, spent: TwinRuns, figures: Figures, verdict: Verdict) -> TwinRuns | None:
        """Before twins make a verdict worse, more runs must show how much they vary by chance."""
        if figures.rests_on_twins and figures.pool and verdict.is_finding and not spent:
            return TwinRuns(self._runs)
        by_elements = status_of(figures.misses.reason)
        if figures.pool is None or verdict.status is by_elements:
            return None
        needed = TwinRuns(
            sound=self._runs if by_elements is Status.PASS or figures.truncation else spent.sound,
            eager=self._runs if verdict.status is Status.FAIL else spent.eager,
        )
        return None if needed == spent else needed

    def shape(self, tensor: str) -> Shape:
        if is_gradient(tensor):
            return self.reference.inputs[input_name(tensor)].shape
        if self.in_blocks and self.reference.cuts:
            return self.reference.cuts.outputs[tensor].shape
        return self.reference.tight[tensor].value.shape

    def _info(self, tensor: str, shape: Shape) -> TensorInfo:
        reference, tolerance = self.reference, self.tolerance(tensor)
        return TensorInfo(
            shape,
            reference.format_of(tensor),
            reference.precision.working,
            reference.op.leading_axes,
            tolerance.noise if isinstance(tolerance, Limit) else None,
            is_gradient(tensor),
        )

    def _needed(self, answers: Sequence[Tensors], wanted: Collection[Key]) -> list[str]:
        names = [name for _, name in wanted]
        is_shared = self.reference.op.tie_groups or not self.in_blocks
        if is_shared and any(map(is_gradient, names)):  # tied gradients go together
            names += filter(is_gradient, (name for tensors in answers for name in tensors))
        return list(dict.fromkeys(names))

    def _of_blocks(
        self, answers: Sequence[Tensors], wanted: Mapping[Key, Measure], twin_runs: TwinRuns
    ) -> Measured:
        def of_block(block: Block) -> Measured:
            found = (x.measured(wanted, twin_runs) for x in self._parts(answers, wanted, block))
            return {key: new for each in found for key, new in each.items()}

        cut = self.slices or functools.partial(blocks_of, usual=self._quickest)
        blocks = cut(self.reference, self._needed(answers, wanted), self.block_size)
        totals: Measured = {}
        threads = ThreadPoolExecutor(self.threads)
        try:
            # PyTorch's settings, such as autocast, are those of this thread.
            for found in (map if self.slices else threads.map)(of_block, blocks):
                for key, new in found.items():
                    old = totals.get(key)
                    if isinstance(old, Figures) and isinstance(new, Figures):
                        new = old + new
                    totals[key] = new
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return totals

    def _parts(
        self, answers: Sequence[Tensors], wanted: Collection[Key], block: Block
    ) -> Iterator[_Part]:
        shared = block.make()
        profiled = self.profiled and not self.in_blocks
        for number, tensors in enumerate(answers):
            regions = {name: block.regions[name] for name in block.tensors if name in tensors}
            parts = {name: part_of(tensors[name], region) for name, region in regions.items()}
            reference = with_ties_like(shared.with_scales_like(tensors), parts)
            for name, part in parts.items():
                if (number, name) in wanted:
                    shape = tensors[name].shape
                    corner = tuple(span.start or 0 for span in regions[name]) or (0,) * len(shape)
                    tolerance = self.tolerance(name)
                    request = Request(shape, corner, tolerance, profiled=profiled, others=parts)
                    floor = self.floors.get(name)
                    evidence = evidence_for(reference, name, tolerance == "auto", floor)
                    yield _Part((number, name), part, evidence, request)


def judge_tensor(
    got: Array, reference: Reference, tensor: str, tolerance: Tolerance = "auto"
) -> Verdict:
    return Judge(reference, lambda _: tolerance).verdicts([{tensor: got}])[0][tensor]
