"""Counts calls, merges those that are alike into one case, and keeps the first one's tensors."""

import contextlib
import inspect
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import overrides

from ampcheck._capture import fit
from ampcheck._capture.calls import Call, caller, in_optimizer
from ampcheck._capture.record import Entry, NoFormula, NotCovered, Options, Record
from ampcheck._capture.replay import copy_inputs, replayed
from ampcheck._capture.store import Store
from ampcheck._capture.translate import Draft, translate
from ampcheck._capture.values import ByScale, digest_of, scales_of
from ampcheck._capture.verbatim import verbatim
from ampcheck._errors import described
from ampcheck._ops import OPS
from ampcheck._places import place_of_device
from ampcheck._script.compiled import noticing_compiled
from ampcheck._script.modes import ModuleNames, entered, isolated
from ampcheck._script.watched import EndScript
from ampcheck._tensors import OUT, named_outputs
from ampcheck._torch.autograd import in_backward, node_of, on_gradient, will_run
from ampcheck._torch.compiler import in_cuda_graph
from ampcheck._torch.modes import hidden_from_layers
from ampcheck._torch.tensors import tensors_in

_NOT_THE_MODELS = (torch.Tensor.__repr__, torch.Tensor.__format__)  # they compute, to print
# Only a loop whose shapes, scalars or modules keep changing reaches these two limits.
CASES_PER_OP = 500
MODULES_PER_CASE = 64
_GRACE_CALLS = 100_000  # calls beyond --max-calls, for a backward that may never come
_GRAPHED = "A CUDA graph's replays are neither recorded nor counted. Its warm-up calls are."


@contextlib.contextmanager
def watching(record: Record, options: Options) -> Iterator[None]:
    """A context whose calls go into `record`."""
    recorder = Recorder(record, options)
    with (
        hidden_from_layers(recorder),
        entered(recorder, recorder.__torch_function__, lambda: recorder),
        noticing_compiled(record.gaps.add, sees_ops=False),
    ):
        yield
        with recorder.lock:
            recorder.is_stopped = True
    # Ctrl-C may have come between the making of a case and its first count.
    record.entries = [entry for entry in record.entries if entry.modules]
    fit.drop_invalid(record, options.max_elements)


