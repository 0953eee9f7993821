"""torch.compile, TorchScript and CUDA graphs. Importing the compiler is slow, and is put off."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import torch

from ampcheck._errors import InputError
from ampcheck._torch.flags import changed

# Where compiled code starts, as `MODULE:FUNCTION`.
COMPILE_GRAPH = "torch._dynamo.output_graph:OutputGraph.call_user_compiler"
RUN_PACKAGE = "torch.export.pt2_archive._package:AOTICompiledModel.__call__"
RUN_SCRIPT = ("torch._C:ScriptFunction.__call__", "torch._C:ScriptMethod.__call__")


def will_run(graph: Any) -> bool:
    """Whether the `self` of COMPILE_GRAPH is made to be run, and not for an export."""
    return not graph.export


def keeps_ops(graph: Any) -> bool:
    """Whether its backend is known to generate no kernels, and so to dispatch each op."""
    return getattr(graph.compiler_fn, "__name__", None) in ("eager", "aot_eager")


def script_was_fused() -> bool:
    """Whether the TorchScript that this thread ran last had kernels generated for it."""
    return "prim::TensorExprGroup" in str(torch.jit.last_executed_optimized_graph())


def stance(name: str) -> AbstractContextManager[object]:
    """A context with `torch.compiler.set_stance(name)`, if anything can have been compiled."""
    return torch.compiler.set_stance(name) if "torch._dynamo" in sys.modules else nullcontext()


class CompilerNotLoaded(InputError):
    """Code under `eagerly` needs the compiler. Call `load_compiler`, and start again."""


def eagerly() -> AbstractContextManager[object]:
    """A context in which compiled functions run as they were written, also those made in it."""

    def refuse(*_: Any, **__: Any) -> None:
        raise CompilerNotLoaded("it calls torch.compile in some runs only. Compile it beforehand")

    is_loaded = "torch._dynamo" in sys.modules
    return stance("force_eager") if is_loaded else changed([torch], "compile", refuse)


def compiled_from(value: Any) -> Any:
    """The function or the module that `torch.compile` made this of, or None."""
    own = getattr(value, "__dict__", {})
    return own.get("_modules", {}).get("_orig_mod", own.get("_torchdynamo_orig_callable"))


def load_compiler() -> None:
    importlib.import_module("torch._dynamo")


def recompile_limit(change: Callable[[int], int]) -> AbstractContextManager[object]:
    """A context with another limit on a function's variants, past which it runs eagerly."""
    config = sys.modules.get("torch._dynamo.config")
    if config is None or (limit := change(config.recompile_limit)) == config.recompile_limit:
        return nullcontext()
    return config.patch(recompile_limit=limit)  # type: ignore[no-any-return]


def never_compile(function: Callable[..., Any]) -> None:
    """Has torch.compile skip this function and all that it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)


def in_cuda_graph() -> bool:
    """Whether a CUDA graph is being captured. Reading a tensor then ends the script."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_compiled_frame(frame: FrameType) -> bool:
    """Whether what this frame calls is compiled, unless it is forced to run eagerly."""
    is_wrapper = frame.f_code.co_name == "compile_wrapper"
    return is_wrapper and frame.f_globals["__name__"] == "torch._dynamo.eval_frame"
