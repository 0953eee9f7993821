"""The models and inputs of `ampcheck layers`, from files in KernelBench's format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ampcheck._compare.kernelbench.problem import cast_inputs, draws, listed_by
from ampcheck._compare.kernelbench.source import Settings, Source, require_defined, seed_all
from ampcheck._compare.reach import Reach
from ampcheck._compare.snapshot import initialise_lazy_modules
from ampcheck._errors import InputError
from ampcheck._layers.recording import renaming
from ampcheck._layers.running import Request
from ampcheck._layers.scenes import leaves
from ampcheck._layers.trace import kept_state


def request_for(
    problem_path: Path,
    candidate: Path,
    settings: Settings,
    names: Mapping[str, str | None],
    seed: int,
    where: tuple[str | None, Any],
) -> Request:
    """`where` has a device and a dtype for both models. None leaves them as they are built."""
    problem, solution = Source(problem_path, settings), Source(candidate, settings)
    is_code = candidate.suffix == ".py"
    require_defined(settings, [problem, solution][: 1 + is_code])
    seed_all(seed)
    with solution.keeping_neighbours():
        found = problem.run("Model", "get_init_inputs", "get_inputs")
    with problem.blamed("get_inputs() fails"):
        seed_all(seed + 1)  # as `ampcheck compare` has it
        inputs = cast_inputs(listed_by(found, "get_inputs"), where[1], where[0])
    for _, x, _ in leaves(inputs, ""):
        x.detach_().requires_grad_(x.is_floating_point() and x.itemsize > 1)

    def built(source: Source, name: str, kind: Any) -> Any:
        with problem.blamed("get_init_inputs() fails"):
            seed_all(seed)
            arguments = listed_by(found, "get_init_inputs")
        with source.blamed(f"{name} cannot be built"):
            seed_all(seed)
            if not isinstance(model := kind(*arguments), torch.nn.Module):
                raise InputError(f"{name} must be a torch.nn.Module")
            model.to(*where)
            if any(map(torch.nn.parameter.is_lazy, model.parameters())):
                initialise_lazy_modules(Reach(model, inputs, {}, {}))
            return model

    model: Any
    reference, model = built(problem, "Model", found["Model"]), candidate
    with problem.blamed("Model fails on get_inputs()"), torch.no_grad(), kept_state(reference):
        is_training = any(each.training for each in reference.modules())
        drops_out = is_training and draws(reference, cast_inputs(inputs, None))
    if is_code:
        seed_all(seed)
        model = built(solution, "ModelNew", solution.run("ModelNew", inherited=found)["ModelNew"])
        _copy_weights(reference, model, names)
    for each in (reference, model)[: 1 + is_code] if drops_out else ():
        each.eval()
    return Request(model, reference, inputs, {}, names, seed)


def _copy_weights(reference: Any, model: Any, names: Mapping[str, str | None]) -> None:
    """Those with the same name and shape. The others come from the same random numbers."""
    ours, theirs = (dict(each.named_parameters()) for each in (reference, model))
    rename = renaming(names, [*theirs, *dict(model.named_modules())])
    for name, x in theirs.items():
        if (own := ours.get(rename(name) or "")) is not None and own.shape == x.shape:
            x.data.copy_(own.data)
