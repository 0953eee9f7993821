"""Judges every backend's tensors against one reference, a block at a time and on threads."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ampcheck._formats import Array
from ampcheck._judge.tally import Tally, verdict_of
from ampcheck._judge.verdict import judge, tally
from ampcheck._oracle.blocks import BLOCK, LARGE, Block, blocks_of, part_of, size_of, sums_over_rows
from ampcheck._oracle.device import Device
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.summed import Summed
from ampcheck._oracle.tables import Table
from ampcheck._oracle.ties import settled
from ampcheck._results import Verdict, wrong_shape
from ampcheck._spec.schema import Tolerance
from ampcheck._tensors import input_name, is_gradient

Tensors = Mapping[str, Array]  # what one backend returned on one place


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
        if size_of(self.reference) <= self.large or not self.reference.op.shape:
            return [self._in_one_piece(tensors) for tensors in answers]
        misfits = [self._misfits(tensors) for tensors in answers]
        fitting = [
            {name: x for name, x in tensors.items() if name not in unfit}
            for tensors, unfit in zip(answers, misfits, strict=True)
        ]
        names = list(dict.fromkeys(name for tensors in fitting for name in tensors))
        blocks = list(blocks_of(self.reference, names, self.block_size))
        table = Table(self.reference) if blocks and Table.suits(self.reference) else None
        tallies: dict[tuple[int, str], list[Tally]] = defaultdict(list)
        threads = ThreadPoolExecutor(self.threads)
        try:
            for found in threads.map(functools.partial(self._tallies, fitting, table), blocks):
                for key, each in found.items():
                    tallies[key].append(each)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return [
            {name: unfit.get(name) or verdict_of(tallies[number, name]) for name in tensors}
            for number, (tensors, unfit) in enumerate(zip(answers, misfits, strict=True))
        ]

    def _in_one_piece(self, tensors: Tensors) -> dict[str, Verdict]:
        reference = _settled(self.reference, tensors)
        return {
            name: judge(x, reference, name, self.tolerance(name), self.profiled)
            for name, x in tensors.items()
        }

    def _misfits(self, tensors: Tensors) -> dict[str, Verdict]:
        inputs, out_shape = self.reference.inputs, self.reference.out_shape
        found = {
            name: wrong_shape(
                x.shape, inputs[input_name(name)].shape if is_gradient(name) else out_shape
            )
            for name, x in tensors.items()
        }
        return {name: verdict for name, verdict in found.items() if verdict}

    def _tallies(
        self, answers: Sequence[Tensors], table: Table | None, block: Block
    ) -> dict[tuple[int, str], Tally]:
        shared = block.reference()
        if table:
            shared = table.serving(shared)
        elif sums_over_rows(block):
            shared = Summed(**shared.fields(), block_size=self.block_size)
        elif self.device and size_of(shared) < size_of(self.reference):
            shared = self.device.serving(shared)
        found = {}
        for number, tensors in enumerate(answers):
            regions = {name: block.region_of(name) for name in block.tensors if name in tensors}
            parts = {name: part_of(tensors[name], region) for name, region in regions.items()}
            reference = _settled(shared, parts)
            for name, part in parts.items():
                corner = [each.start or 0 for each in regions[name]]
                found[number, name] = tally(part, reference, name, self.tolerance(name)).moved(
                    corner
                )
        return found


def _settled(reference: Reference, tensors: Tensors) -> Reference:
    return settled(reference, {name: x for name, x in tensors.items() if is_gradient(name)})
