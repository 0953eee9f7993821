"""Notices compiled code, whose kernels pass no watch. It is left to run as it would alone."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ampcheck import _triton
from ampcheck._errors import printable, shortened
from ampcheck._hooks import wrapping
from ampcheck._torch import compiler
from ampcheck._torch.tensors import pytree, tensors_in

# With the first variable alone, PyTorch raises for a function that must compile whole.
UNCOMPILED = "set TORCH_COMPILE_DISABLE=1, or with fullgraph=True, TORCHDYNAMO_DISABLE=1"
_COMPILED = f"What torch.compile compiled was not watched. To watch its ops, {UNCOMPILED}."
_SCRIPTED = "TorchScript's kernels were not watched. To watch its ops, set PYTORCH_JIT=0."
_PACKAGED = "A model that AOTInductor compiled was not watched. Run the model it was made from."
_LAUNCHED = "The Triton kernel {} was not watched. `compare` audits one."


@contextlib.contextmanager
def noticing_compiled(on_gap: Callable[[str], None], sees_ops: bool) -> Iterator[None]:
    """A context that calls `on_gap` with a sentence on each kind of code that goes unwatched.

    A dispatch mode `sees_ops`, even those that a graph calls one by one. A function mode does not.
    """

    def compiling(compile_: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiled = compile_(graph, *args, **kwargs)
        if compiler.will_run(graph) and not (sees_ops and compiler.keeps_ops(graph)):
            on_gap(_COMPILED)
        return compiled

    def scripted(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        returned = run(*args, **kwargs)
        if compiler.script_was_fused() if sees_ops else _has_floats([args, kwargs, returned]):
            on_gap(_SCRIPTED)
        return returned

    def packaged(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        on_gap(_PACKAGED)
        return run(*args, **kwargs)

    def launching(launch: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("warmup") and _has_floats([args, kwargs]):
            on_gap(_LAUNCHED.format(shortened(printable(kernel.fn.__name__))))
        return launch(kernel, *args, **kwargs)

    wrappers: dict[str, Callable[..., Any]] = {
        compiler.COMPILE_GRAPH: compiling,
        compiler.RUN_PACKAGE: packaged,
        **dict.fromkeys(compiler.RUN_SCRIPT, scripted),
        **dict.fromkeys(_triton.LAUNCH, launching),
    }
    with contextlib.ExitStack() as stack:
        for target, wrapper in wrappers.items():
            stack.enter_context(wrapping(target, wrapper))
        yield


def _has_floats(value: Any) -> bool:
    return any(x.is_floating_point() for x in tensors_in(pytree.tree_leaves(value)))
