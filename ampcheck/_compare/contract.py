"""What the user knows of the inputs that a kernel takes."""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ampcheck._errors import InputError
from ampcheck._results.calls import arguments_text


@dataclass(frozen=True)
class Contract:
    keep: Collection[str] = ()  # the tensors and options that stay as in the example
    assume: Callable[..., Any] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of the options

    def __post_init__(self) -> None:
        if not (self.assume is None or callable(self.assume)):
            raise InputError(
                "`assume` must be a function of the arguments, as in lambda x: x.ndim == 2"
            )

    def holds_for(self, *args: Any, **kwargs: Any) -> bool:
        """The search may set an option that the example left out, and that `assume` lacks."""
        assert self.assume
        own = inspect.signature(self.assume).parameters
        kwargs = {n: self.defaults[n] for n in [*own][len(args) :] if n in self.defaults} | kwargs
        takes_any = any(each.kind is each.VAR_KEYWORD for each in own.values())
        return bool(
            self.assume(*args, **{k: x for k, x in kwargs.items() if takes_any or k in own})
        )


def text_of(assume: Any) -> str:
    """Its code and the numbers that it reads, whatever its place in the file and its layout."""
    if isinstance(assume, functools.partial):
        bound = arguments_text({"args": assume.args, **assume.keywords})
        return f"{text_of(assume.func)}, with {bound}"
    if not (inspect.isfunction(assume) or inspect.ismethod(assume)):
        return type(assume).__name__
    code, found = assume.__code__, inspect.getclosurevars(assume)
    spots = {(line, at) for line, _, at, _ in code.co_positions() if line and at}

    def fit(node: Any) -> tuple[int, int]:
        """Several lambdas may begin on one line."""
        start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        return sum(start <= spot <= end for spot in spots), node.col_offset

    nodes = [
        node
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
        if isinstance(node, ast.Lambda | ast.FunctionDef)
        if getattr(node, "name", "<lambda>") == code.co_name
        if node.lineno >= code.co_firstlineno
    ]
    text = " ".join(ast.unparse(max(nodes, key=fit)).split()) if nodes else code.co_name
    numbers = arguments_text({**found.globals, **found.nonlocals})
    return f"{text}, with {numbers}" if numbers else text
