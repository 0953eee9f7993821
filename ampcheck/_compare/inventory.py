"""What a kernel holds, in a form that can be sent to another process."""

import functools
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from ampcheck._compare.flatten import views_among
from ampcheck._compare.holders import METHODS
from ampcheck._compare.pairing import Role, Weight
from ampcheck._compare.reach import Found, Reach
from ampcheck._compare.scalars import Numbers
from ampcheck._formats import Array
from ampcheck._torch.tensors import format_of_dtype, is_plain, to_array

_STATISTICS = ("running_mean", "running_var")
_CALLABLES = (FunctionType, functools.partial, *METHODS)  # they share a label with what they call


@dataclass(frozen=True)
class Inventory:
    """Holders go by their numbers in the kernel's `Reach`."""

    weights: list[Weight]  # the tensors that are its own
    shared: dict[str, str]  # by the reference's names, those that are the very same
    slots: dict[str, tuple[int, Any]]  # by a tensor's name, its holder and its key there
    gradients: dict[str, str]  # by a tensor's name, that of its `.grad`
    common: dict[int, int]  # by the reference's numbers, the holders that are the very same
    holders: dict[str, int]  # the others, by label
    keys: set[object]  # that its code names, and with a label those that its holders have
    numbers: Numbers
    viewed: set[str]  # the tensors of which it also holds a view

    @classmethod
    def of(cls, kernel: Reach, reference: Reach | None = None) -> "Inventory":
        """`reference` is given if it is in the same process. The arguments are shared anyway."""
        names = {id(x.tensor): name for name, x in reference.tensors.items()} if reference else {}
        ours = {x.identity: at for at, x in enumerate(reference.holders)} if reference else {}
        numbers = {holder: number for number, holder in enumerate(kernel.holders)}
        found = cls(
            [], {}, {}, {}, {}, {}, set(kernel.names), Numbers.of(kernel), viewed_tensors(kernel)
        )
        for name, each in kernel.tensors.items():
            found.slots[name] = numbers[each.slot[0]], each.slot[1]
            if each.gradient_of is not None:
                found.gradients[kernel.name_of(each.gradient_of)] = name
            if id(each.tensor) in names or each.place.is_argument:
                found.shared[names.get(id(each.tensor), name)] = name
            elif is_judgeable(each):
                found.weights.append(weight_of(name, each, role_of(each)))
        for holder, place in kernel.holders.items():
            if holder.identity in ours or place.in_arguments:
                found.common[ours.get(holder.identity, numbers[holder])] = numbers[holder]
            elif holder.owner is not kernel.call and not isinstance(holder.owner, _CALLABLES):
                found.holders.setdefault(label := kernel.label(place), numbers[holder])
                found.keys.update((label, key) for key in holder.saved if isinstance(key, str))
        return found

    def has(self, label: str, key: Any, is_position: bool) -> bool:
        """Whether the holder with this label has that key, or may get it."""
        is_known = isinstance(key, str) and (key in self.keys or (label, key) in self.keys)
        return label in self.holders and (is_known or is_position)


def viewed_tensors(reach: Reach) -> set[str]:
    held = {id(x.tensor) for x in reach.tensors.values() if not x.place.is_argument}
    tensors = [each.tensor for each in reach.tensors.values()]
    views = views_among(tensors, lambda x: id(x) in held, lambda _: True)
    return {reach.name_of(x) for pair in views for x in pair}


def weight_of(name: str, found: Found, role: Role) -> Weight:
    x = found.tensor
    return Weight(name, values_of(x), role, str(x.device), x.requires_grad)


def role_of(found: Found, is_changed: bool = False) -> Role:
    if found.is_learned:
        return Role.LEARNED
    if is_changed or (found.is_declared and found.slot[1] in _STATISTICS):
        return Role.STATE
    return Role.BUFFER if found.is_declared else Role.OTHER


def is_judgeable(found: Found) -> bool:
    return is_plain(found.tensor) and not found.place.in_subclass and has_known_dtype(found.tensor)


def has_known_dtype(x: Any) -> bool:
    is_known_float = x.dtype is torch.float64 or format_of_dtype(x.dtype)
    return bool(is_known_float or not (x.is_floating_point() or x.is_complex()))


def as_input(x: Any) -> Any:
    """The tensor as a case has it: float64 as fp32, and a negated view as it is in memory."""
    x = x.detach()
    return x.float() if x.dtype is torch.float64 else -x if x.is_neg() else x


def values_of(x: Any) -> Array:
    return to_array(as_input(x))
