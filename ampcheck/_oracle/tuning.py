"""Settings of the process under which NumPy is quick and gives the same bits everywhere."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController


def lean_numerics() -> AbstractContextManager[Any]:
    """BLAS on one thread: its sums depend on their number, and our own threads fill the cores."""
    return _prepared().limit(limits=1, user_api="blas")  # type: ignore[no-any-return]


@functools.cache
def _prepared() -> Any:
    # glibc hands freed arrays back to the system, and faults each page in again for the next one,
    # until it has seen a larger one freed. This one is just under the most that it learns from.
    np.empty(31 * 2**20, np.uint8)
    return ThreadpoolController()
