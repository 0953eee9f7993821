"""Tells, in a child process, work that a watch would want from the mere loading of data."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import overrides

from ampcheck._script.calls import Call
from ampcheck._script.compiled import noticing_compiled
from ampcheck._script.modes import entered, isolated
from ampcheck._torch.compiler import in_cuda_graph
from ampcheck._torch.modes import hidden_from_layers
from ampcheck._torch.tensors import tensors_in

_MOVES = """
    getitem index_select gather cat concat concatenate stack hstack vstack pad pad_sequence flip
    roll repeat tile where masked_fill triu tril constant kaiming_uniform repr format
"""
_NO_ARITHMETIC = frozenset(_MOVES.split())
_CASTS = ("to", "type", "type_as", "half", "bfloat16")


@contextlib.contextmanager
def looking(tell: Callable[[str], None]) -> Iterator[None]:
    """A context that calls `tell` with what this process has done, if that matters."""

    def on_compiled(_: str) -> None:
        if not (_is_starting() or _is_loader()):
            tell("ran compiled code")

    lookout = _Lookout(tell)
    with (
        hidden_from_layers(lookout),
        entered(lookout, lookout.__torch_function__, lambda: lookout),
        noticing_compiled(on_compiled, sees_ops=False),
    ):
        yield


class _Lookout(overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, tell: Callable[[str], None]) -> None:
        super().__init__()
        self._tell, self._has_told = tell, False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        returned = function(*args, **(kwargs or {}))
        if not (torch.compiler.is_compiling() or self._has_told or _is_starting()):
            with isolated(lambda _: self._say("used PyTorch")):
                if _matters(Call(function, args, kwargs or {}), returned):
                    self._say("computed on float tensors")
        return returned

    def _say(self, deed: str) -> None:
        self._has_told = True
        self._tell(deed)


def _matters(call: Call, returned: Any) -> bool:
    computes = call.may_compute() and call.name not in _NO_ARITHMETIC and call.computed(returned)
    is_a_model = any(isinstance(x, torch.nn.Parameter) for x in call.tensors)
    if computes and (is_a_model or not _is_loader()):
        return True
    # A cast, or a loader's preprocessing, matters only if it overflows a narrow format.
    narrow = [x for x in tensors_in(returned) if x.is_floating_point() and x.element_size() <= 2]
    if not narrow or not (computes or call.name in _CASTS) or in_cuda_graph():
        return False
    return not _are_finite(narrow) and _are_finite(call.tensors)


def _are_finite(tensors: list[Any]) -> bool:
    return all(x.is_meta or x.detach().float().isfinite().all() for x in tensors)


def _is_loader() -> bool:
    """Whether this is a DataLoader's worker, whose results the script's own process gets."""
    return torch.utils.data.get_worker_info() is not None


def _is_starting() -> bool:
    """Whether a spawned child is importing the script again. Those lines were watched once."""
    return bool(vars(multiprocessing.current_process()).get("_inheriting"))
