"""`ampcheck.prepare`: one reference and example, as they were at one time, for many kernels."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from ampcheck._compare.borrowing import require_reference
from ampcheck._compare.holders import Holder
from ampcheck._compare.in_process import Options, compare_in_process
from ampcheck._compare.overlay import Overlay
from ampcheck._compare.reach import Reach, positional_names
from ampcheck._compare.snapshot import Saved, Snapshot
from ampcheck._errors import InputError
from ampcheck._memo import Memo
from ampcheck._results import Run
from ampcheck._worker import around_kernels


class Prepared:
    def __init__(
        self, reference: Any, args: Any, kwargs: Mapping[str, Any], options: Options
    ) -> None:
        args = list(args) if isinstance(args, tuple | list) else [args]
        self._call, self._has_autograd = (reference, args, dict(kwargs)), torch.is_grad_enabled()
        self._options = replace(options, memo=Memo.keeping())
        with torch.inference_mode(False):
            reach = Reach(*self._call, positional_names(reference))
            require_reference(reach, options.max_elements)
            self._tensors = list(Snapshot(reach).saved.values())
        self._state = [each for each in reach.holders if each.is_state]
        modules = (x.owner for x in self._state if isinstance(x.owner, torch.nn.Module))
        self._overlay = Overlay(
            [each for each in reach.holders if not each.is_state],
            [each for x in modules for each in type(x).__mro__],
        )

    def compared(self, kernel: Any) -> Run:
        self._require_apart(kernel)
        # A kernel's file may have switched autograd off, and no later gradient would be checked.
        with (
            torch.set_grad_enabled(self._has_autograd),
            self._overlay.for_comparison(),
            self._as_prepared(),
            around_kernels(self._for_kernel),
        ):
            return compare_in_process(kernel, *self._call, self._options)

    def _require_apart(self, kernel: Any) -> None:
        """A module that was made into a kernel in place would be put back, and then pass."""
        changed = {each.identity for each in self._state if each.changes()}
        if changed and any(x.identity in changed for x in Reach(kernel, (), {}, {}).holders):
            raise InputError(
                "the kernel uses a part of the reference or of the example that has changed since "
                "`prepare`. Make the kernel from a copy.deepcopy of it, or prepare again."
            )

    @contextlib.contextmanager
    def _as_prepared(self) -> Iterator[None]:
        """A context with the reference's modules and tensors as they were at first."""
        with torch.inference_mode(False):
            holders = [Holder(x.owner, x.only, True) for x in self._state if x.changes()]
            tensors = [Saved(x.tensor) for x in self._tensors if x.is_changed]
        self._restore(self._state, self._tensors)
        try:
            yield
        finally:
            self._restore([*self._state, *holders], [*self._tensors, *tensors])

    @contextlib.contextmanager
    def _for_kernel(self) -> Iterator[None]:
        """A kernel gets copies. It may still find the tensors themselves, by a way of its own."""
        try:
            with self._overlay.for_kernel():
                yield
        finally:
            self._restore([], self._tensors)

    @staticmethod
    def _restore(holders: list[Holder], tensors: list[Saved]) -> None:
        with torch.inference_mode(False):
            for holder in holders:
                holder.restore()
            for each in tensors:
                each.restore()
