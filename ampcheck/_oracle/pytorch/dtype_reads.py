"""What the code learns about its tensors' dtypes, which must be the same in float64.

An eps or a largest value is part of the op, and so is a branch on the dtype.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

READS = (
    torch.Tensor.dtype.__get__,
    torch.Tensor.itemsize.__get__,
    torch.Tensor.element_size,
    torch.result_type,
)

Answers = dict[object, list[Any]]  # by place in the code, in the order in which they were given


class DtypeReads:
    """Records the answers, or with a twin's `answers` gives those in place of its own."""

    def __init__(self, answers: Answers | None = None) -> None:
        self.answers: Answers = defaultdict(list)
        self._replayed: dict[object, Iterator[Any]] = {
            place: iter(each) for place, each in (answers or {}).items()
        }

    def answer(self, own: Any) -> Any:
        """For a mode's `__torch_function__` to call. The place is that of the mode's caller."""
        frame: Any = inspect.currentframe()
        frame = frame.f_back.f_back
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return own  # it compares them with what it has read where no mode was on
        given = self.answers[place := (frame.f_code, frame.f_lasti)]
        if place in self._replayed:  # a loop may run longer than the twin's did
            own = next(self._replayed[place], given[-1] if given else own)
        given.append(own)
        return own
