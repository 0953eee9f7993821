"""Runs a side once, to see which tensors it reads, writes and stores."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ampcheck._compare.holders import Holder, changed_keys, tensors_under
from ampcheck._compare.reach import Reach, Slot
from ampcheck._compare.snapshot import Saved, Snapshot, bits_of, has_memory
from ampcheck._errors import is_device_fault
from ampcheck._memo import Memo
from ampcheck._oracle.pytorch.runs import as_written
from ampcheck._torch.autograd import leaves_behind
from ampcheck._torch.compiler import CompilerNotLoaded, load_compiler, stance
from ampcheck._torch.modes import no_dispatch_modes, no_function_modes
from ampcheck._torch.tensors import tensors_in, writes_to

_GRADIENT = torch.Tensor.grad.__get__
# These tell nothing of a tensor's values.
_OUTLINE_NAMES = "shape ndim dtype device is_cuda requires_grad size dim numel stride __len__"
_OUTLINE = [
    each if callable(each := getattr(torch.Tensor, name)) else each.__get__
    for name in _OUTLINE_NAMES.split()
]


@dataclass(frozen=True)
class Effects:
    read: set[str]
    written: set[str]  # in place
    written_in_backward: set[str]
    stored: list[Slot]  # that it gives another tensor or number, as `cache["k"] = k` does
    has_caches: bool  # whether it fills others, once
    unreached: list[Saved]  # tensors that it uses, of which no holder is known
    unreached_lost: list[str]  # the shapes of those of them that it writes or trains
    results: int  # elements
    sums: list[float]  # of each result
    has_results_on_host: bool
    raised: bool
    has_counters: bool = False  # numbers outside any module, on which its results depend


class _Watch(TorchFunctionMode):  # type: ignore[misc]
    """Notes the storages that the code uses, and saves each stranger before the code can write."""

    def __init__(self, known: Snapshot) -> None:
        super().__init__()
        self.used: weakref.WeakSet[Any] = weakref.WeakSet()
        self.read: weakref.WeakSet[Any] = weakref.WeakSet()  # for more than their outline
        self.strangers: list[Saved] = []
        tensors = (each.tensor for each in known.saved.values())
        self._known = weakref.WeakSet(x.untyped_storage() for x in tensors if has_memory(x))

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with no_function_modes(), no_dispatch_modes():
            for x in filter(has_memory, tensors_in([*args, *(kwargs or {}).values()])):
                if (storage := x.untyped_storage()) not in self._known:
                    self.strangers.append(Saved(x))
                self.used.add(storage)
                if function not in _OUTLINE:
                    self.read.add(storage)
        result = function(*args, **kwargs or {})
        with no_function_modes():
            for x in filter(has_memory, tensors_in(result) if function != _GRADIENT else ()):
                if (storage := x.untyped_storage()) not in self.used:
                    self._known.add(storage)
        return result


def watch(reference: Reach, snapshot: Snapshot, memo: Memo = Memo()) -> Effects:  # noqa: B008
    """It leaves all as it was. An exception is left to the audit, which words it."""

    def elements(found: Effects) -> float:
        """Only names hold for another `Reach`, so anything else must not be kept."""
        return math.inf if found.stored or found.unreached or found.has_counters else 0

    key = "effects", list(reference.tensors), torch.is_grad_enabled()
    return memo.get(key, lambda: _watched(reference, snapshot), elements)


def reads_of(kernel: Reach, snapshot: Snapshot) -> set[str]:
    """The tensors whose values it is seen to use, or none if it raises. It leaves all as it was."""
    with _undone(kernel, snapshot) as seen, torch.random.fork_rng([]), stance("force_eager"):
        try:
            with seen:
                returned = kernel.run()
        except (Exception, SystemExit) as error:
            if is_device_fault(error):
                raise
            return set()
        trained = filter(has_memory, leaves_behind(tensors_under(returned)))
        read = {*seen.read, *(x.untyped_storage() for x in trained)}
    tensors = ((name, each.tensor) for name, each in kernel.tensors.items())
    return {name for name, x in tensors if not has_memory(x) or x.untyped_storage() in read}


def _watched(reference: Reach, snapshot: Snapshot) -> Effects:
    try:
        found = _effects(reference, snapshot)
    except CompilerNotLoaded:
        load_compiler()
        found = _effects(reference, snapshot)
    # A number that it changes may be a count of steps, or a test's count of calls.
    counters = [each for each in reference.holders if changed_keys(each.saved, each.read())]
    if not counters or str(_effects(reference, snapshot).sums) == str(found.sums):
        return found
    for each in counters:
        each.is_state = True
        each.restore()
    return replace(_effects(reference, snapshot), has_counters=True)


def _effects(reference: Reach, snapshot: Snapshot) -> Effects:
    tensors = {name: each.tensor for name, each in reference.tensors.items()}
    saved = {name: snapshot.saved[id(x)] for name, x in tensors.items() if id(x) in snapshot.saved}
    with _undone(reference, snapshot) as seen:
        returned, raised = _run(reference, seen)
        results = list(filter(has_memory, tensors_under(returned)))
        written = {name for name, each in saved.items() if each.is_changed}
        size, on_host = sum(x.numel() for x in results), any(x.is_cpu for x in results)
        outputs = [*results, *(tensors[name] for name in sorted(written))]
        sums = [float(bits_of(x).sum()) for x in outputs if has_memory(x)]
        changes = {(x, key): new for x in reference.holders for key, new in x.changes().items()}
        others = {n: x for n, x in saved.items() if n not in written and not x.tensor.requires_grad}
        if any(each.tensor.is_floating_point() for each in others.values()):
            _backward(results, tensors.values())
        late = {name for name, each in others.items() if each.is_changed}
        stored = _without_caches(reference, changes, seen)
        has_caches = len(stored) < len(changes)
        stored = [slot for slot in stored if _is_result(slot, changes[slot])]
        used = (
            n for n, x in tensors.items() if not has_memory(x) or x.untyped_storage() in seen.used
        )
        read = set(tensors if raised else used)
        lost = {id(x.tensor) for x in seen.strangers if x.is_changed or x.tensor.requires_grad}
        del returned, results, outputs, changes
    unreached = _outliving(seen.strangers)
    shapes = [f"{list(x.tensor.shape)}" for x in unreached if id(x.tensor) in lost]
    return Effects(
        read, written, late, stored, has_caches, unreached, shapes, size, sums, on_host, raised
    )


def _backward(results: list[Any], tensors: Iterable[Any]) -> None:
    ends, trained = ([x for x in each if x.requires_grad] for each in (results, tensors))
    if ends and trained:
        incoming = list(map(torch.ones_like, ends))
        with contextlib.suppress(Exception), as_written():
            torch.autograd.grad(ends, trained, incoming, allow_unused=True)


@contextlib.contextmanager
def _undone(side: Reach, snapshot: Snapshot) -> Iterator[_Watch]:
    seen = _Watch(snapshot)
    try:
        yield seen
    finally:
        for holder in side.holders:
            holder.restore()
        own = snapshot.of(each.tensor for each in side.tensors.values())
        for each in (*own, *reversed(seen.strangers)):
            each.restore()


def _run(reference: Reach, seen: _Watch) -> tuple[Any, bool]:
    try:
        # What is written out for a twin hides its operands, and calls more of the user's code.
        with seen, as_written(), seen:
            return reference.run(), False
    except (Exception, SystemExit) as error:
        if is_device_fault(error) or isinstance(error, CompilerNotLoaded):
            raise
        return None, True


def _without_caches(reference: Reach, changes: dict[Slot, Any], seen: _Watch) -> list[Slot]:
    """The slots that are no cache. A second call leaves a cache as it is."""
    held = {slot: x for slot, x in changes.items() if not reference.holders[slot[0]].is_argument}
    if not held:
        return list(changes)
    before = {holder: holder.read() for holder, _ in held}
    inner = {slot: [(y, writes_to(y)) for y in tensors_under(x)] for slot, x in held.items()}
    _run(reference, seen)
    after = {holder: holder.read() for holder in before}
    again = {holder: set(changed_keys(before[holder], after[holder])) for holder in before}

    def is_cache(holder: Holder, key: Any) -> bool:
        if key in again[holder] or len(after[holder]) > len(before[holder]):
            return False
        was = inner[holder, key]
        now = list(tensors_under(after[holder].get(key)))
        is_same = list(map(id, now)) == [id(x) for x, _ in was]
        return is_same and all(writes_to(x) == count for x, count in was)

    return [slot for slot in changes if slot not in held or not is_cache(*slot)]


def _is_result(slot: Slot, new: Any) -> bool:
    has_tensors = any(True for _ in tensors_under([new, slot[0].saved.get(slot[1])]))
    return has_tensors or isinstance(new, int | float)


def _outliving(strangers: list[Saved]) -> list[Saved]:
    """Those that something else holds. The others were made by the call, as from NumPy."""
    first = {id(each.tensor): each for each in reversed(strangers)}
    references = [(each, weakref.ref(each.tensor)) for each in first.values()]
    for each in strangers:
        each.tensor = None
    for each, reference in references:
        each.tensor = reference()
    return [each for each, _ in references if each.tensor is not None]
