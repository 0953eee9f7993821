"""A good kernel: 16 bits in and out, fp32 inside. It is the op's formula, run on NumPy or CuPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ampcheck._backends.arrays import ArrayTransport
from ampcheck._formats import Format, format_of
from ampcheck._ops import Op
from ampcheck._oracle.arithmetic import Float32
from ampcheck._oracle.evaluate import Evaluation


class Builtin(ArrayTransport):
    places = ("cpu", "cuda")

    def kernels(self, op: Op, out: Format) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Forward and backward, called like a `--kernel` and a `--kernel-grad`."""

        def evaluated(inputs: Any, keywords: dict[str, Any]) -> Evaluation:
            # Indices steer the formula, which runs on the host.
            data = [x.astype(np.float32) if format_of(x) else self.download(x) for x in inputs]
            attrs = {name: keywords[name] for name in op.attrs}
            named = dict(zip(op.inputs, data, strict=True))
            return Evaluation(op.formula, Float32(self.xp), named, attrs)

        def forward(*inputs: Any, **keywords: Any) -> dict[str, Any]:
            return {
                name.removeprefix("out:"): value.astype(out.dtype) if format_of(value) else value
                for name, value in evaluated(inputs, keywords).outputs.items()
            }

        def backward(cotangent: Any, *inputs: Any, **keywords: Any) -> list[Any]:
            found = evaluated(inputs, keywords).gradients(cotangent.astype(np.float32))
            floats = [x for x in inputs if format_of(x)]
            return [g.astype(x.dtype) for g, x in zip(found.values(), floats, strict=True)]

        return forward, backward
