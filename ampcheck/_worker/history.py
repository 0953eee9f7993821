"""Watches a series of calls for what one call leaves to the next."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ampcheck._formats import Array, same_bits
from ampcheck._worker.messages import Answer, History, Step, Tensors
from ampcheck.backend import Backend

_HELD_CALLS = 3  # whose results stay alive, for a kernel that takes turns among buffers


class Watch:
    """Keeps the first answer on the call's own values, and of the others only what differs."""

    def __init__(self, backend: Backend, perturbed: Mapping[str, Array]) -> None:
        self._backend, self._perturbed = backend, perturbed
        self.own: Answer | None = None
        self._on_perturbed: list[Tensors] = []
        self._others: dict[Step, Tensors] = {}
        self._repeats: dict[str, bool] = {}
        self._overwritten: set[str] = set()
        self._held: list[dict[str, tuple[Any, Array]]] = []  # a call's tensors, and their bits

    def add(self, step: Step, answer: Answer, returned: Mapping[str, Any]) -> None:
        """`returned` has the library's tensors, of which `answer` has copies."""
        self._overwritten |= self.drop_changed()
        found = answer.tensors
        if self._perturbed:  # the same values again would overwrite nothing
            held = {name: (tensor, found[name]) for name, tensor in returned.items()}
            self._held = [*self._held, held][-_HELD_CALLS:]
        if step in (Step.PERTURBED, Step.PERTURBED_ELSEWHERE):
            if not self._on_perturbed or self._differs(self._on_perturbed[0], found):
                self._on_perturbed.append(found)
        elif self.own is None:
            self.own = answer
        elif step is Step.FOR_GRADIENTS:  # another path, which may round in another way
            if differing(self.own.tensors, found):
                self._others[step] = found
        elif self._differs(self.own.tensors, found):
            self._others.setdefault(step, found)

    def answer(self) -> Answer:
        assert self.own
        own, first = self.own.tensors, self._on_perturbed[:1]
        stale = [name for each in first for name in own if same_bits(own[name], each.get(name))]
        unequal = self._on_perturbed if self._on_perturbed[1:] else []
        perturbed = self._perturbed if unequal or stale else {}
        history = History(self._repeats, self._others, stale, self._overwritten, perturbed, unequal)
        return dataclasses.replace(self.own, history=history)

    def _differs(self, first: Tensors, again: Tensors) -> bool:
        changed = differing(first, again)
        for name in first:
            self._repeats[name] = self._repeats.get(name, True) and name not in changed
        return bool(changed)

    def drop_changed(self) -> set[str]:
        """Stops watching the earlier results that have changed, and returns their names."""
        changed = [
            (held, name)
            for held in self._held
            for name, (tensor, bits) in held.items()
            if not same_bits(bits, self._backend.download(tensor))
        ]
        for held, name in changed:
            del held[name]
        return {name for _, name in changed}


def differing(first: Tensors, again: Tensors) -> Collection[str]:
    return {name for name, x in first.items() if not same_bits(x, again.get(name))}
