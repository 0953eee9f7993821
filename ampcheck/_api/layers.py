"""The public functions for whole models."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ampcheck._api.types import Row
from ampcheck._errors import InputError

if TYPE_CHECKING:  # it imports PyTorch
    from ampcheck._layers.running import Request

Names = Mapping[str, str | None] | Callable[[str], str | None] | None


def compare_layers(
    model: Any,
    reference: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    names: Names = None,
    strict: bool = False,
    seed: int = 0,
) -> list[Row]:
    """Asserts that each module of `model` is as accurate as the reference's, on the same inputs.

    `reference` is an `nn.Module`, called with `*args, **kwargs`. `model` is another, or what one
    computed: a mapping from module names to outputs, or the path of a `.safetensors`, `.npz` or
    `.pt` file of them, such as `record` writes. `names` maps its names to the reference's.

    Rows come in the order of execution. Each has a `module`, and fails only for that module's own
    error. Gradients are judged too, if `model` is a module that has any and autograd is on. It
    raises and warns as `compare` does, and changes neither model.
    """
    __tracebackhide__ = True
    from ampcheck._api.settings import as_they_were

    with as_they_were():
        from ampcheck._api.conclusion import conclude
        from ampcheck._layers.audit import Audit
        from ampcheck._oracle.tuning import collected_at_the_end

        request = _request(model, reference, args, kwargs, names, seed)
        with collected_at_the_end():
            found = Audit(request, lambda case: isolating("model", case, request)).run()
    return conclude(found, strict)


def isolating(model: str, case: str, request: "Request") -> str:
    """The line that hands a call to `compare`. `model` is how to write the first argument."""
    names = request.names
    more = ", kwargs" * bool(request.kwargs)
    more += f", names={'names' if callable(names) else dict(names)}" if names else ""
    call = f"ampcheck.isolate({model}, reference, {json.dumps(case)}, args{more})"
    return f"ampcheck.compare({f'*{call}' if request.is_live else f'kernel, *{call}[1:]'})"


def isolate(
    model: Any,
    reference: Any,
    module: str,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    names: Names = None,
) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    """One module of each model, and the `args` and `kwargs` that the model's was called with.

    These four are the arguments of `compare` and `explain`. `module` is a name in the reference,
    with `#2` for its second call. The rest is as for `compare_layers`. If `model` is only a
    recording, None stands in place of its module.
    """
    from ampcheck._api.settings import as_they_were

    with as_they_were():
        from ampcheck._layers.handover import isolated

        if not isinstance(module, str):
            raise InputError("the third argument of isolate is the name of a module")
        return isolated(_request(model, reference, args, kwargs, names, 0), module)


def record(model: Any, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
    """A context that writes the inputs and outputs of each of the model's modules to `path`.

    The file is in the safetensors format, and `compare_layers` takes it in place of the model. If
    the block raises, nothing is written.
    """
    import torch

    from ampcheck._layers.files import recording_to

    if not isinstance(model, torch.nn.Module):
        raise InputError(f"record takes an nn.Module, and not a {type(model).__name__}")
    return recording_to(model, Path(path))


def _request(model: Any, reference: Any, args: Any, kwargs: Any, *rest: Any) -> "Request":
    from ampcheck._layers.running import Request

    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    return Request(model, reference, args, dict(kwargs or {}), *rest)
