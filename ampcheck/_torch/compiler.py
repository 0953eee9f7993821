"""torch.compile and CUDA graphs. Nothing here imports the compiler, which takes seconds."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def compiled_graphs() -> int:
    """How many graphs torch.compile has made in this process."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


def stance(name: str) -> AbstractContextManager[object]:
    """A context with `torch.compiler.set_stance(name)`, if anything can have been compiled."""
    return torch.compiler.set_stance(name) if "torch._dynamo" in sys.modules else nullcontext()


def recompile_limit(changed: Callable[[int], int]) -> AbstractContextManager[object]:
    """A context with another limit on a function's variants, past which it runs eagerly."""
    config = sys.modules.get("torch._dynamo.config")
    if config is None or (limit := changed(config.recompile_limit)) == config.recompile_limit:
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
