"""A good kernel: 16 bits in and out, fp32 inside. It is the op's formula, run on NumPy or CuPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ampcheck._backends.arrays import ArrayTransport
from ampcheck._formats import USUAL, Format, format_of
from ampcheck._ops import Op
from ampcheck._oracle.arithmetic import Float32
from ampcheck._oracle.evaluate import Evaluation
from ampcheck._tensors import mutated_name, output_label


class Builtin(ArrayTransport):
    def kernels(
        self, op: Op, out: Callable[[str], Format]
    ) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Forward and backward, called like a `--kernel` and a `--kernel-grad`.

        `out` gives each output's format.
        """

        def evaluated(inputs: Any, keywords: dict[str, Any]) -> Evaluation:
            named = dict(zip(op.inputs, inputs, strict=True))
            scalars = {name: x for name, x in named.items() if isinstance(x, float | None)}
            # Indices steer the formula, which runs on the host.
            data = {
                name: x.astype(np.float32) if format_of(x) else self.download(x)
                for name, x in named.items()
                if name not in scalars
            }
            attrs = {name: keywords[name] for name in op.attrs if name in keywords}
            return Evaluation(
                op.formula, Float32(self.xp), data, attrs | scalars, None, op.mutates or ()
            )

        def forward(*inputs: Any, **keywords: Any) -> dict[str, Any]:
            run, named = evaluated(inputs, keywords), dict(zip(op.inputs, inputs, strict=True))
            for name in op.mutates or ():
                named[name][...] = self._like(named[name], run.outputs[mutated_name(name)])
            return {
                output_label(name): self._rounded(value, out(name)) if format_of(value) else value
                for name, value in run.returned.items()
            }

        def backward(cotangents: Any, *inputs: Any, **keywords: Any) -> list[Any]:
            run = evaluated(inputs, keywords)
            pairs = zip(run.returned, cotangents, strict=False)
            found = run.gradients(
                {name: x.astype(np.float32) for name, x in pairs if x is not None}
            )
            floats = [x for x in inputs if not isinstance(x, float | None) and format_of(x)]
            return [self._like(*pair) for pair in zip(floats, found.values(), strict=True)]

        return forward, backward

    def _rounded(self, x: Any, fmt: Format) -> Any:
        return x.astype(fmt.dtype) if fmt in USUAL else self.upload(fmt.round(self.download(x)))

    def _like(self, stored: Any, x: Any) -> Any:
        return self._rounded(x, fmt) if (fmt := format_of(stored)) else x.astype(stored.dtype)
