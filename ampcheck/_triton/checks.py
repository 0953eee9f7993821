"""The operations at which a doubtful value does harm: accesses to memory, and decisions."""

import itertools
from typing import Any

import numpy as np

from ampcheck._results import Reason
from ampcheck._triton.casts import DType, unsigned
from ampcheck._triton.doubts import (
    Doubt,
    Doubtful,
    across,
    actual,
    differs,
    doubts_of,
    under,
    unknown,
    with_others,
)
from ampcheck._triton.faults import Faults
from ampcheck._triton.hints import Hints, harmed
from ampcheck._triton.memory import ATOMICS, Memory, Unwritten
from ampcheck._triton.ttir import Operation
from ampcheck._triton.uses import LOAD, Access

# The key of a value as hints promise it. No GPU computes that, but the compiler believes it.
_PROMISED = Doubt("promised", Reason.FALSE_HINT, "")


class Checks:
    """Those of one launch."""

    def __init__(self, memory: Memory, faults: Faults) -> None:
        self._memory, self._faults = memory, faults
        self.has_doubts = False  # until then, no operation needs to look for any

    def load(
        self, access: Access, dtype: DType, pointers: Any, mask: Any = None, other: Any = None
    ) -> Any:
        moved = self.has_doubts and self._addressed(access, dtype, pointers, mask)
        pointers, mask = actual(pointers), actual(mask)
        found, unwritten = self._memory.load(access, dtype, pointers, mask, actual(other))
        if type(other) is Doubtful:
            found = across(np.where, mask, found, other)
        if moved:  # a GPU has other values there, and inverted bits stand in for those
            values, (lanes, said) = actual(found), moved
            instead = np.where(lanes, (~unsigned(values)).view(dtype), values)
            found = with_others(found, [(Doubt(id(access), Reason.FALSE_HINT, said), instead)])
        return self._unwritten(access, found, unwritten, pointers) if unwritten else found

    def store(self, access: Access, pointers: Any, x: Any, mask: Any = None) -> None:
        if self.has_doubts:
            self._written(access, pointers, mask, x)
        self._memory.store(access, actual(pointers), actual(x), actual(mask))

    def atomic(self, access: Access, kind: str, pointers: Any, mask: Any, *xs: Any) -> Any:
        if self.has_doubts:
            self._written(access, pointers, mask, *xs)
        operands = actual(pointers), [*map(actual, xs)], actual(mask)
        old, unwritten = self._memory.atomic(access, ATOMICS[kind], *operands)
        old = self._unwritten(access, old, unwritten) if unwritten else old
        if unwritten and kind != "exch":
            self._used(doubts_of(old)[0], access.operation, "an atomic")
        return old

    def hint(self, hints: Hints, operation: Operation, x: Any) -> Any:
        promised, constant = hints.promised(under(_PROMISED, x)), hints.constant(actual(x))
        if not (differs(constant, actual(x)) | differs(promised, under(_PROMISED, x))).any():
            return x
        self.has_doubts, faults = True, self._faults
        said = (
            f"A hint of {faults.kernel} is false in program {faults.program}, and the compiler "
            f"relies on it. It is on the value from {faults.where(operation)}."
        )
        doubts = (Doubt(key, Reason.FALSE_HINT, said) for key in (_PROMISED.key, id(hints)))
        return with_others(x, zip(doubts, (promised, constant), strict=True))

    def assume(self, operation: Operation, condition: Any) -> None:
        faults = self._faults
        if not self.decided(operation, condition).all() and not faults.has(Reason.FALSE_HINT):
            said = (
                f"A hint of {faults.kernel} is false, and the compiler may rely on it. "
                f"{faults.at(operation)} assumes what does not hold."
            )
            faults.report(Reason.FALSE_HINT, said, operation)

    def decided(self, operation: Operation, x: Any) -> Any:
        """The value of a condition, or of a loop's bound."""
        if type(x) is not Doubtful:
            return x
        if doubts := [each for each in x.others if each != _PROMISED]:
            self._used(doubts[0], operation, "a branch")
        return x.actual

    def _unwritten(self, access: Access, x: Any, found: Unwritten, pointers: Any = None) -> Any:
        self.has_doubts, faults = True, self._faults
        said = (
            f"{faults.kernel} uses memory of {found.tensor} that nothing wrote. "
            f"{faults.at(access.operation)} loads index {found.index:,}."
        )
        return unknown(x, found.lanes, id(access), said, pointers)

    def _addressed(
        self, access: Access, dtype: DType, pointers: Any, mask: Any
    ) -> tuple[Any, str] | None:
        """Checks where an access goes. Returns the lanes that a GPU loads elsewhere, and why."""
        given = pointers, np.ones(actual(pointers).shape, bool) if mask is None else mask
        (at, is_on), found = map(actual, given), None
        for doubt in doubts_of(*given):
            other_at, other_is_on = (under(doubt, each) for each in given)
            if doubt != _PROMISED:
                if ((other_at != at) & is_on | (other_is_on != is_on)).any():
                    self._used(doubt, access.operation, "an address or a mask")
                continue
            is_misaligned, moved = harmed(dtype.itemsize, (other_at, other_is_on), at, is_on)
            if is_misaligned:
                self._used(doubt, access.operation, "an access that a GPU finds misaligned")
            elif moved.any() and access.operation.name != LOAD:
                self._used(doubt, access.operation, "a store that a GPU makes to other elements")
            elif moved.any():
                where = self._faults.where(access.operation)
                found = moved, f"{doubt.said} So a GPU loads other elements at {where}."
        return found

    def _written(self, access: Access, pointers: Any, mask: Any, *xs: Any) -> None:
        self._addressed(access, actual(xs[0]).dtype, pointers, mask)
        at, is_on = actual(pointers), True if mask is None else actual(mask)
        for doubt, x in itertools.product(doubts_of(*xs), xs):
            lanes = differs(other := under(doubt, x), actual(x)) & is_on
            if doubt != _PROMISED and (lanes & ~doubt.is_put_back(at, other)).any():
                self._used(doubt, access.operation, "a store")

    def _used(self, doubt: Doubt, operation: Operation, use: str) -> None:
        if not (faults := self._faults).has(doubt.reason):
            said = f"{doubt.said} It reaches {use}, at {faults.where(operation)}."
            faults.report(doubt.reason, said, operation)
