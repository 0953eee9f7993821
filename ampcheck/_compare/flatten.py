"""Makes a PyTorch callable a function of its tensors by position, wherever those live."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ampcheck._compare.holders import Holder, contents_of, is_data, tensors_under
from ampcheck._compare.reach import Reach, Slot
from ampcheck._compare.snapshot import bits_of, has_memory
from ampcheck._layouts import extent, overlaps
from ampcheck._tensors import WithStored
from ampcheck._torch.autograd import around_custom_backwards, as_intermediate, gradient_hooks
from ampcheck._torch.modes import no_dispatch_modes, no_function_modes
from ampcheck._torch.tensors import is_dense, negated_view, pytree
from ampcheck._triton import TooLarge

# For each result that a call stores: its label, the number of its holder, and its key there.
Stored = tuple[tuple[str, int, Any], ...]


@dataclass(frozen=True)
class Target:
    """The tensor of a callable that an input replaces."""

    name: str
    is_own: bool = False  # it is not the reference's, and may have another shape or layout
    transposed: bool = False
    is_trained: bool = True
    is_resized: bool = False


@dataclass(frozen=True)
class Binding:
    """How a callable takes the inputs of a case. It can be sent to another process."""

    targets: tuple[Target | None, ...] = ()  # None: it has no place for that input
    stored: Stored = ()
    has_own_state: bool = False  # whether the op has state that the two sides do not share
    has_results_on_host: bool = False
    # The rest is for a search. Each setting has a holder's number, the keys there, and a value.
    settings: tuple[tuple[int, tuple[Any, ...], Any], ...] = ()
    resizes_weights: bool = False
    limits: tuple[int, int] | None = None  # on the calls of PyTorch, and the elements of a result


@dataclass(frozen=True)
class Added:
    """As a setting's value, the input at this position."""

    position: int


