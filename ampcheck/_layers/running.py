"""Runs the model and the reference, each by itself, and pairs what they did."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ampcheck._errors import InputError
from ampcheck._layers.files import load, place_of
from ampcheck._layers.free_run import free_run
from ampcheck._layers.pairing import Pairing
from ampcheck._layers.recording import Names, Recording, weights_of
from ampcheck._layers.scenes import Scene, Value, mapped
from ampcheck._layers.trace import kept_state, trace
from ampcheck._layers.weights import with_weights_like
from ampcheck._oracle.tuning import keep_freed_memory
from ampcheck._torch.modules import unwrapped


@dataclass(frozen=True)
class Request:
    """The arguments of `compare_layers`."""

    model: Any
    reference: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    names: Names = None
    seed: int = 0

    @property
    def is_live(self) -> bool:
        return isinstance(self.model, torch.nn.Module)


@dataclass(frozen=True)
class Runs:
    recording: Recording
    pairing: Pairing
    has_gradients: bool


@contextlib.contextmanager
def both_run(request: Request) -> Iterator[Runs]:
    """A context in which their segments can be run again. It leaves both models as they were."""
    _require_modules(request)
    keep_freed_memory()
    reference, given = unwrapped(request.reference), (request.args, request.kwargs)
    modules = [name for name, _ in reference.named_modules()]
    has_gradients = request.is_live and torch.is_grad_enabled()
    with torch.inference_mode(False), contextlib.ExitStack() as stack:
        if request.is_live:
            model = request.model
            with torch.set_grad_enabled(has_gradients):
                call = trace(model, *_placed(given, model, reference))
            passes = [Recording.of([call], weights_of(model), place_of(model))]
            has_gradients &= any(
                x.requires_grad for each in call.calls() for x in each.outputs.values()
            )
            stack.enter_context(kept_state(model))
            given = _placed(given, reference, model)
        elif isinstance(request.model, Mapping):
            passes = [Recording.from_flat(request.model)]
        else:
            passes = load(Path(request.model))
        passes = [each.renamed(request.names, modules) for each in passes]
        recording, given = _on_these_inputs(passes, reference, given, request.is_live)
        dtype = _narrower_dtype(recording, reference)
        given = mapped(given, lambda x: x.to(dtype) if dtype and x.is_floating_point() else x)
        stack.enter_context(with_weights_like(reference, recording.weights, dtype))
        root = free_run(reference, given)
        stack.enter_context(kept_state(reference))
        if not recording.is_whole:
            recording = replace(recording, place=place_of(reference))
        yield Runs(recording, Pairing(root, recording), has_gradients)


def _require_modules(request: Request) -> None:
    if not isinstance(request.reference, torch.nn.Module):
        raise InputError(
            f"the reference must be an nn.Module, and is a {type(request.reference).__name__}. "
            "For a function, call ampcheck.compare(kernel, reference, args)."
        )
    if not (request.is_live or isinstance(request.model, Mapping | str | os.PathLike)):
        raise InputError(
            "the model must be an nn.Module, a mapping from module names to outputs, or the path "
            f"of a file of them. It is a {type(request.model).__name__}."
        )
    if isinstance(unwrapped(request.reference), torch.jit.ScriptModule):
        raise InputError("the reference cannot run in float64: TorchScript hides its casts")
    for role in ("model", "reference") if request.is_live else ("reference",):
        for name, x in getattr(request, role).named_parameters():
            if is_lazy(x) or x.is_meta:
                raise InputError(f"the {role}'s {name} has no values yet. Load its weights first.")


def _placed(given: Any, model: Any, other: Any) -> Any:
    """The arguments on this model's device, if the other model has another."""
    own, theirs = (next((x.device for x in each.parameters()), None) for each in (model, other))
    is_apart = own and theirs and own != theirs
    return mapped(given, lambda x: x.to(own) if x.device == theirs else x) if is_apart else given


def _on_these_inputs(
    passes: list[Recording], reference: Any, given: Any, is_live: bool
) -> tuple[Recording, Any]:
    """The pass that had these arguments, and those in the dtypes that it had them in."""
    ours = [(k, x) for k, x, inside in Scene(*given).inputs(reference) if not inside]
    for recording in passes:
        calls = [] if is_live else recording.calls.get("", [])
        theirs = {label: x for call in calls for label, x in (call.inputs or {}).items()}
        pairs = {k: (x, theirs[k].data) for k, x in ours if k in theirs}
        if not (others := [k for k, (x, y) in pairs.items() if not _is_cast_of(x, y)]):
            dtypes = {id(x): y.dtype for x, y in pairs.values()}
            return recording, mapped(given, lambda x: x.to(dtypes.get(id(x), x.dtype)))  # noqa: B023
    x, y = pairs[others[0]]
    how = (
        f"the shape {list(y.shape)}, not {list(x.shape)}" if x.shape != y.shape else "other values"
    )
    raise InputError(f"the model was recorded on other inputs: its {others[0]} had {how}")


def _is_cast_of(x: Any, recorded: Any) -> bool:
    return Value(recorded).holds(x.to(recorded.dtype))


def _narrower_dtype(recording: Recording, reference: Any) -> Any:
    """That of most outputs, if the reference's weights are wider and no others are known."""
    calls = (call for each in recording.calls.values() for call in each)
    outputs = [x.data.dtype for call in calls for x in call.outputs.values() if x.is_data]
    weights = [x.dtype for x in reference.parameters() if x.is_floating_point()]
    autocasts = any(torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda"))
    if not (outputs and weights) or (autocasts and not recording.weights):
        return None
    if recording.weights:  # then only for a weight that the model has under another name
        outputs = [getattr(torch, x.dtype) for x in recording.weights.values()]
    theirs, own = (max(dict.fromkeys(each), key=each.count) for each in (outputs, weights))
    theirs = torch.float32 if theirs is torch.float64 else theirs
    return theirs if theirs.is_floating_point and 1 < theirs.itemsize < own.itemsize else None
