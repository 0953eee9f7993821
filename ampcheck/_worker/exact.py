"""Runs a call of a kernel on PyTorch's tensors with its roundings switched off."""

import contextlib
import copy
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

from ampcheck._emulation import all_emulated
from ampcheck._errors import described
from ampcheck._exact import ExactRun
from ampcheck._triton import Launcher, Launches, TooLarge
from ampcheck._worker.execute import called, kernels_for
from ampcheck._worker.messages import Call, Step, Tensors
from ampcheck._worker.uploads import Uploads
from ampcheck.backend import Backend


@dataclass(frozen=True)
class ExactAnswer:
    run: ExactRun
    tensors: Tensors = field(default_factory=dict)  # the wide values of those that are floats
    writers: Tensors = field(default_factory=dict)  # for each element, a position in `run.writers`
    unread: frozenset[str] = frozenset()  # the inputs that the kernel did without


def execute_exactly(backend: Backend, call: Call) -> ExactAnswer:
    from ampcheck._torch.exact import ExactMode

    assert call.exact
    run, kernels = copy.deepcopy(call.exact), kernels_for(backend, call)
    given = Uploads(backend).put(call.values, call.layouts)
    mode = ExactMode(run, given)
    launches = Launches(call.tuning, call.seconds, exact=run)
    launches.lend, launches.shadow_at = mode.lend, mode.shadow_at
    launching: Any = backend.launching if isinstance(backend, Launcher) else contextlib.nullcontext
    try:
        with warnings.catch_warnings(action="ignore"), all_emulated():
            with launching(launches), mode.entered():
                answer = called(backend, call, kernels, Step.OWN, given, {})
            found = {name: x for name, y in answer.tensors.items() if (x := mode.result(y))}
    except TooLarge:
        return ExactAnswer(replace(run, hidden="takes too long to interpret"))
    except (Exception, SystemExit) as error:
        return ExactAnswer(replace(run, hidden=f"raises in that run ({described(error)})"))
    if launches.fault:
        run.hidden = "takes another course in that run, which ends in a fault"
    values, writers = ({name: x[at] for name, x in found.items()} for at in (0, 1))
    return ExactAnswer(run, values, writers, frozenset(mode.unread()))
