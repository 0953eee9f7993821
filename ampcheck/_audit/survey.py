"""What this machine can run, for `ampcheck doctor`."""

import dataclasses
import math
from typing import Any

from ampcheck._audit.plan import Check, Selection, plan
from ampcheck._audit.runner import Auditor
from ampcheck._backends.registry import backend_names, places_of
from ampcheck._formats import FP32
from ampcheck._machine import LIBRARYS_OWN
from ampcheck._results import Verdict


def survey(selection: Selection) -> tuple[dict[str, Any], dict[tuple[str, str], Verdict | None]]:
    """The environment, and for each backend and place why it is unavailable, if it is."""
    everything = dataclasses.replace(selection, backends=selection.backends or backend_names())
    with Auditor(everything) as auditor:
        for worker in auditor.workers.values():
            worker.get_ready(LIBRARYS_OWN, FP32.name)
        refusals = {
            (name, place): worker.refusal(place)
            for name, worker in auditor.workers.items()
            for place in selection.places or places_of(name)
        }
    return auditor.environment(), refusals


def probes(selection: Selection) -> list[Check]:
    """For each op and dtype, its first small case. Support is found by running, not looked up."""
    places = [place for name in selection.backends for place in places_of(name)]
    selection = dataclasses.replace(
        selection, places=selection.places or list(dict.fromkeys(places))
    )
    chosen: dict[tuple[str, str], Check] = {}
    for check in sorted(plan(selection), key=lambda check: (check.spec.op, not _is_small(check))):
        chosen.setdefault((check.spec.op, check.format.name), check)
    return list(chosen.values())


def _is_small(check: Check) -> bool:
    tensors = check.case.inputs.values()
    return all(1 < math.prod(x.shape) <= 5000 and not x.values.special for x in tensors)
