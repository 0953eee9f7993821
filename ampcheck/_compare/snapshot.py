"""Keeps the user's tensors and objects as they were."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from ampcheck._compare.holders import Holder
from ampcheck._compare.reach import Reach
from ampcheck._layouts import extent
from ampcheck._torch.autograd import as_intermediate
from ampcheck._torch.compiler import stance
from ampcheck._torch.tensors import is_dense, negated_view, set_writes, writes_to

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Saved:
    """A copy of a tensor, which can be put back into the same memory."""

    def __init__(self, x: Any) -> None:
        self.tensor, self._alias = x, x.data
        self._writes, self._is_trained = writes_to(x), x.requires_grad
        self._memory = bits_of(x) if has_memory(x) else None
        self._copy = x.detach().clone() if x.layout is not torch.strided else None
        if self._memory is not None:
            self._copy = self._memory.clone()

    @property
    def is_written(self) -> bool:
        """Whether PyTorch has counted a write. That costs nothing, and misses some."""
        return writes_to(self.tensor) != self._writes

    @property
    def is_changed(self) -> bool:
        return self.is_written or self._is_moved or self._has_other_bits

    @property
    def _is_moved(self) -> bool:
        """As after `x.data = y`, `x.resize_()` or `x.t_()`."""
        x, alias = self.tensor, self._alias
        if self._memory is None:
            return is_dense(x) and x.shape != alias.shape
        return not (x.dtype == alias.dtype and x.is_set_to(alias))

    @property
    def _has_other_bits(self) -> bool:
        return self._memory is not None and not torch.equal(self._memory, self._copy)

    def restore(self) -> None:
        x = self.tensor
        if self._is_moved:
            x.data = self._alias
        if self._memory is not None:
            vars(x.untyped_storage()).pop("unrounded", None)  # a twin's note
            if self._has_other_bits:  # else it is left alone, since it may be read-only
                self._memory.copy_(self._copy)
        elif self._copy is not None and self.is_written:
            x.data = self._copy.clone()
        set_writes(x, self._writes)
        if x.requires_grad != self._is_trained:
            x.detach_().requires_grad_(self._is_trained)


def has_memory(x: Any) -> bool:
    if is_lazy(x) or not is_dense(x) or x.is_meta or x.is_quantized or not x.numel():
        return False
    end = x.storage_offset() + (x.numel() if x.is_contiguous() else extent(x.shape, x.stride()))
    return bool(x.untyped_storage().nbytes() >= end * x.itemsize)  # FSDP frees its shards


def bits_of(x: Any) -> Any:
    """Its memory as integers, without the axes that only repeat it."""
    parts = max(x.itemsize // 8, 1)
    shape = [
        min(size, 1) if step == 0 else size for size, step in zip(x.shape, x.stride(), strict=True)
    ]
    strides = [parts * step for step in x.stride()]
    bits = torch.empty(0, dtype=_BITS[x.itemsize // parts], device=x.device)
    return bits.set_(
        x.untyped_storage(), parts * x.storage_offset(), (*shape, parts), (*strides, 1)
    )


class Snapshot:
    """All that the reference and the kernel can reach. Leaving its `with` block puts that back."""

    def __init__(self, reference: Reach, *kernels: Reach) -> None:
        self._reference, self._kernels = reference, kernels
        found = (each.tensor for side in (reference, *kernels) for each in side.tensors.values())
        unique = {id(x): x for x in found if not is_lazy(x)}
        self.saved = {key: Saved(x) for key, x in unique.items()}
        owners = (holder.owner for side in (reference, *kernels) for holder in side.holders)
        self._generators = [(x, x.get_state()) for x in owners if isinstance(x, torch.Generator)]

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        for kernel in self._kernels:
            for holder, place in kernel.holders.items():
                # A kernel's own cache keeps what it has gained, unless that lies in a module.
                if holder.is_state or place.module is not None:
                    holder.restore()
        for holder in self._reference.holders:
            holder.restore()
        for each in self.saved.values():
            each.restore()
        for generator, state in self._generators:
            generator.set_state(state)

    def of(self, tensors: Iterable[Any]) -> list[Saved]:
        return [self.saved[id(x)] for x in tensors if id(x) in self.saved]


@contextlib.contextmanager
def stand_ins(sides: Sequence[Reach]) -> Iterator[bool]:
    """A context in which the tensors that no copy could put back have others in their place.

    It says whether there are any.
    """
    found = {id(x := each.tensor): x for side in sides for each in side.tensors.values()}
    new = {key: y for key, x in found.items() if (y := _stand_in(x)) is not None}
    holders = [holder for side in sides for holder in side.holders] if new else []
    try:
        for holder in (each for each in holders if each.holds(new.keys())):
            holder.bind(new)
        yield bool(new)
    finally:
        for holder in holders:
            if holder.is_state:
                holder.restore()


def initialise_lazy_modules(side: Reach) -> None:
    """Calls it, if it has such modules, and then undoes all but their initialisation."""
    owners = (holder.owner for holder in side.holders)
    modules = [x for x in owners if isinstance(x, LazyModuleMixin) and x.has_uninitialized_params()]
    made: list[Any] = []

    def note(module: Any, *_: object) -> None:
        """A hook that runs after the one that initialises, and before the forward pass."""
        hooks.pop(id(module)).remove()
        tables = [x for x in vars(module).values() if isinstance(x, dict)]
        made.extend(Holder(x, is_state=True) for x in (module, *tables))
        made.extend(map(Saved, [*module.parameters(False), *module.buffers(False)]))

    if modules:
        with Snapshot(side), stance("force_eager"), torch.no_grad():
            hooks = {id(each): each.register_forward_pre_hook(note) for each in modules}
            with contextlib.suppress(Exception):  # the audit will meet it again, and word it
                side.run()
        for each in made:
            each.restore()


def _stand_in(x: Any) -> Any:
    """None if it needs none."""
    if is_lazy(x):  # the first call makes it a tensor of another class
        return type(x)(x.requires_grad, x.device, x.dtype)
    # A write changes the history of a result, and autograd refuses an inference tensor.
    if not has_memory(x) or (x.is_leaf and not x.is_inference()):
        return None
    alias = torch.empty(0, dtype=x.dtype, device=x.device)
    alias.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
    alias = alias.conj() if x.is_conj() else alias
    alias = (negated_view(alias) if x.is_neg() else alias).detach()
    if isinstance(x, torch.nn.Parameter):
        return torch.nn.Parameter(alias, x.requires_grad)
    alias.requires_grad_(x.requires_grad)
    return alias if x.is_leaf else as_intermediate(alias)
