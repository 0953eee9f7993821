"""Where code may patch PyTorch: its functions, its classes' methods and its global hooks."""

from typing import Any

import torch


def namespaces() -> list[Any]:
    """The modules and classes whose functions a reference calls."""
    layers = (x for x in vars(torch.nn).values() if isinstance(x, type))
    classes = (each for x in (torch.Tensor, *layers) for each in x.__mro__)
    modules = torch, torch.nn, torch.nn.functional, torch.autograd, torch.linalg, torch.special
    return [*modules, torch.fft, torch._C._nn, *dict.fromkeys(classes)]


def global_hooks() -> list[dict[Any, Any]]:
    """The tables of the hooks that run for every module."""
    found = vars(torch.nn.modules.module).items()
    return [x for name, x in found if name.startswith("_global_") and isinstance(x, dict)]


def is_compilers(function: Any) -> bool:
    """Whether torch.compile has put it in place, which it does once in a process."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return bool(home.startswith(("torch._dynamo", "torch._compile")))
