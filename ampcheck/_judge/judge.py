"""Judges every backend's tensors against one reference, a block at a time and on threads."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ampcheck._formats import Array, Shape
from ampcheck._judge.decide import TensorInfo, decide
from ampcheck._judge.figures import Figures
from ampcheck._judge.measure import Request, measure, pool_again
from ampcheck._judge.pooling import TwinRuns
from ampcheck._judge.scope import wrong_dtype, wrong_shape
from ampcheck._oracle.blocks import BLOCK, Block, blocks_of, cuts_hold
from ampcheck._oracle.device import Device
from ampcheck._oracle.empirical import EmpiricalReference
from ampcheck._oracle.reference import LARGE, Reference, directly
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
Measure = Callable[[Array, Reference, Request], Figures]
Measured = dict[Key, Figures | Verdict]  # a verdict for the wrong dtype

_RUNS, _RUNS_IF_LARGE = 8, 4  # of a twin, each with other random roundings


@dataclass(frozen=True)
class Judge:
    reference: Reference
    tolerance: Callable[[str], Tolerance] = lambda _: "auto"
    profiled: bool = False
    threads: int = 1
    device: Device | None = None
    large: float = LARGE
    block_size: int = BLOCK

    def verdicts(self, answers: Sequence[Tensors]) -> list[dict[str, Verdict]]:
        keep_freed_memory()
        with single_threaded_blas():
            found = self._verdicts(answers)
            if self._must_confirm_on_cpu(found.values()):
                return dataclasses.replace(self, device=None).verdicts(answers)
            if self._must_confirm_cuts(found.values()) and not cuts_hold(
                self.reference, self.block_size
            ):
                return dataclasses.replace(self, large=math.inf).verdicts(answers)
        for key in found.keys() & {(number, OUT) for number in range(len(answers))}:
            error = self.reference.quantization_error
            found[key] = dataclasses.replace(found[key], quantization_error=error)
        return [{name: found[number, name] for name in each} for number, each in enumerate(answers)]

    @property
    def _in_blocks(self) -> bool:
        return self.reference.size > self.large and self.reference.cuts is not None

    def _must_confirm_on_cpu(self, verdicts: Iterable[Verdict]) -> bool:
        """No finding rests on the GPU's reference, and no pass on one that was found wanting."""
        if not (self.device and self.device.was_believed):
            return False
        return self.device.disagreed or any(each.is_finding for each in verdicts)

    def _must_confirm_cuts(self, verdicts: Iterable[Verdict]) -> bool:
        """The cut was found on a few rows, and a formula may depend on their number."""
        cuts = self.reference.cuts if self._in_blocks and not self.reference.op.shape else None
        least = Status.WARN if cuts and cuts.fold else Status.FAIL
        return bool(cuts) and any(each.status.severity >= least.severity for each in verdicts)

    def _verdicts(self, answers: Sequence[Tensors]) -> dict[Key, Verdict]:
        shapes = {(n, name): x.shape for n, each in enumerate(answers) for name, x in each.items()}
        misfits = {key: wrong_shape(shape, self.shape(key[1])) for key, shape in shapes.items()}
        found = {key: misfit for key, misfit in misfits.items() if misfit}
        known: dict[Key, Figures] = {}
        pending: dict[TwinRuns, dict[Key, Measure]] = defaultdict(dict)
        pending[TwinRuns()] = {key: measure for key in shapes if key not in found}
        while pending:
            twin_runs = next(iter(pending))
            for key, new in self._measured(answers, pending.pop(twin_runs), twin_runs).items():
                if isinstance(new, Verdict):
                    found[key] = new
                    continue
                figures = dataclasses.replace(
                    known.get(key, new), squares=new.squares, pool=new.pool
                )
                found[key] = decide(figures, self._info(key[1], shapes[key]))
                if more := self._more_runs(twin_runs, figures, found[key]):
                    if not self.reference.empirical:  # whose budgets come from the runs too
                        known[key] = figures
                    is_pool_only = key in known and not figures.exempts
                    pending[more][key] = pool_again if is_pool_only else measure
        return found

    def _more_runs(self, spent: TwinRuns, figures: Figures, verdict: Verdict) -> TwinRuns | None:
        """Before twins make a verdict worse, more runs must show how much they vary by chance."""
        by_elements = status_of(figures.finding.reason)
        runs = _RUNS_IF_LARGE if self.reference.is_large else _RUNS
        if self.reference.empirical and figures.squares is None and verdict.is_finding:
            return None if spent.sound else TwinRuns(runs, runs)
        if figures.pool is None or verdict.status is by_elements:
            return None
        if self.reference.empirical:  # the same runs set both limits
            return None if spent.sound else TwinRuns(runs, runs)
        needed = TwinRuns(
            sound=runs if by_elements is Status.PASS or figures.truncation else spent.sound,
            eager=runs if verdict.status is Status.FAIL else spent.eager,
        )
        return None if needed == spent else needed

    def shape(self, tensor: str) -> Shape:
        if is_gradient(tensor):
            return self.reference.inputs[input_name(tensor)].shape
        if self._in_blocks and self.reference.cuts:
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
            reference.empirical,
        )

    def _measured(
        self, answers: Sequence[Tensors], wanted: Mapping[Key, Measure], twin_runs: TwinRuns
    ) -> Measured:
        reference, names = self.reference, [name for _, name in wanted]
        if reference.op.tie_groups and any(map(is_gradient, names)):  # tied gradients go together
            names += filter(is_gradient, (name for tensors in answers for name in tensors))
        names = list(dict.fromkeys(names))
        of_block = functools.partial(self._of_block, answers, wanted, twin_runs)
        blocks: Iterable[Block]
        if names and self._in_blocks:
            quickest = Table(reference) if Table.suits(reference) else self.device or directly
            blocks = blocks_of(reference, names, self.block_size, quickest)
        elif isinstance(reference, EmpiricalReference) and reference.size > self.block_size:
            reference.run_all(twin_runs.sound)
            blocks = (Block([name], {name: ()}, lambda: reference) for name in names)
        else:
            return of_block(Block(names, dict.fromkeys(names, ()), lambda: reference))
        totals: Measured = {}
        threads = ThreadPoolExecutor(self.threads)
        try:
            for found in threads.map(of_block, blocks):
                for key, new in found.items():
                    old = totals.get(key)
                    totals[key] = (
                        old + new if isinstance(old, Figures) and isinstance(new, Figures) else new
                    )
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return totals

    def _of_block(
        self,
        answers: Sequence[Tensors],
        wanted: Mapping[Key, Measure],
        twin_runs: TwinRuns,
        block: Block,
    ) -> Measured:
        shared, found = block.make(), Measured()
        profiled = self.profiled and not self._in_blocks
        for number, tensors in enumerate(answers):
            regions = {name: block.regions[name] for name in block.tensors if name in tensors}
            parts = {name: part_of(tensors[name], region) for name, region in regions.items()}
            reference = with_ties_like(shared.with_scales_like(tensors), parts)
            for name, part in parts.items():
                if how := wanted.get((number, name)):
                    shape = tensors[name].shape
                    corner = tuple(span.start or 0 for span in regions[name]) or (0,) * len(shape)
                    request = Request(
                        name, shape, corner, self.tolerance(name), twin_runs, profiled
                    )
                    expected = reference.tight[name].value
                    misfit = wrong_dtype(part, expected, reference.format_of(name))
                    found[number, name] = misfit or how(part, reference, request)
        return found


def judge_tensor(
    got: Array, reference: Reference, tensor: str, tolerance: Tolerance = "auto"
) -> Verdict:
    return Judge(reference, lambda _: tolerance).verdicts([{tensor: got}])[0][tensor]
