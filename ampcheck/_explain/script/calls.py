"""The part of a reproducer that makes the tensors and calls the op."""

import math
import os
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ampcheck._errors import InputError
from ampcheck._explain.script import memory
from ampcheck._explain.script.dialects import ONNX_SESSION, Dialect
from ampcheck._explain.script.spelling import Code, Script, source
from ampcheck._explain.shrink import period_of
from ampcheck._explain.trial import Trial
from ampcheck._formats import USUAL, Array, Shape, format_of, widen
from ampcheck._layouts import extent
from ampcheck._tensors import (
    OUT,
    cotangent_name,
    gradient_name,
    is_cotangent,
    is_gradient,
    mutated_name,
)
from ampcheck._usercode import CodeRef
from ampcheck._worker.execute import backward_takes_all, told_keywords
from ampcheck._worker.messages import Answer

_STANDARD = {
    r"\bctypes\.": "import ctypes",
    r"\bimportlib\.": "import importlib",
    r"\bmmap\.": "import mmap",
    r"\bsys\.": "import sys",
    r"\b(inf|nan)\b": "from math import inf, nan",
    r"\bPath\(": "from pathlib import Path",
}
_WORDS: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}


@dataclass(frozen=True)
class Reproducer:
    trial: Trial
    dialect: Dialect
    folder: Path  # where the script will lie

    @property
    def variables(self) -> str:
        return ", ".join(map(self._variable, self._arrays))

    @property
    def read_only(self) -> str:
        return ", ".join(
            self._variable(n) for n in self._arrays if n not in self.trial.call.mutates
        )

    @property
    def written_outside(self) -> str:
        variables = {key: self._variable(key) for key in self._arrays}
        return memory.count_written_outside(self.trial, variables, self.dialect.library)

    @property
    def _arrays(self) -> dict[str, Array]:
        return self.trial.inputs | {cotangent_name(n): x for n, x in self._cotangents.items()}

    @property
    def _cotangents(self) -> dict[str, Array]:
        """Those that reached the kernel's backward."""
        answer = self.trial.answer
        unused = (*answer.unchecked, *answer.detached) if isinstance(answer, Answer) else ()
        return {name: x for name, x in self.trial.call.cotangents.items() if name not in unused}

    def imports(self, body: str) -> list[str]:
        standard = [line for pattern, line in _STANDARD.items() if re.search(pattern, body)]
        extra = ["import ml_dtypes"] * ("ml_dtypes." in body)
        return [*standard, "", *extra, *self.dialect.imports]

    def tensors(self) -> str:
        lines = []
        if self.dialect.library == "cupy":
            lines.append(f"cupy.cuda.Device({self._index}).use()")
        if self.dialect.library == "paddle":
            lines.append(f"paddle.set_device({self._device})")
        for key, x in self._arrays.items():
            name = self._variable(key)
            fields = {"dtype": self._dtype(x.dtype), "device": self._device}
            if len(values := _listed(x)) > 24:
                lines += textwrap.wrap(
                    f"{name} = {values}", 100, subsequent_indent="    ", **_WORDS
                )
                values = name
            made = self.dialect.tensor.format(values=values, shape=list(x.shape), **fields)
            lines.append(f"{name} = {made}")
            laid_out = memory.placed(self.trial, key, name, self.dialect.library)
            layout = self.trial.layouts.get(key, "contiguous")
            if laid_out := laid_out or self._laid_out(name, x, layout):
                lines.append(laid_out)
        return "\n".join(lines)

    def result(self) -> tuple[str, str]:
        """Statements to run once, and those that call the op and set `result`."""
        call, tensor = self.trial.call, self.trial.tensor
        own_backward = call.kernel_grad if is_gradient(tensor) else None
        code = own_backward or call.kernel or (call.reference if call.in_pytorch else None)
        lines = [f'print("running {self.dialect.library}", {self.dialect.version}, flush=True)']
        if self.dialect.library == "onnxruntime":
            lines.insert(0, f"{ONNX_SESSION}\n\n")
        if launches := self.dialect.launches:
            fields = {"place": call.place, "tuning": call.tuning, "tensors": self.variables}
            lines.append(launches.format(**fields))
        if call.place != "cpu" and not (
            own_backward or call.kernel or self.trial.format.rounds_operands
        ):
            lines += self.dialect.on_cuda
        if isinstance(code, CodeRef):
            filling = memory.nan_when_empty(self.trial, self.dialect.library)
            lines = [*filling, *self._loading(code), *lines]
        elif self.dialect.bindings is None:
            from ampcheck._explain.script.onnx_call import onnx_statements

            position = self.trial.outputs.index(tensor)
            *session, run = onnx_statements(call, self._device)
            return "\n".join([*lines, *session]), f"{run}\nresult = outputs[{position}]"
        statements, expression = self._call(bool(code), bool(own_backward))
        mutated = {mutated_name(name): self._variable(name) for name in call.mutates}
        if tensor in mutated:
            steps = [*statements, expression, f"result = {mutated[tensor]}"]
        elif not is_gradient(tensor):
            steps = [*statements, f"result = {self._outputs(expression, [tensor])}"]
        else:
            floats = [name for name, x in call.inputs.items() if format_of(x)]
            floats = floats if own_backward else list(call.gradients or floats)
            position = [gradient_name(name) for name in floats].index(tensor)
            if own_backward:
                found = f"gradients = {expression}\n" + (
                    "gradients = gradients if isinstance(gradients, (tuple, list)) else [gradients]"
                )
            else:
                names = ", ".join(map(self._variable, floats))
                outputs = self._outputs(expression, list(self._cotangents))
                incoming = ", ".join(self._variable(cotangent_name(n)) for n in self._cotangents)
                incoming = f"[{incoming}]" if len(self._cotangents) > 1 else incoming
                found = str(self.dialect.gradients).format(
                    floats=names, call=outputs, cotangent=incoming
                )
            steps = [*statements, found, f"result = gradients[{position}]"]
        return "\n".join(lines), "\n".join(self._compiled(steps))

    def _compiled(self, steps: list[str]) -> list[str]:
        if not self.dialect.compiled:
            return steps
        names = self.variables
        body = textwrap.indent("\n".join([*steps, "return result"]), "    ")
        return [f"\n\n@jax.jit\ndef compiled({names}):\n{body}\n\n\nresult = compiled({names})"]

    def _call(self, is_users: bool, is_backward: bool) -> tuple[list[str], str]:
        call, library, tensors = self.trial.call, self.dialect.library, self.tensors()
        script = Script("\n".join([*self.imports(tensors), tensors]))
        given = {name: Code(self._variable(name), script) for name in call.inputs} | call.scalars
        inputs: list[Any] = [given[name] for name in call.input_names]
        attrs = dict(call.attrs)
        if call.told_dtype:
            dtype = Code(self._dtype(call.format_of(OUT).dtype), script)
            told = self.trial.check.worker(self.trial.backend).run(told_keywords, call)
            for name in told if isinstance(told, list) else ():
                attrs[name] = Code(self._device, script) if name == "device" else dtype
        if is_users:
            first = [Code(self._incoming, script)] if is_backward else []
            spelled = Code("kernel", script)(*first, *inputs, **attrs)
        else:
            ops = script.bindings(str(self.dialect.bindings), library)
            spelled = ops[call.op](*inputs, **attrs)
        if library == "onnxruntime":
            return [f"{name} = ort_value({name})" for name in map(self._variable, call.inputs)], (
                f"to_numpy({self._outputs(source(spelled), [self.trial.tensor], force=True)})"
            )
        return script.statements, source(spelled)

    @property
    def _incoming(self) -> str:
        """The first argument of the user's own backward."""
        call = self.trial.call
        names = {name: self._variable(cotangent_name(name)) for name in self._cotangents}
        if self.trial.check.worker(self.trial.backend).run(backward_takes_all, call) is True:
            return f"({''.join(f'{names.get(output)}, ' for output in call.outputs).strip()})"
        return next(iter(names.values()))

    def _outputs(self, expression: str, wanted: list[str], force: bool = False) -> str:
        """Picks one output or a list of them, where the op returns several."""
        if self.dialect.library == "onnxruntime" and not force:
            return expression
        call, forward = self.trial.call, self.trial.but(tensor=OUT)
        names = list(call.outputs)
        if call.kernel or call.in_pytorch:
            # A kernel's mapping may have its keys in another order than the reference's.
            raw = forward.ask_kernel(outputs=(), first_label=None)
            own = list(raw.tensors) if isinstance(raw, Answer) else names
            if call.first_label and f"{OUT}:{call.first_label}" in own:
                first = min(set(names) - set(own), default=OUT)
                own = [first, *(OUT if n == f"{OUT}:{call.first_label}" else n for n in own[1:])]
            names = own if set(names) <= set(own) else names
            expression = f"outputs_of({expression})"
        elif len(names) == 1:
            return expression
        at = [names.index(name) for name in wanted]
        return f"list(map({expression}.__getitem__, {at}))" if at[1:] else f"{expression}{at}"

    def _loading(self, code: CodeRef) -> list[str]:
        module = Path(code.module).stem if code.module.endswith(".py") else code.module
        folder = os.path.relpath(code.folder, self.folder)
        lines = [
            f"sys.path.insert(0, str(Path(__file__).resolve().parent / {folder!r}))",
            *["torch.manual_seed(0)"]
            * (self.trial.call.in_pytorch and self.dialect.library == "torch"),
            f"kernel = importlib.import_module({module!r}).{code.function}",
        ]
        return lines if code is self.trial.call.kernel_grad else [_OUTPUTS_OF, *lines]

    def _laid_out(self, name: str, x: Array, layout: str | Shape) -> str | None:
        if layout == "contiguous" or not x.size or not self.dialect.reordered:
            return None
        if not isinstance(layout, str):
            size = extent(x.shape, layout)
            fields = {"shape": list(x.shape), "strides": list(layout), "size": size}
            return self.dialect.with_strides.format(x=name, library=self.dialect.library, **fields)
        axes = list(range(x.ndim))
        order = axes[::-1] if layout == "transposed" else [0, *axes[2:], 1]
        templates = {"strided": self.dialect.strided, "offset": self.dialect.offset}
        template = templates.get(layout, self.dialect.reordered)
        if format_of(x) not in USUAL:
            template = template.replace(" * nan", "")
        back = np.argsort(order).tolist()
        return f"{name} = " + template.format(
            x=name, order=order, back=back, library=self.dialect.library
        )

    @staticmethod
    def _variable(name: str) -> str:
        if is_cotangent(name):
            return re.sub(r"\W", "_", name.removeprefix("the ").replace(f" of {OUT}", ""))
        return f"{name}_" if name in _TAKEN else name

    def _dtype(self, dtype: np.dtype[Any]) -> str:
        if not hasattr(np, dtype.name) and self.dialect.dtype.startswith("numpy"):
            return f"ml_dtypes.{dtype.name}"
        if self.dialect.library == "torch" and dtype.name.startswith("float4"):
            raise InputError("--script cannot spell PyTorch's packed fp4 tensors")
        # JAX has no 64-bit integers unless it is told to.
        narrowed = self.dialect.library == "jax" and dtype.name == "int64"
        return self.dialect.dtype.format(name="int32" if narrowed else dtype.name)

    @property
    def _index(self) -> int:
        return int(self.trial.place.partition(":")[2] or 0)

    @property
    def _device(self) -> str:
        return self.dialect.devices[self.trial.place != "cpu"].format(index=self._index)


# The script's own names, which an input of a user's op may have too.
_TAKEN = {"kernel", "cotangent", "result", "gradients", "output", "leaves", "each", "out", "before"}
_TAKEN |= {"storage", "steps", "view", "got", "expected", "outputs", "compiled", "pullback", "sys"}
_TAKEN |= {"reserved", "mmap"}

_OUTPUTS_OF = """
def outputs_of(returned):
    returned = list(returned.values()) if isinstance(returned, dict) else returned
    if isinstance(returned, (tuple, list)):
        return [each for part in returned if part is not None for each in outputs_of(part)]
    return [returned]

"""


def _listed(x: Array) -> str:
    """A Python list of x's values. What repeats is written once."""
    period = period_of(x)
    values = source((widen(period) if format_of(x) else period).tolist())
    if len(period) == x.size:
        return values
    repeated = f"{values} * {math.ceil(x.size / len(period))}"
    if x.size % len(period):
        return f"({repeated})[:{x.size}]"
    return repeated if len(repeated) < 80 else f"({repeated})"  # so that it can be wrapped