def flat_function(
    reach: Reach,
    binding: Binding,
    reset: Callable[[], None],
    instead: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """The call as a function of the inputs. `reset` undoes what earlier calls have changed.

    The inputs stay in place when it returns, since a backward pass may look for them there.
    `instead` gets the arguments in the callable's place.
    """
    found = [reach.tensors[each.name] if each else None for each in binding.targets]
    inputs = {id(each.tensor) for each in found if each}
    everything = [each.tensor for each in reach.tensors.values()]
    views = list(views_among(everything, lambda x: id(x) not in inputs, lambda x: id(x) in inputs))
    replaced = inputs | {id(view) for view, _ in views}
    holders = [holder for holder in reach.holders if holder.holds(replaced)]
    objects = [holder for holder in holders if id(holder.owner) not in replaced]
    numbered = list(reach.holders)
    stored = {label: (numbered[number], key) for label, number, key in binding.stored}
    rebound = set(map(id, rebound_tensors(stored.values())))
    # A call that runs a backward pass of its own needs these to require gradients.
    trained = {id(x.owner) for x, key in stored.values() if _is_gradient(x.owner, key)}

    def call(*tensors: Any) -> Any:
        new, given = {}, []
        with no_function_modes():
            with no_dispatch_modes():
                reset()
            for x, target, own in zip(tensors, binding.targets, found, strict=True):
                if target and own:
                    if id(own.tensor) in trained and own.tensor.requires_grad > x.requires_grad:
                        x = x.detach().requires_grad_()
                    given.append((each := _Given(x, target, own.tensor), own))
                    new[id(own.tensor)] = each.passed
            for view, base in views:
                new[id(view)] = _view_like(view, base, new[id(base)])
            bind(new, tensors, holders)
        if instead:
            return instead(*reach.call["args"], **reach.call["kwargs"])
        with _Limit(*binding.limits) if binding.limits else contextlib.nullcontext():
            returned = reach.run()
        with no_function_modes():
            for each, own in given:
                each.write_back(each.passed if id(own.tensor) in rebound else own.place.value(new))
            kept = {label: _stored(reach, *slot, new) for label, slot in stored.items()}
            device = next((x.device for x in tensors), None)
            result = _outputs(returned, device, binding.has_results_on_host, new)
            kept = kept and _outputs(kept, device, binding.has_results_on_host, new)
            for x in tensors_under([result, kept]):
                if x.grad_fn:  # another call may come before this one's backward
                    x.grad_fn.register_prehook(lambda _: bind(new, tensors, objects))
            if binding.limits:
                around_custom_backwards(tensors_under([result]), _Limit(*binding.limits))
        return WithStored(result, kept and pytree.tree_map_only(torch.Tensor, _at_most_fp32, kept))

    def bind(new: Mapping[int, Any], tensors: Sequence[Any], holders: list[Holder]) -> None:
        for holder in holders:
            holder.bind(new)
        for number, keys, x in binding.settings:
            numbered[number].put(keys, tensors[x.position] if isinstance(x, Added) else x)

    return call


class _Limit(TorchFunctionMode):  # type: ignore[misc]
    """Ends a kernel that loops over a very long axis in Python, or makes a square of it."""

    def __init__(self, calls: int, elements: int) -> None:
        super().__init__()
        self._left, self._elements = calls, elements

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if not torch.compiler.is_compiling():
            self._left -= 1
            size = result.numel() if torch.is_tensor(result) and is_dense(result) else 0
            is_large = size > self._elements and all(result.stride())
            if self._left < 0 or is_large:
                raise TooLarge
        return result


def rebound_tensors(slots: Iterable[Slot]) -> Iterator[Any]:
    """Those that lay in the slots before the call."""
    return tensors_under([holder.saved.get(key) for holder, key in slots])


def _is_gradient(owner: Any, key: Any) -> bool:
    return isinstance(owner, torch.Tensor) and key == "grad"


def _stored(reach: Reach, holder: Holder, key: Any, new: Mapping[int, Any]) -> Any:
    """A module's buffer is a statistic, through which no gradient is wanted."""
    value = (place := reach.holders[holder]).value(new, key)
    owner = place.value(new) if place.keys else None
    buffers = dict(owner.named_buffers(recurse=False)) if isinstance(owner, torch.nn.Module) else {}
    return value.detach() if key in buffers else value


def _at_most_fp32(x: Any) -> Any:
    return x.float() if x.dtype is torch.float64 else x


class _Given:
    """An input in the form in which the callable has that tensor."""

    def __init__(self, x: Any, target: Target, own: Any) -> None:
        self._x, self._target, self._is_negated = x, target, own.is_neg()
        passed = x.t() if target.transposed else x
        if own.dtype is torch.float64:  # no case has other values for it
            passed = _InFloat64.apply(x, own)
        elif target.is_own and target.is_resized:
            passed = passed.contiguous()
        elif target.is_own:
            passed = passed if passed.shape == own.shape else passed.reshape(own.shape)
            if passed.stride() != own.stride() and not overlaps(own.shape, own.stride()):
                passed = passed.new_empty_strided(own.shape, own.stride()).copy_(passed)
        passed = negated_view(passed) if own.is_neg() else passed
        passed = passed.to(own.device)
        # A result may change in place. Hooks must not pile up on an input that is used again.
        hooks = gradient_hooks(own) if passed.requires_grad else []
        self.passed = passed if own.is_leaf and not hooks else as_intermediate(passed)
        for hook in hooks if self.passed.requires_grad else ():
            self.passed.register_hook(hook)
        is_copy = has_memory(x) and passed.untyped_storage() is not x.untyped_storage()
        self._before = bits_of(passed).clone() if is_copy else None

    def write_back(self, now: Any) -> None:
        """Has the input show a write to its copy, and a new tensor in its place."""
        if now is self.passed:
            if self._before is None or torch.equal(self._before, bits_of(now)):
                return
        elif not (torch.is_tensor(now) and now.shape == self.passed.shape):
            if self._target.is_own:  # a kernel may repack its own weight
                return
            raise TypeError(f"it replaces {self._target.name}, and the reference does not")
        now = -now.detach() if self._is_negated else now.detach()
        now = now.t() if self._target.transposed else now.reshape(self._x.shape)
        self._x.data.copy_(now)


class _InFloat64(torch.autograd.Function):  # type: ignore[misc]
    """A copy of a float64 tensor, whose gradient goes to the fp32 input that stands for it."""

    forward = staticmethod(lambda _, x, own: own.detach().to(x.device, copy=True))
    backward = staticmethod(lambda _, gradient: (gradient, None))


def views_among(
    tensors: Iterable[Any], may_be_view: Callable[[Any], bool], may_be_base: Callable[[Any], bool]
) -> Iterator[tuple[Any, Any]]:
    """Each tensor that lies inside another, as `w.t()` does in `w`, with that other."""

    def end(x: Any) -> int:
        return int(x.storage_offset()) + extent(x.shape, x.stride())

    storages = defaultdict(list)
    for x in filter(has_memory, tensors):
        storages[x.untyped_storage(), x.dtype].append(x)
    for group in storages.values():
        base = None
        for x in sorted(group, key=lambda x: (x.storage_offset(), -end(x), may_be_view(x))):
            if base is not None and end(x) <= end(base):
                yield from [(x, base)] * may_be_view(x)
            elif may_be_base(x) and end(x) - x.storage_offset() == x.numel():
                base = x


def _view_like(view: Any, base: Any, new: Any) -> Any:
    """The same view of the base's replacement."""
    if new.stride() != base.stride():
        new = new.new_empty_strided(base.shape, base.stride()).copy_(new)
    offset = new.storage_offset() + view.storage_offset() - base.storage_offset()
    return (new if view.requires_grad else new.detach()).as_strided(
        view.shape, view.stride(), offset
    )


def _outputs(value: Any, device: Any, moves: bool, inputs: Mapping[int, Any] = {}) -> Any:
    """Only containers and tensors. Numbers are outputs too, and text is not."""

    def leaf(x: Any) -> Any:
        if isinstance(x, bool | int | float):
            return torch.tensor(x, device=device)
        if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iub":
            return torch.tensor(x, device=device)
        if isinstance(x, GeneratorType):
            return _outputs(list(x), device, moves, inputs)
        if isinstance(x, torch.Tensor):
            # It may have more hanging on it, as a quantised tensor has its scale.
            more = {key: part for key, part in vars(x).items() if torch.is_tensor(part)}
            is_new = more and not any(x is each for each in inputs.values())
            x = x.to(device) if moves else x
            return (x, more) if is_new else x
        if isinstance(x, set | frozenset) or not is_data(x):
            return None
        parts = contents_of(x)
        return _outputs({k: parts[k] for k in parts if k != "__class__"}, device, moves, inputs)

    return leaf(value) if isinstance(value, torch.Tensor) else pytree.tree_map(leaf, value)
