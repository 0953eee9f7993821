"""Runs a model, and notes each call of a module with all its tensors."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ampcheck._layers.scenes import NEW, STATE, Scene, Value, mapped, unseen
from ampcheck._torch.autograd import as_intermediate, in_backward
from ampcheck._torch.modules import intercepted, is_compiled, without_checkpoints
from ampcheck._torch.settings import Autocast, autocast_state
from ampcheck._torch.tensors import writes_to


@dataclass(eq=False)
class Call:
    """One call of a module. One that was read from a file has only the first four fields."""

    name: str
    number: int | None  # among the module's calls, from 1. None if a file does not say
    inputs: dict[str, Value] | None = None  # by label
    outputs: dict[str, Value] = field(default_factory=dict)  # with the arguments that it changed

    module: Any = None
    autocast: Autocast = ()  # which its caller may have switched on or off
    children: list["Call"] = field(default_factory=list)
    before: Scene = field(default_factory=lambda: Scene([], {}))
    after: Scene = field(default_factory=lambda: Scene([], {}))
    inside: set[str] = field(default_factory=set)  # the labels that lie in objects
    written: dict[Value, Value] = field(default_factory=dict)  # in place: from what, to what
    constants: Mapping[Value, Any] = field(default_factory=dict)  # the model's own tensors

    def calls(self) -> Iterator["Call"]:
        """Those that it made at any depth, and then itself: the order in which they ended."""
        for child in self.children:
            yield from child.calls()
        yield self


class _Tracer:
    def __init__(self, names: Mapping[Any, str]) -> None:
        self.outermost: list[Call] = []
        self._names, self._counts = names, Counter[str]()
        self._running: list[Call] = []
        self._values: dict[int, tuple[weakref.ref[Any], int, Value]] = {}  # by a tensor's id

    def __call__(self, module: Any, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if in_backward():  # a checkpoint repeats its forward pass
            return inner(*args, **kwargs)
        name, given = self._names[module], dict[Value, Any]()
        if not name and not self._running:
            self._counts.clear()
        self._counts[name] += 1
        call = Call(name, self._counts[name], module=module, autocast=autocast_state())
        call.before = self._copied(Scene.of(module, args, kwargs), given, {})
        self._running.append(call)
        try:
            result = inner(*args, **kwargs)
        finally:
            self._running.pop()
        now: dict[int, Value] = {}
        call.after = self._copied(Scene.of(module, args, kwargs, result), {}, now)
        with unseen():
            news = {old: now.get(id(x)) or self._value(x) for old, x in given.items()}
        call.written = {old: new for old, new in news.items() if new is not old}
        (self._running[-1].children if self._running else self.outermost).append(call)
        if not self._running:
            _label(call, given)
        return result

    def _copied(self, scene: Scene, tensors: dict[Value, Any], values: dict[int, Value]) -> Scene:
        def value(x: Any) -> Value:
            if id(x) not in values:
                values[id(x)] = self._value(x)
                tensors[values[id(x)]] = x
            return values[id(x)]

        with unseen():
            return mapped(scene, value)  # type: ignore[no-any-return]

    def _value(self, x: Any) -> Value:
        """A Triton kernel writes without PyTorch's counting it, so the bits must tell."""
        tensor, writes, known = self._values.get(id(x), (None, 0, None))
        if tensor and known and tensor() is x and writes == writes_to(x) and known.holds(x):
            return known
        self._values[id(x)] = weakref.ref(x), writes_to(x), (new := Value.of(x))
        return new


def _label(outermost: Call, tensors: Mapping[Value, Any]) -> None:
    """Fills in the inputs and outputs. State that never changes is the model's, as a weight is."""
    first, last = (
        {x for label, x, _ in scene.inputs(outermost.module) if label.startswith(STATE)}
        for scene in (outermost.before, outermost.after)
    )
    constants = {x: tensors[x] for x in first & last}
    for call in outermost.calls():
        inputs, outputs = call.before.inputs(call.module), call.after.outputs(call.module)
        call.inputs, call.constants = {}, constants
        for label, x, inside in inputs:
            if not (label.startswith(STATE) and x in constants):
                call.inputs[label] = x
                call.inside.update([label] * inside)
        for label, x, inside in outputs:
            was = label.removeprefix(NEW)
            is_same = call.inputs.get(was) is x or (was.startswith(STATE) and x in constants)
            if was == label or not is_same:
                call.outputs[label] = x
                call.inside.update([label] * inside)


@contextlib.contextmanager
def tracing(model: Any, into_compiled: bool = False) -> Iterator[list[Call]]:
    """A context that lists the outermost calls of the model and of its modules."""
    names = {module: name for name, module in model.named_modules()}
    for module in [] if into_compiled else list(filter(is_compiled, names)):
        for each in list(module.modules())[1:]:
            names.pop(each, None)
    with intercepted(names, tracer := _Tracer(names)):
        yield tracer.outermost


def trace(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], into_compiled: bool = False
) -> Call:
    """The model's call on copies of the arguments."""
    copies: dict[int, Any] = {}

    def copied(x: Any) -> Any:
        if id(x) not in copies:
            new = (value := Value.of(x)).tensor()
            copies[id(x)] = as_intermediate(new.requires_grad_()) if value.requires_grad else new
        return copies[id(x)]

    with unseen():
        args, kwargs = mapped((list(args), dict(kwargs)), copied)
    with kept_state(model), without_checkpoints(), tracing(model, into_compiled) as outermost:
        model(*args, **kwargs)
    return outermost[-1]


@contextlib.contextmanager
def kept_state(model: Any) -> Iterator[None]:
    """A context that puts back the model's attributes and buffers, and what they hold."""
    saved: dict[int, tuple[Any, Value]] = {}

    def save(x: Any) -> Any:
        if id(x) not in saved:
            saved[id(x)] = x, Value.of(x)
        return x

    with unseen():
        before = Scene.of(model, (), {})
        mapped(before, save).put_state(model)
    try:
        yield
    finally:
        with unseen():
            before.put_state(model)
            for x, value in saved.values():
                if not value.holds(x):
                    is_resized = (x.dtype, x.shape) != (value.data.dtype, value.data.shape)
                    x.data = value.tensor() if is_resized else x.data.copy_(value.data)
                if x.grad_fn and not value.requires_grad:  # a result was written into it
                    x.detach_()
