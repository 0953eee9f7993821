"""A PyTorch reference with one exact run and no twins, which is all that a close result needs."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np

from ampcheck._formats import Array
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.pytorch.choices import Choices, Recorder
from ampcheck._oracle.pytorch.reference import TorchReference
from ampcheck._oracle.pytorch.runs import Values
from ampcheck._oracle.reference import Tensors
from ampcheck._oracle.values import Estimate


@dataclass(frozen=True, eq=False)
class ExactOnly(TorchReference):
    forward: Values = field(default_factory=Values)  # a run as written, which shows its dtypes

    @lazy
    def exact(self) -> Tensors:
        found = self._run.tensors.items()
        return {name: Estimate(x, np.broadcast_to(0.0, x.shape)) for name, x in found}

    @lazy
    def cotangents(self) -> dict[str, Array]:
        return self._run.cotangents

    @lazy
    def _first(self) -> tuple[Values, Recorder]:
        return dataclasses.replace(self.forward, cotangents=self.cotangents), Recorder()

    @lazy
    def _run(self) -> Values:
        forward, formats = self.forward, self.forward.formats if self.wrt else {}
        drawn = (
            (name, self.draw_cotangent(name, forward.tensors[name].shape, fmt))
            for name, fmt in formats.items()
        )
        problem = dataclasses.replace(
            self._problem, mutates=forward.mutated, dtype_reads=forward.dtype_reads, is_trial=True
        )
        return problem.exact(Choices(), {name: x for name, x in drawn if x is not None})
