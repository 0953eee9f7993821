"""Settings of the process under which NumPy is quick and gives the same bits everywhere."""

import functools
from contextlib import AbstractContextManager
from typing import Any

from threadpoolctl import ThreadpoolController


def lean_numerics() -> AbstractContextManager[Any]:
    """BLAS on one thread: its sums depend on their number, and our own threads fill the cores."""
    return _prepared().limit(limits=1, user_api="blas")  # type: ignore[no-any-return]


@functools.cache
def _prepared() -> Any:
    # What KEEP_FREED_MEMORY does for a child: glibc keeps blocks up to the largest it saw freed.
    bytes(31 * 2**20)
    return ThreadpoolController()
