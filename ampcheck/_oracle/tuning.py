"""Settings of the process under which NumPy is quick and gives the same bits everywhere."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from threadpoolctl import ThreadpoolController

_thread_pools = functools.cache(ThreadpoolController)  # finding them is slow


def single_threaded_blas() -> AbstractContextManager[Any]:
    """A context in which BLAS has one thread, since its sums depend on their number."""
    return _thread_pools().limit(limits=1, user_api="blas")  # type: ignore[no-any-return]


@contextlib.contextmanager
def collected_at_the_end() -> Iterator[None]:
    """A context in which Python looks for garbage only when asked. Its end frees what it has left.

    Python would walk every object of the process, which beside PyTorch takes a quarter of a second.
    And until it next did so, the cycles that were made here would keep their tensors.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable if gc.isenabled() else gc.disable)
        stack.callback(gc.collect, 1)
        gc.disable()
        yield


@functools.cache
def keep_freed_memory() -> None:
    """Does for this process what KEEP_FREED_MEMORY does for a child.

    glibc reuses blocks up to the size of the largest that it has seen freed, if under 32 MiB.
    """
    bytes(31 * 2**20)
