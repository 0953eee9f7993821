"""Says where an op runs: its module, its pass, the user's line, and whether under a loss scale."""

import functools
import itertools
import sysconfig
import threading
import weakref
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from pathlib import Path
from types import FrameType
from typing import Any, cast

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ampcheck._ranges.calls import Call
from ampcheck._ranges.record import NOWHERE, Pass, Site
from ampcheck._ranges.tensors import has_floats
from ampcheck._script.modes import ModuleNames
from ampcheck._torch import autograd
from ampcheck._torch.autograd import BACKWARD, MODULE_CALL, OPTIMIZER_STEP, frames
from ampcheck._torch.tensors import tensors_in

_NODES = 2**18  # the latest nodes of autograd's graphs, whose forward lines are remembered


class _Code(Enum):
    USER = auto()
    LIBRARY = auto()
    PLUMBING = auto()  # Python's, PyTorch's and ours
    CHECKPOINT = auto()


@functools.lru_cache(4096)
def _kind_of(file: str) -> _Code:
    path, pytorch = Path(file), Path(torch.__file__).parent
    if path == pytorch / "utils" / "checkpoint.py":
        return _Code.CHECKPOINT
    if file.startswith("<") or any(map(path.is_relative_to, (pytorch, Path(__file__).parents[1]))):
        return _Code.PLUMBING
    if {"site-packages", "dist-packages"} & set(path.parts):
        return _Code.LIBRARY
    return _Code.PLUMBING if path.is_relative_to(sysconfig.get_path("stdlib")) else _Code.USER


class _Stack:
    """The innermost frame of each kind, inside the script and inside any backward pass."""

    module: FrameType | None = None
    user: FrameType | None = None
    library: FrameType | None = None
    in_optimizer = in_checkpoint = False
    in_engine = False  # this thread called backward. On a GPU, another one runs it

    def __init__(self) -> None:
        for frame in frames():
            code = frame.f_code
            if code is BACKWARD:
                self.in_engine = True
                break
            kind, package = _kind_of(code.co_filename), str(frame.f_globals.get("__name__"))
            if code is MODULE_CALL:
                self.module = self.module or frame
            # The temporary file of torch.compile's code looks like a user's.
            elif kind is _Code.USER and not package.startswith("torch."):
                self.user = self.user or frame
            elif kind is _Code.LIBRARY and not self.user:
                self.library = self.library or frame
            self.in_optimizer |= code is OPTIMIZER_STEP
            self.in_checkpoint |= kind is _Code.CHECKPOINT
            if code.co_name == "<module>" and package == "__main__":
                break


class _Nodes:
    """The forward site of each autograd node. Each thread numbers the nodes that it makes."""

    def __init__(self) -> None:
        self._sites = [NOWHERE] * _NODES
        self.count = 0

    def extend(self, count: int, site: Site) -> None:
        """Gives the newest of `count` nodes this site. Other new ones are the last op's."""
        for number in range(max(self.count, count - _NODES), count - 1):
            self._sites[number % _NODES] = self._sites[(self.count - 1) % _NODES]
        self._sites[(count - 1) % _NODES] = site
        self.count = count

    def site_of(self, number: int) -> Site:
        return self._sites[number % _NODES] if 0 < self.count - number <= _NODES else NOWHERE


