"""An exact run before any twin. It gives up where it would need what a twin has seen."""

from collections.abc import Callable, Sequence
from typing import Any

from ampcheck._oracle.pytorch.choices import Recorder
from ampcheck._oracle.pytorch.dtype_reads import DtypeReads


class NeedsTwin(BaseException):
    """No `except Exception` in the user's code may take it for an error of its own."""


class NoAnswers(DtypeReads):
    def answer(self, own: Any) -> Any:
        raise NeedsTwin


class NoChoices(Recorder):
    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        result = super().call(function, args, kwargs)
        if self.operands:
            raise NeedsTwin
        return result
