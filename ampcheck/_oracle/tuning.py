"""Settings of the process under which NumPy is quick and gives the same bits everywhere."""

import functools
from contextlib import AbstractContextManager
from typing import Any

from threadpoolctl import ThreadpoolController

from ampcheck._machine import keep_freed_memory


def lean_numerics() -> AbstractContextManager[Any]:
    """BLAS on one thread: its sums depend on their number, and our own threads fill the cores."""
    return _prepared().limit(limits=1, user_api="blas")  # type: ignore[no-any-return]


@functools.cache
def _prepared() -> Any:
    keep_freed_memory()
    return ThreadpoolController()
