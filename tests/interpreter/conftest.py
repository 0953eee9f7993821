import importlib
import linecache
import runpy
import textwrap

import numpy as np
import pytest

_SOURCE = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

{helpers}

@triton.jit
def kernel(out, {pointers}):
{loads}
{body}
    tl.store(out + tl.arange(0, result.numel), tl.reshape(result, [result.numel]))
"""


@pytest.fixture
def kernels():
    return importlib.import_module("triton_kernels")


@pytest.fixture
def launches():
    """Until the test ends, Triton kernels run in the interpreter."""
    from ampcheck._backends.triton_ import Triton
    from ampcheck._triton import Launches

    with Triton("cpu").launching(found := Launches()):
        yield found
        found.refusal = None


@pytest.fixture
def jit(tmp_path):
    """Makes a kernel of a body, which is given `pid` and starts on line 7."""

    def make(body, parameters):
        path = tmp_path / f"body{len(list(tmp_path.iterdir()))}.py"
        head = (
            _SOURCE.partition("\n\n")[0] + f"\n@triton.jit\ndef kernel({', '.join(parameters)}):\n"
        )
        lines = "pid = tl.program_id(0)\n" + textwrap.dedent(body).strip()
        path.write_text(head + textwrap.indent(lines, "    ") + "\n")
        return runpy.run_path(str(path))["kernel"]

    return make


@pytest.fixture
def fault(jit, launches):
    """Launches a body on named arguments. Returns the fault's reason and its line, or None."""
    from ampcheck._triton import KernelFault

    def run(body, programs=1, /, **arguments):
        launches.raises = True
        try:
            jit(body, arguments)[(programs,)](**arguments)
        except KernelFault as found:
            return found.reason, linecache.getline(found.file, found.line).strip()
        return None

    return run


@pytest.fixture
def evaluate(launches, tmp_path):
    """Runs Triton code on arrays called x, y and z. Its last line is the result."""
    import torch

    def tensor(array):
        bits = torch.from_numpy(np.ascontiguousarray(array).view(np.uint8))
        return bits.view(getattr(torch, array.dtype.name))

    def run(code, *arrays, like, helpers=""):
        *steps, last = textwrap.dedent(code).strip().splitlines()
        loads = [
            f"    {name} = tl.load({name.upper()} + tl.arange(0, {x.size})).reshape({x.shape})"
            for name, x in zip("xyz", arrays, strict=False)
        ]
        source = _SOURCE.format(
            helpers=textwrap.dedent(helpers),
            pointers=", ".join("XYZ"[: len(arrays)]),
            loads="\n".join(loads),
            body=textwrap.indent("\n".join([*steps, f"result = {last}"]), "    "),
        )
        path = tmp_path / f"kernel{len(list(tmp_path.iterdir()))}.py"
        path.write_text(source)
        kernel, outs = runpy.run_path(str(path))["kernel"], np.zeros([2, *like.shape], like.dtype)
        launches.recalls = False
        for n, given in enumerate([[x.copy() for x in arrays], arrays]):
            launches.in_gangs = bool(n)
            kernel[(1,)](tensor(outs[n, ...]), *map(tensor, given))
        assert (launches.fault, launches.hazards) == (None, {})
        assert outs[0].tobytes() == outs[1].tobytes(), "a gang gives other bits"
        return outs[0, ...]

    return run
