"""Keeps what a kernel changes in this process from the reference, and from later kernels.

That is PyTorch's functions and flags, and the variables that the reference reads. Each of them is a
table. The kernel's changes to it lie over it only while the kernel runs.
"""

import contextlib
import math
import operator
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ampcheck._compare.holders import ABSENT, Contents, Holder, assign, changed_keys
from ampcheck._torch.namespaces import global_hooks, is_compilers, namespaces
from ampcheck._torch.settings import read_settings, write_settings


class _Table:
    def read(self) -> Contents:
        raise NotImplementedError

    def changed(self, before: Contents, after: Contents) -> list[Any]:
        raise NotImplementedError

    def update(self, entries: Contents) -> None:
        raise NotImplementedError

    def revert(self, before: Contents) -> Contents:
        """Undoes the changes since then, and returns them."""
        after = self.read()
        if keys := self.changed(before, after):
            self.update({key: before.get(key, ABSENT) for key in keys})
        return {key: after.get(key, ABSENT) for key in keys}


class _Flags(_Table):
    def read(self) -> Contents:
        return dict(enumerate(read_settings()))

    def changed(self, before: Contents, after: Contents) -> list[Any]:
        return [key for key in before if before[key] != after[key]]

    def update(self, entries: Contents) -> None:
        write_settings(list((self.read() | entries).values()))


class _Functions(_Table):
    """Of a module or a class. A new name is no change, unless it hides an inherited one."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._bases = owner, getattr(owner, "__mro__", ())[1:]

    def read(self) -> Contents:
        return vars(self._owner).copy()  # type: ignore[no-any-return]

    def changed(self, before: Contents, after: Contents) -> list[Any]:
        if len(before) == len(after) and all(map(operator.is_, before.values(), after.values())):
            return []
        return [
            key
            for key in changed_keys(before, after)
            if callable(before.get(key)) or any(key in vars(each) for each in self._bases)
            if not is_compilers(after.get(key))
        ]

    def update(self, entries: Contents) -> None:
        for key, value in entries.items():
            if value is not ABSENT or key in vars(self._owner):
                assign(self._owner, key, value)


class _Variables(_Table):
    """What a holder has, but for the reference's own logs and counters, which anyone may change."""

    def __init__(self, holder: Holder) -> None:
        self._holder, self._logs = holder, set[Any]()

    def read(self) -> Contents:
        return self._holder.read()

    def changed(self, before: Contents, after: Contents) -> list[Any]:
        if self._logs and isinstance(self._holder.owner, list | deque | set):
            return []
        return [key for key in changed_keys(before, after) if key not in self._logs]

    def update(self, entries: Contents) -> None:
        self._holder.write({k: x for k, x in (self.read() | entries).items() if x is not ABSENT})

    def note_logs(self) -> None:
        """For a time at which only the reference has run."""
        self._logs.update(changed_keys(self._holder.saved, self.read()))


class Overlay:
    """It knows the tables as they are when it is made."""

    def __init__(self, variables: Sequence[Holder], classes: Sequence[type]) -> None:
        self._variables = list(map(_Variables, variables))
        hooks = (_Variables(Holder(each)) for each in global_hooks())
        functions = map(_Functions, dict.fromkeys([*namespaces(), *classes, np, math]))
        # The functions come first, since the others call some.
        self._tables: list[_Table] = [*functions, _Flags(), *hooks, *self._variables]
        self._first = [each.read() for each in self._tables]
        self._kernels: list[Contents] = []

    @contextlib.contextmanager
    def for_comparison(self) -> Iterator[None]:
        """A context with the tables as they were at first. What has changed since is the kernel's.

        Its file may well have set a flag, or put a function of its own in the place of PyTorch's.
        """
        self._kernels = callers = self._reverted(self._first)
        try:
            yield
        finally:
            self._note_logs()
            self._apply(callers)

    @contextlib.contextmanager
    def for_kernel(self) -> Iterator[None]:
        """A context with the kernel's changes, inside `for_comparison`."""
        self._note_logs()
        before = [each.read() for each in self._tables]
        self._apply(self._kernels)
        try:
            yield
        finally:
            self._kernels = self._reverted(before)

    def _note_logs(self) -> None:
        for each in self._variables:
            each.note_logs()

    def _reverted(self, before: Sequence[Contents]) -> list[Contents]:
        return [table.revert(each) for table, each in zip(self._tables, before, strict=True)]

    def _apply(self, changes: Sequence[Contents]) -> None:
        for table, entries in reversed(list(zip(self._tables, changes, strict=True))):
            if entries:
                table.update(entries)
