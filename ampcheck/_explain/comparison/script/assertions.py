"""Writes a whole script: the call, and the assertion that fails. It runs where the kernel is."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ampcheck._compare.kernelbench.solution import Solution
from ampcheck._compare.sides import LiveKernel, kernel_side
from ampcheck._compare.snapshot import Snapshot
from ampcheck._explain.comparison.script.call import WrittenCall
from ampcheck._explain.comparison.script.definitions import Unwritable
from ampcheck._explain.comparison.script.expectation import Expectation
from ampcheck._explain.comparison.script.tensors import GUARD
from ampcheck._files import SCRIPT_MARK, saved_beside
from ampcheck._places import device_at
from ampcheck._results import Finding, Reason
from ampcheck._tensors import input_name, is_gradient
from ampcheck._usercode import LiveCode
from ampcheck._worker.execute import execute
from ampcheck._worker.messages import Call
from ampcheck.backend import Backend

CALLING, ERROR = "Calling the kernel.", "The error is"  # what a script prints
_IMPORTS = {rf"\b{name}\.": f"import {name}" for name in ("ast", "pickle", "sys", "types")}
_IMPORTS |= {r"(?<![\w.\"'])(inf|nan)\b": "from math import inf, nan"}
_IMPORTS |= {r"\bPath\(": "from pathlib import Path"}
_FILLING = "torch.use_deterministic_algorithms(True, warn_only=True)  # `empty` then gives NaN"


@dataclass(frozen=True)
class Request:
    path: Path
    about: Sequence[str]  # lines for its heading
    tensor: str
    finding: Finding
    expectation: Expectation | None  # None unless the values are what is wrong
    returns: bool  # whether the kernel does
    is_interpreted: bool  # so that the script needs a GPU which the audit did not have
    is_guarded: bool  # whether the fault depends on the memory around the inputs
    is_unfilled: bool  # whether it depends on what new tensors hold
    runs: int  # of a kernel whose results vary


@dataclass(frozen=True)
class Script:
    text: str
    saved: bytes | None  # for the file beside it
    copied: Sequence[str]  # the functions that it has a copy of


def script_for(request: Request, backend: Backend, call: Call) -> Script | str:
    """Or why there is none. For `Worker.run`, with the request bound."""
    kernel, device, found = call.kernel, device_at(call.place), list[Script | str]()
    if isinstance(kernel, Solution):
        try:
            reach, binding = kernel.build(device), kernel.recipe.binding
        except (Exception, SystemExit):
            return f"{kernel.function} cannot be built"
        side = kernel_side(reach, binding, Snapshot(reach), None)
    else:
        assert isinstance(kernel, LiveKernel)
        side, binding = kernel.side, kernel.binding

    def write(*_: Any, **__: Any) -> Any:
        how = request.path.resolve().parent, request.is_interpreted, request.is_guarded
        try:
            found.append(_script(request, WrittenCall(call, side.reach, binding, *how), device))
        except Unwritable as why:
            found.append(str(why))
        return torch.zeros(1, device=device)

    # In the kernel's place it finds the tensors in their layouts, and between their guards.
    writer = LiveCode(side.function(binding, write))
    reply = execute(backend, replace(call, kernel=writer, cotangents={}))
    return found[0] if found else f"writing it failed: {getattr(reply, 'detail', '')}"


def _script(request: Request, call: WrittenCall, device: str) -> Script:
    steps, program = _steps(request, call, device.partition(":")[0]), call.program
    if request.runs > 1:
        loop = f"for _ in range({request.runs}):  # the result varies from run to run"
        steps = [loop, *(f"    {line}" for line in steps)]
    statements, saved = program.text(), saved_beside(request.path).name
    lines = [
        *(f"{each}\n" for each in program.helpers.values()),
        f"device = {'cuda' if request.is_interpreted else device!r}",
        *["here = Path(__file__).resolve().parent"] * bool(program.saved or "here /" in statements),
        *[f"saved = torch.load(here / {saved!r})"] * bool(program.saved),
        *[_FILLING] * request.is_unfilled,
        statements,
        f"\nprint({CALLING!r}, flush=True)",
        *steps,
    ]
    imports = [line for pattern, line in _IMPORTS.items() if re.search(pattern, "\n".join(lines))]
    # The first two lines are where Python would take a name's "coding:" for an encoding.
    heading = ["#!/usr/bin/env python3", SCRIPT_MARK, *(f"# {x}" for x in request.about)]
    text = "\n".join([*heading, *imports, "", "import torch", "", *lines, ""])
    torch.save(program.saved, stream := io.BytesIO())
    return Script(text, stream.getvalue() if program.saved else None, program.copied)


def _steps(request: Request, call: WrittenCall, kind: str) -> list[str]:
    steps, tensor = [f"result = {call.expression}"], request.tensor
    if torch.is_autocast_enabled(kind):
        autocast = f"torch.autocast({kind!r}, {torch.get_autocast_dtype(kind)})"
        steps = [f"with {autocast}:", f"    {steps[0]}"]
    steps[:0] = ["torch.set_grad_enabled(False)"] * (not call.has_gradients)
    if is_gradient(tensor):
        steps.append(f"got = {call.gradient(input_name(tensor))}")
    elif request.returns:
        steps.append(f"got = {call.output(tensor)}")
    if request.expectation:
        return [*steps, *_of_values(call, request.expectation)]
    facts = request.finding.facts
    match request.finding.reason:
        case Reason.INPUT_MODIFIED:
            return _unchanged(steps, list(map(call.variable, facts["tensors"])), "changed an input")
        case Reason.WROTE_OUTSIDE:
            ends = [f"{x}[{at}]" for x in call.tensors.guards for at in (f":{GUARD}", f"-{GUARD}:")]
            return _unchanged(steps, ends, "wrote outside a tensor")
        case Reason.WRONG_SHAPE:
            steps.append(f"assert list(got.shape) == {facts['expected']}, got.shape")
        case Reason.WRONG_DTYPE:
            steps.append(f"assert got.dtype == torch.{facts['expected']}, got.dtype")
        case Reason.WRONG_DEVICE:
            steps.append("assert got.device.type == torch.device(device).type, got.device")
    return steps  # any other fault raises, if only where its launch is emulated


def _unchanged(steps: list[str], tensors: list[str], otherwise: str) -> list[str]:
    state = f"str([x.tolist() for x in [{', '.join(tensors)}]])"
    return [f"before = {state}", *steps, f"assert {state} == before, 'The kernel {otherwise}.'"]


def _of_values(call: WrittenCall, expected: Expectation) -> list[str]:
    values = torch.tensor(np.array(expected.values, np.float64))
    exact = call.program.assign("exact", call.tensors.values(values, "exact"))
    lines, allowed = (
        ["got = torch.as_tensor(got).detach().cpu().double()"],
        f"{expected.allowed:.6g}",
    )
    if expected.indices is not None:
        picked = f"torch.stack([got[at] for at in {list(expected.indices)}])"
        lines.append(f"got = {picked}  # the worst elements")
    if not np.isfinite(expected.values).all():
        return [*lines, f"assert got.isclose({exact}, equal_nan=True).all(), (got, {exact})"]
    return [
        *lines,
        f"error = (got - {exact}).norm().item()",
        f"print({ERROR!r}, error, 'and may be', {allowed})",
        f"assert error <= {allowed}, (got, {exact})",
    ]
