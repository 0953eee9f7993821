"""A start-up shortcut for `run` and `report`. benchmarks/speed.py times what it saves."""

from collections.abc import Mapping
from typing import Any


def start_workers_early(options: Mapping[str, Any]) -> None:
    """Lets workers import their libraries while this process imports the judge and reads specs."""
    from ampcheck._backends.registry import DEFAULT_BACKEND
    from ampcheck._machine import usual_threads
    from ampcheck._worker.client import worker_for

    otherwise = ("saved", "baseline", "scheduler", "jobs", "threads")
    # A worker that is started on a wrong guess is replaced.
    if options["names"] and not any(map(options.get, otherwise)):
        threads = usual_threads(bool(options["kernel"] or options["kernel_grad"]))
        dtype = (options["dtypes"] or ["bf16"])[0]
        for backend in options["backends"] or [DEFAULT_BACKEND]:
            worker_for(backend, threads, options["timeout"]).start(dtype)