class Recorder(overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sees each call from Python into PyTorch, and leaves the call itself as it is.

    A dispatch mode would see more, but PyTorch takes other paths under one, which changes results.
    """

    def __init__(self, record: Record, options: Options) -> None:
        super().__init__()
        self._process, self._inside = os.getpid(), threading.local()
        self.record, self._options = record, options
        self._store, self._names = Store(record.files, options), ModuleNames()
        # Several signatures, as the script calls them, can be one entry after autocast.
        self._signatures: ByScale[Entry | str] = ByScale()  # or why no case covers it
        self._entries: ByScale[Entry] = ByScale()
        self.lock, self.is_stopped = threading.RLock(), False
        self._counts_per_op: Counter[str] = Counter()
        self._awaited: weakref.WeakSet[Any] = weakref.WeakSet()
        self._calls = 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or not self._is_on():
            return function(*args, **kwargs)
        outer = getattr(self._inside, "function", None)
        # A Python method that calls its C++ namesake arrives twice.
        composite = inspect.isfunction(function) and function is not outer
        if (
            not composite
            or function in _NOT_THE_MODELS
            or any(each is not torch.Tensor for each in types)
        ):
            return self._recorded(function, args, kwargs)
        self._inside.function = function
        try:
            with self:
                return overrides.redispatch_function(function, types, args, kwargs)
        finally:
            self._inside.function = outer

    def _is_on(self) -> bool:
        return not self.is_stopped and os.getpid() == self._process

    def _recorded(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        call = None
        with self.lock, isolated(self._note_error):
            call = self._before(Call(function, args, kwargs))
        returned = function(*args, **kwargs)
        with self.lock, isolated(self._note_error):
            if call and self._is_on():
                self._after(call, returned)
        return returned

    def _note_error(self, error: Exception) -> None:
        if len(self.record.gaps) < 10:
            self.record.gaps.add(f"The counts or gradients may be short. {_reason(error)}")

    def _before(self, call: Call) -> Call | None:
        if not call.may_compute() or self._is_full():
            return None
        if in_optimizer():
            return call
        try:
            if in_cuda_graph():
                self.record.gaps.add(_GRAPHED)
                raise NotCovered("a CUDA graph is being captured")
            try:
                self._prepare(call, fit.normalise(translate(call.name, call.args, call.kwargs)))
            except NoFormula:
                draft = verbatim(call)
                fit.require_storable(draft.inputs.values(), "takes", self._options.max_elements)
                self._prepare(call, draft)
        except Exception as error:
            call.refusal = _reason(error)
        return call

    def _is_full(self) -> bool:
        """Whether --max-calls is reached. It ends the script once the gradients have come."""
        limit = self._options.max_calls
        if limit is None or self._calls < limit:
            return False
        self._calls += 1
        waiting = self._awaited and self._calls < limit + _GRACE_CALLS
        self.record.notes.add(f"Recording stopped at --max-calls {limit}.")
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and not (self._options.keep_running or waiting or in_backward()):
            self.record.notes.add("The script was ended early. --keep-running lets it finish.")
            raise EndScript
        return True

    def _prepare(self, call: Call, draft: Draft) -> None:
        op = None if draft.expression else OPS[draft.op]
        call.caller = caller(self._names)
        call.nodes = {
            name: node_of(x, overwritten=call.in_place and x is call.tensors[0])
            for name, x in draft.inputs.items()
            if torch.is_tensor(x) and x.requires_grad and torch.is_grad_enabled()
            if not op or (op.differentiable and name not in op.buffers)
        }
        if (axes := draft.row_axes) > 1:
            draft = draft.map_tensors(lambda x: x.detach().flatten(-axes))
        device = call.tensors[0].device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        call.key = f"{self._key(call, draft)} {call.name} {call.in_place} {autocast} {call.dtypes}"
        call.scales = scales_of(draft.inputs.values())
        known = self._signatures.get(call.key, call.scales)
        # Only the first call's cotangent is stored, so one with gradients is never a repeat.
        if isinstance(known, Entry) and known.digest and not call.nodes:
            may_repeat = known.scales == call.scales  # which spares most calls the digest
            call.is_repeat = may_repeat and known.digest == digest_of(draft.inputs.values())
        elif known is None:
            if self._counts_per_op[draft.op] >= CASES_PER_OP:
                raise NotCovered(f"over {CASES_PER_OP} different calls of this op")
            if op:
                fit.require_fit(draft, self._options.max_elements)
            with torch.no_grad():
                call.copy, call.inputs = copy_inputs(draft), list(draft.inputs.values())

    def _key(self, call: Call, draft: Draft) -> str:
        layouts = draft.map_tensors(lambda x: (x.shape, fit.strides_for(x), x.dtype, x.device.type))
        inputs = list(layouts.inputs.values())
        module = self._options.per_module and call.caller
        return repr((draft.op, draft.expression, inputs, draft.attrs, list(call.nodes), module))

    def _after(self, call: Call, returned: Any) -> None:
        if not call.computed(returned):
            return
        if not (call.key or call.refusal):
            self.record.optimizer_calls += 1
            return
        self._calls += 1
        entry = call.refusal or self._signatures.get(call.key, call.scales)
        if entry is None:
            assert call.copy
            self._counts_per_op[call.copy.op] += 1
            try:
                with torch.no_grad():
                    entry = self._entry_for(call, call.copy, returned)
            except Exception as error:
                entry = _reason(error)
            self._signatures.add(call.key, call.scales, entry)
        if isinstance(entry, str):
            self.record.missed[call.name, entry] += 1
            return
        entry.calls += 1
        entry.repeats += call.is_repeat
        if call.caller not in entry.modules and len(entry.modules) < MODULES_PER_CASE:
            entry.modules.append(call.caller)
        if call.nodes and entry.gradients != set(call.nodes):
            for name, out in named_outputs(returned).items():
                if getattr(out, "requires_grad", False) and (entry.expression or name == OUT):
                    self._await_gradient(entry, call.nodes, name, out)

    def _entry_for(self, call: Call, draft: Draft, returned: Any) -> Entry:
        fit.require_storable(tensors_in(returned), "returns", self._options.max_elements)
        key = self._key(call, as_run := replayed(call, draft, returned))
        if not (entry := self._entries.get(key, call.scales)):
            entry = self._entries.add(key, call.scales, self._new_entry(as_run, returned))
            entry.scales = call.scales
            entry.digest = None if entry.statistics else digest_of(draft.inputs.values())
            self.record.entries.append(entry)
        return entry

    def _new_entry(self, draft: Draft, returned: Any) -> Entry:
        tensors = {name: x for name, x in draft.inputs.items() if torch.is_tensor(x)}
        formats = [fit.FLOATS[x.dtype] for x in tensors.values() if x.dtype in fit.FLOATS]
        dtype = next((each for each in formats if each != "fp32"), "fp32")
        inputs, statistics = {}, []
        for name, x in draft.inputs.items():
            if name in tensors:
                own = fit.DTYPES[x.dtype]
                form = {"shape": list(x.shape), **({} if own == dtype else {"dtype": own})}
                real = self._store.real(x)
                inputs[name] = form | fit.layout_of(x) | (real or self._store.statistics(x))
                statistics += [] if real else [name]
            elif x is not None:
                inputs[name] = {"scalar": x}
        outputs = {
            name: fit.FLOATS.get(getattr(x, "dtype", None))
            for name, x in named_outputs(returned).items()
        }
        # Of a call that is its own reference, validation drops those that the reference has too.
        out_dtypes = {
            name: own for name, own in outputs.items() if own and (draft.expression or own != dtype)
        }
        place = place_of_device("cuda") if any(x.is_cuda for x in tensors.values()) else "cpu"
        given = draft.op, dtype, out_dtypes, place, inputs, draft.attrs, statistics
        return Entry(*given, draft.expression, draft.mutates, draft.out_shape)

    def _await_gradient(self, entry: Entry, nodes: dict[str, Any], name: str, out: Any) -> None:
        """Stores the cotangent of `out` when backward sends it.

        The first call's belongs to the stored inputs. If it never comes, as in a warm-up, the
        statistics of a later call's stand in.
        """
        is_first = entry.calls == 1
        entry.cotangents.setdefault(name, None)
        label = "cotangent" if name == OUT else f"cotangent of {name}"
        # Quantiles need the result's size, which a spec knows only for a bundled op.
        statistics = self._store.scale if entry.expression else self._store.statistics

        def receive(cotangent: Callable[[], Any]) -> None:
            nonlocal is_first
            if in_cuda_graph() or not self._is_on():
                return
            self._awaited.clear()
            with self.lock, isolated(self._note_error), torch.no_grad():
                entry.gradients |= {key for key, node in nodes.items() if will_run(node)}
                if is_first or entry.cotangents[name] is None:
                    values = cotangent()
                    values = values if entry.expression else values.reshape(entry.out_shape)
                    real = self._store.real(values) if is_first else None
                    entry.cotangents[name] = real or statistics(values)
                    entry.statistics = [each for each in entry.statistics if each != label]
                    entry.statistics += [] if real else [label]
            is_first = False

        on_gradient(out, receive)
        self._awaited.add(receive)


def _reason(error: Exception) -> str:
    if isinstance(error, NotCovered):
        return str(error)
    return f"ampcheck itself failed here; please report it: {described(error)}"
