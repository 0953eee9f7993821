"""A call of a comparison's kernel, on which experiments keep to the kernel's contract."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self

from ampcheck._audit.plan import Check
from ampcheck._compare.cases import Example
from ampcheck._compare.tied import tie_of
from ampcheck._explain.axes import Axis, axes_of
from ampcheck._explain.trial import Trial
from ampcheck._formats import Array
from ampcheck._oracle.lazy import lazy
from ampcheck._results import Result
from ampcheck._search.space import Space
from ampcheck._tensors import is_cotangent


@dataclass(frozen=True)
class ComparedTrial(Trial):
    free: Collection[set[Any]] = ()  # the sets of axes that a plain cut leaves valid
    spared: Collection[str] = ()  # the tensors that are no mere data

    @classmethod
    def like(cls, row: Result, check: Check, example: Example, space: Space | None) -> Self:
        # A cut would leave indices, and sizes that are passed as numbers, out of range.
        dimensions = space.dimensions.values() if space and not space.sizer.roles else ()
        is_plain = not (space and space.sizer.derived)
        free = [{*x.sites} for x in dimensions if is_plain and not tie_of(x, example)]
        data = {name for name, x in example.domains.items() if x.is_data}
        trial = cls.of(check, *check.targets[0], row.tensor)
        return trial.but(free=free, spared=trial.inputs.keys() - data)

    @lazy
    def axes(self) -> list[Axis]:
        found = axes_of(self) if self.free else []
        return [x for x in found if {m for m in x.members if not is_cotangent(m[0])} in self.free]

    def with_values(self, change: Callable[[str, Array], Any]) -> Self:
        changed = super().with_values(change)
        return changed.with_arrays({name: self.arrays[name] for name in self.spared})

    @lazy
    def has_reference(self) -> bool:
        return self.check.case.allows(self.inputs) and self._reference_runs()
