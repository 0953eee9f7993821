"""What the user knows of the inputs that a kernel takes."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from ampcheck._errors import InputError


@dataclass(frozen=True)
class Contract:
    keep: Collection[str] = ()  # the tensors and options that stay as in the example
    assume: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if not (self.assume is None or callable(self.assume)):
            raise InputError(
                "`assume` must be a function of the arguments, as in lambda x: x.ndim == 2"
            )

    def holds_for(self, *args: Any, **kwargs: Any) -> bool:
        """The search may set an option that the example left out, and that `assume` lacks."""
        assert self.assume
        own = inspect.signature(self.assume).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in own.values())
        return bool(
            self.assume(*args, **{k: x for k, x in kwargs.items() if takes_any or k in own})
        )
