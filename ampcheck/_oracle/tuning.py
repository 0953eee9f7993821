"""Settings of the process under which NumPy is quick and gives the same bits everywhere."""

import functools
from contextlib import AbstractContextManager
from typing import Any

from threadpoolctl import ThreadpoolController

_thread_pools = functools.cache(ThreadpoolController)  # finding them is slow


def single_threaded_blas() -> AbstractContextManager[Any]:
    """A context in which BLAS has one thread, since its sums depend on their number."""
    return _thread_pools().limit(limits=1, user_api="blas")  # type: ignore[no-any-return]


@functools.cache
def keep_freed_memory() -> None:
    """Does for this process what KEEP_FREED_MEMORY does for a child.

    glibc reuses blocks up to the size of the largest that it has seen freed, if under 32 MiB.
    """
    bytes(31 * 2**20)
