"""The part of a reproducer that loads the kernel and calls it."""

import os
import re
import textwrap
from pathlib import Path
from typing import Any

from ampcheck._explain.experiments.memory import depends_on
from ampcheck._explain.script.spelling import Code, Script, source
from ampcheck._explain.script.tensors import Tensors, variable
from ampcheck._explain.trial import Trial
from ampcheck._tensors import OUT, cotangent_name, gradient_name, is_gradient, mutated_name
from ampcheck._usercode import CodeRef
from ampcheck._worker.execute import backward_takes_all, told_keywords
from ampcheck._worker.messages import ALLOCATIONS, Answer

_IMPORTS = {rf"\b{name}\.": f"import {name}" for name in ("ctypes", "importlib", "mmap", "sys")}
_IMPORTS |= {r"\b(inf|nan)\b": "from math import inf, nan", r"\bPath\(": "from pathlib import Path"}
_OUTPUTS_OF = """
def outputs_of(returned):
    returned = list(returned.values()) if isinstance(returned, dict) else returned
    if isinstance(returned, (tuple, list)):
        return [each for part in returned if part is not None for each in outputs_of(part)]
    return [returned]

"""


class Reproducer(Tensors):
    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        call = self._call
        self._backward = call.kernel_grad if is_gradient(trial.tensor) else None
        # The user's function, where the library's own op is not what runs.
        self._code = self._backward or call.kernel or (call.reference if call.in_pytorch else None)
        self._variables = ", ".join(map(variable, self.arrays))

    def imports(self, body: str) -> list[str]:
        standard = [line for pattern, line in _IMPORTS.items() if re.search(pattern, body)]
        extra = ["import ml_dtypes"] * ("ml_dtypes." in body)
        return [*standard, "", *extra, *self.templates.imports]

    def setup(self, folder: Path) -> str:
        """Statements to run once, for a script that lies in `folder`."""
        call, templates, library = self._call, self.templates, self.templates.library
        lines = self._loading(self._code, folder) if isinstance(self._code, CodeRef) else []
        lines.append(f'print("running {library}", {library}.__version__, flush=True)')
        if templates.launches:
            fields = {"place": call.place, "tuning": call.tuning, "tensors": self._variables}
            lines.append(templates.launches.format(**fields))
        is_users = self._backward or call.kernel
        if call.place != "cpu" and not (is_users or self.trial.format.rounds_operands):
            lines += templates.on_cuda
        return "\n".join(lines)

    def call(self) -> str:
        """Statements that call the op and set `result`."""
        tensor, (steps, expression) = self.trial.tensor, self._spelled()
        mutated = {mutated_name(name): variable(name) for name in self._call.mutates}
        if tensor in mutated:
            steps, result = [*steps, expression], mutated[tensor]
        elif is_gradient(tensor):
            trained = None if self._backward else self._call.gradients
            floats = list(trained or self._call.floats)
            steps = [*steps, self._gradients(expression, floats)]
            result = f"gradients[{list(map(gradient_name, floats)).index(tensor)}]"
        else:
            result = self._outputs(expression, [tensor])
        text = "\n".join([*steps, f"result = {self.templates.readable.format(result)}"])
        if not self.templates.compiled:
            return text
        body, names = textwrap.indent(f"{text}\nreturn result", "    "), self._variables
        return f"\n\n@jax.jit\ndef compiled({names}):\n{body}\n\n\nresult = compiled({names})"

    def _gradients(self, expression: str, floats: list[str]) -> str:
        if self._backward:
            return (
                f"gradients = {expression}\n"
                "gradients = gradients if isinstance(gradients, (tuple, list)) else [gradients]"
            )
        outputs = list(self.cotangents)
        incoming = ", ".join(variable(cotangent_name(name)) for name in outputs)
        return str(self.templates.gradients).format(
            floats=", ".join(map(variable, floats)),
            call=self._outputs(expression, outputs),
            cotangent=f"[{incoming}]" if outputs[1:] else incoming,
        )

    def _spelled(self) -> tuple[list[str], str]:
        """The call as an expression, after the statements that it needs."""
        call, made = self._call, self.statements
        if not (self._code or self.templates.bindings):
            from ampcheck._explain.script.onnx_call import onnx_call

            return onnx_call(call, self.device)
        script = Script("\n".join([*self.imports(made), made]))
        given = {name: Code(variable(name), script) for name in call.inputs} | call.scalars
        inputs: list[Any] = [given[name] for name in call.input_names]
        attrs = dict(call.attrs)
        if call.told_dtype and isinstance(told := self._ask_worker(told_keywords), list):
            dtype, device = self.dtype(call.format_of(OUT).dtype), self.device
            attrs |= {name: Code(device if name == "device" else dtype, script) for name in told}
        if self._code:
            first = [Code(self._incoming(), script)] if self._backward else []
            spelled = Code("kernel", script)(*first, *inputs, **attrs)
        else:
            ops = script.bindings(str(self.templates.bindings), self.templates.library)
            spelled = ops[call.op](*inputs, **attrs)
        return script.statements, source(spelled)

    def _ask_worker(self, question: Any) -> Any:
        return self.trial.check.worker(self.trial.backend).run(question, self._call)

    def _incoming(self) -> str:
        """The first argument of the user's own backward."""
        names = {name: variable(cotangent_name(name)) for name in self.cotangents}
        if self._ask_worker(backward_takes_all) is True:
            return f"({''.join(f'{names.get(each)}, ' for each in self._call.outputs).strip()})"
        return next(iter(names.values()))

    def _outputs(self, expression: str, wanted: list[str]) -> str:
        """An expression for one output or a list of them, where the op returns several."""
        call, names = self._call, list(self._call.outputs)
        if call.kernel or call.in_pytorch:
            # A kernel's mapping may have its keys in another order than the reference's.
            raw = self.trial.but(tensor=OUT).ask_kernel(outputs=(), first_label=None)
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

    def _loading(self, code: CodeRef, folder: Path) -> list[str]:
        module = Path(code.module).stem if code.module.endswith(".py") else code.module
        home, filling = os.path.relpath(code.folder, folder), self.templates.nan_when_empty
        lines = [filling] if filling and depends_on(self.trial, [ALLOCATIONS]) else []
        lines += [] if self._backward else [_OUTPUTS_OF]
        lines.append(f"sys.path.insert(0, str(Path(__file__).resolve().parent / {home!r}))")
        if self._call.in_pytorch and self.templates.library == "torch":
            lines.append("torch.manual_seed(0)")
        return [*lines, f"kernel = importlib.import_module({module!r}).{code.function}"]
