"""Runs checks: inputs go to the oracle and to each backend, and the judge compares."""

import os
import platform
from collections.abc import Iterator
from concurrent.futures import CancelledError
from importlib.metadata import version
from typing import Any, Self

from ampcheck import __version__
from ampcheck._audit.plan import Check, Selection
from ampcheck._audit.references import reference_for
from ampcheck._audit.target import tensors_of, verdicts_of
from ampcheck._errors import InputError, described
from ampcheck._results import Result, Status, Verdict
from ampcheck._worker.client import Worker

_OUT_OF_MEMORY = Verdict(
    Status.ERROR, "out_of_memory", "The reference does not fit in memory. Use a smaller case."
)


class Auditor:
    """Owns one worker per backend. Use it in a `with` block, which ends them."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        names = selection.backends or ["builtin"]
        isolated = not (callable(selection.kernel) or callable(selection.kernel_grad))
        self.workers = {name: Worker(name, selection.timeout, isolated) for name in names}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()

    def environment(self) -> dict[str, Any]:
        return {
            "ampcheck": __version__,
            "python": platform.python_version(),
            "platform": platform.platform(),
            "cpus": os.cpu_count(),
            "numpy": version("numpy"),
            "ml_dtypes": version("ml_dtypes"),
            "seed": self.selection.seed,
            "backends": {name: worker.descriptions for name, worker in self.workers.items()},
        }

    def results(self, check: Check) -> Iterator[Result]:
        reference = None
        for backend, place in check.targets:
            worker = self.workers[backend]
            if refusal := worker.refusal(place, check.kernel, check.kernel_grad):
                names = tensors_of(check, reference)
                verdicts = dict.fromkeys(names, refusal)
            else:
                try:
                    reference = reference or reference_for(check)
                    verdicts = verdicts_of(check, reference, worker, place)
                except MemoryError:
                    verdicts = dict.fromkeys(tensors_of(check, None), _OUT_OF_MEMORY)
                except (InputError, CancelledError):
                    raise
                except Exception as error:  # our own bug, which must not cost the other results
                    detail = f"ampcheck itself failed here; please report it. {described(error)}"
                    bug = Verdict(Status.ERROR, "internal_error", detail)
                    verdicts = dict.fromkeys(tensors_of(check, None), bug)
            code = check.kernel or check.kernel_grad
            for tensor, verdict in verdicts.items():
                yield Result(
                    *(check.spec.op, check.case.name, backend, place, check.format.name),
                    tensor=tensor,
                    verdict=verdict,
                    kernel=str(code) if code else None,
                    coverage="exhaustive" if check.exhaustive else "sampled",
                    length=check.case.length,
                    source=check.source,
                    command=check.command(backend, place),
                    captured=check.case.origin,
                )
