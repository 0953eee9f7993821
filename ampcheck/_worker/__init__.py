"""Runs kernels in a process of their own, so that a crash or a hang costs one check."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

# By backend. An executor passes a task nothing but its arguments, so each thread finds them here.
WORKERS: ContextVar[dict[str, Any]] = ContextVar("workers")

Around = Callable[[], contextlib.AbstractContextManager[None]]
AROUND_KERNELS: ContextVar[Around] = ContextVar("around_kernels", default=contextlib.nullcontext)


@contextlib.contextmanager
def around_kernels(context: Around) -> Iterator[None]:
    """In the block, each `Worker.run` takes place inside `context()`."""
    token = AROUND_KERNELS.set(context)
    try:
        yield
    finally:
        AROUND_KERNELS.reset(token)


@contextlib.contextmanager
def own_workers() -> Iterator[None]:
    """The workers that this thread asks for in the block are new, and end with it."""
    workers: dict[str, Any] = {}
    token = WORKERS.set(workers)
    try:
        yield
    finally:
        WORKERS.reset(token)
        for worker in workers.values():
            worker.close()