class Sites:
    def __init__(self) -> None:
        self._paths = ModuleNames()
        self._names = WeakIdKeyDictionary()
        self._named: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._owners = WeakIdKeyDictionary()  # the module of each parameter
        self._new_parameters: list[tuple[str, Any]] = []
        self._trained: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._gradients: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._thread = threading.local()
        self._main_nodes = self._nodes
        self._last_forward = NOWHERE  # of the node that ran last
        self._interned: dict[Site, Site] = {}

    @property
    def _nodes(self) -> _Nodes:
        if not hasattr(self._thread, "nodes"):
            self._thread.nodes = _Nodes()
        return cast(_Nodes, self._thread.nodes)

    def current(self, call: Call) -> Site:
        stack = _Stack()
        in_backward = autograd.in_backward()
        if in_backward and not (stack.module or stack.in_checkpoint):
            site = self._backward(call, stack)
        else:
            site = self._forward(call, stack, self._last_forward if in_backward else NOWHERE)
        site = self._interned.setdefault(site, site)
        if self.has_new_node():
            self._nodes.extend(autograd.nodes_made(), site)
        return site

    def has_new_node(self) -> bool:
        return bool(autograd.nodes_made() > self._nodes.count)

    def _forward(self, call: Call, stack: _Stack, outer: Site) -> Site:
        """The site of an op outside backward, or in a checkpoint's recomputation at `outer`."""
        module = self._module(stack.module.f_locals["self"]) if stack.module else outer.module
        library = stack.library and f"{stack.library.f_code.co_filename}:{stack.library.f_lineno}"
        user = stack.user
        file, line = (user.f_code.co_filename, user.f_lineno) if user else (outer.file, outer.line)
        if not (module or (torch.is_grad_enabled() and stack.in_optimizer)):
            # Clipping, unscaling and a step that is written by hand count as the optimizer's.
            owners = [self.owner_of(x) for x in call.written]
            owners += [self._gradients.get(x.untyped_storage()) for x in call.inputs]
            known = set(owners) - {None}
            if known or stack.in_optimizer:
                module = str(known.pop()) if len(known) == 1 else ""
                return Site(module, call.op.name, Pass.OPTIMIZER, file, line, library)
        # As in `loss * scale`.
        is_scaled = not module and _is_scalar_product(call) and call.read[0].requires_grad
        return Site(module, call.op.name, Pass.FORWARD, file, line, library, is_scaled=is_scaled)

    def _backward(self, call: Call, stack: _Stack) -> Site:
        parameter = autograd.accumulating_parameter()
        if parameter is not None:
            forward = self._last_forward._replace(module=self._owners.get(parameter, ""))
        else:
            if (number := autograd.running_node_number()) is not None:
                nodes = self._nodes if stack.in_engine else self._main_nodes
                self._last_forward = nodes.site_of(number)
            forward = self._last_forward
        return forward._replace(op=call.op.name, pass_=Pass.BACKWARD, forward_op=forward.op or None)

    def _module(self, module: Any) -> str:
        if module not in self._names:
            for each in module.modules():
                if each not in self._names:
                    self._add(each, self._paths.name([each, *_running_modules()]))
        return str(self._names[module])

    def _add(self, module: Any, path: str) -> None:
        """Names a module. Two models can have the same paths, so the later one's get a number."""
        names = itertools.chain([path], (f"{path}#{number}" for number in itertools.count(2)))
        name = self._names[module] = next(each for each in names if each not in self._named)
        self._named[name] = module
        for parameter in module.parameters(recurse=False):
            if parameter not in self._owners:
                self._owners[parameter] = name
                self._new_parameters.append((name, parameter))

    def take_new_parameters(self) -> Iterator[tuple[str, Any]]:
        """Each parameter once, with its module."""
        found, self._new_parameters = self._new_parameters, []
        is_lazy = torch.nn.parameter.is_lazy
        return ((name, x) for name, x in found if not is_lazy(x) and has_floats(x))

    def note_gradient(self, parameter: Any, gradient: Any) -> None:
        if has_floats(parameter):
            module = self._owners.get(parameter, "")
            self._trained[parameter.untyped_storage()] = module
            self._gradients[gradient.untyped_storage()] = module

    def owner_of(self, x: Any) -> str | None:
        """The module, if `x` lies in a parameter that has had a gradient."""
        return self._trained.get(x.untyped_storage()) if has_floats(x) else None


class Unscaled:
    """The tensors that are known not to grow with the loss scale.

    Backward has such ops too. That of rsqrt cubes the forward result, and no scale changes that.
    """

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._task = -1

    def note(self, tensors: Iterable[Any], is_scaled: bool) -> None:
        for x in tensors:
            (self._storages.discard if is_scaled else self._storages.add)(x.untyped_storage())

    def feed(self, call: Call) -> bool:
        """Whether a call in backward reads only such tensors."""
        if self._task != (task := autograd.backward_number()):
            self._task = task
            self.note(filter(has_floats, tensors_in(autograd.incoming_gradients())), is_scaled=True)
        floats = [x for x in call.read if x.is_floating_point()]
        known = (has_floats(x) and x.untyped_storage() in self._storages for x in floats)
        return bool(floats) and all(known)


def _is_scalar_product(call: Call) -> bool:
    return call.op.name in ("mul", "mul_") and all(x.numel() == 1 for x in call.read)


def _running_modules() -> list[Any]:
    """The modules that are running any method, since a script may call `generate` itself."""
    methods = (each for each in frames() if each.f_code.co_varnames[:1] == ("self",))
    owners = (each.f_locals.get("self") for each in methods if each.f_code.co_name != "__init__")
    return list({id(x): x for x in owners if isinstance(x, torch.nn.Module)}.values())
