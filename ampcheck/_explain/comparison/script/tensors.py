"""Writes a script's tensors: with their values, their strides and the memory that they share."""

import textwrap
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ampcheck._compare.snapshot import has_memory
from ampcheck._explain.comparison.script.definitions import Unwritable
from ampcheck._explain.comparison.script.program import Program
from ampcheck._layouts import extent
from ampcheck._torch.tensors import is_plain

GUARD = 1024  # elements on either side of a tensor
_MOST_LISTED = 128  # elements in the script itself. Larger tensors go into a file beside it
_MOST_FILLED = 2**26
_DIGITS = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 9, torch.float64: 17}
_PLACED = '''
def placed(values, memory, strides, offset=0):
    """The values in that memory, with these strides."""
    tensor = memory.new_empty(0).set_(memory.untyped_storage(), offset, values.shape, strides)
    return tensor.copy_(values)
'''


@dataclass
class Tensors:
    program: Program
    is_moved: bool  # whether all go to the script's device, as they must for a Triton kernel
    guarded: Collection[int] = ()  # storages, by their addresses
    trained: Collection[int] = ()  # by `id`, as is the next
    overwritten: Collection[int] = ()
    leaves: dict[int, str] = field(default_factory=dict)  # what each one's gradient is taken for
    guards: list[str] = field(default_factory=list)  # the variables of the guarded memory
    _users: Counter[int] = field(default_factory=Counter)  # of each storage
    _memories: dict[int, str] = field(default_factory=dict)

    def note(self, tensors: Iterable[Any]) -> None:
        """Of these, the ones that share memory will do so in the script."""
        self._users.update(x.untyped_storage().data_ptr() for x in tensors if has_memory(x))

    def define(self, x: Any, hint: str, is_parameter: bool = False) -> str:
        if not is_plain(x):
            raise Unwritable(f"{hint} is no plain tensor")
        made = self._laid_out(x.detach(), hint)
        is_trained = id(x) in self.trained or (x.requires_grad and x.is_leaf)
        if is_parameter:
            made = f"torch.nn.Parameter({made}, requires_grad={is_trained})"
        elif is_trained:
            made += ".requires_grad_()"
        if is_trained and id(x) in self.overwritten and not is_parameter:
            self.leaves[id(x)] = self.program.assign(f"{hint}_leaf", made)
            made = f"{self.leaves[id(x)]}.clone()"
        name = self.program.assign(hint, made)
        self.leaves.setdefault(id(x), name)
        return name

    def values(self, x: Any, hint: str, device: str = "") -> str:
        """An expression for a contiguous tensor. `device` is a further argument, if any."""
        x = x.detach().cpu().resolve_neg().contiguous().clone()
        is_listable = x.dtype in _DIGITS or not (x.is_floating_point() or x.is_complex())
        if is_listable and x.numel() > 1 and bool((x == x.flatten()[0]).all()):
            return (
                f"torch.full({list(x.shape)}, {_listed(x.flatten()[0])}, dtype={x.dtype}{device})"
            )
        if is_listable and 0 < x.numel() <= _MOST_LISTED:
            listed = "\n    ".join(textwrap.wrap(_listed(x), 92, break_on_hyphens=False))
            listed = f"\n    {listed}" if len(listed) > 40 else listed
            return f"torch.tensor({listed}, dtype={x.dtype}{device})"
        self.program.saved[key := f"{hint} {len(self.program.saved)}"] = x
        return f"saved[{key!r}]" + ".to(device)" * bool(device)

    def _laid_out(self, x: Any, hint: str) -> str:
        device = ", device=device" if self.is_moved or x.device.type != "cpu" else ""
        storage = x.untyped_storage().data_ptr() if has_memory(x) else 0
        is_shared, is_guarded = self._users[storage] > 1, storage in self.guarded
        is_aligned = x.data_ptr() % 16 == 0
        if not storage or (x.is_contiguous() and is_aligned and not (is_shared or is_guarded)):
            return self.values(x, hint, device)
        repeated = [n > 1 and step == 0 for n, step in zip(x.shape, x.stride(), strict=True)]
        own = x[tuple(slice(1 if each else None) for each in repeated)]
        offset = x.storage_offset() if is_shared else x.data_ptr() % 16 // x.itemsize
        size = (
            x.untyped_storage().nbytes() // x.itemsize
            if is_shared
            else offset + extent(x.shape, x.stride())
        )
        if not (memory := self._memories.get(storage)):
            fill = "nan" if x.is_floating_point() else -3 if x.dtype.is_signed else 1
            size += 2 * GUARD * is_guarded
            made = f"full([{size}], {fill}" if size <= _MOST_FILLED else f"empty({size}"
            memory = self.program.assign(
                f"{hint}_memory", f"torch.{made}, dtype={x.dtype}{device})"
            )
            self._memories[storage] = memory
            self.guards += [memory] * is_guarded
        self.program.helpers["placed"] = _PLACED
        offset += GUARD * is_guarded
        where = f"{memory}, {x.stride()}" + f", {offset}" * bool(offset)
        expanded = f".expand({list(x.shape)})" * any(repeated)
        return f"placed({self.values(own, hint, device)}, {where}){expanded}"


def _listed(x: Any) -> str:
    if x.ndim:
        return f"[{', '.join(map(_listed, x))}]"
    if not x.is_floating_point():
        return repr(x.item())
    # The fewest digits that give the same number again.
    texts = (f"{x.item():.{digits}g}" for digits in range(1, _DIGITS[x.dtype] + 1))
    same = (each for each in texts if torch.tensor(float(each), dtype=x.dtype) == x)
    return repr(float(next(same, x.item())))
