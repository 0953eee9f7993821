"""Pairs the reference's calls and tensors with the model's."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Final

from ampcheck._errors import InputError
from ampcheck._layers.recording import Recording
from ampcheck._layers.scenes import NEW, Value
from ampcheck._layers.trace import Call
from ampcheck._torch.tensors import format_of_dtype, is_packed

# Positions in a pair or a link.
REFERENCE: Final = 0
MODEL: Final = 1


@dataclass(frozen=True)
class Pair:
    """A tensor of the reference's, and the model's that stands in the same place."""

    labels: tuple[str, str | None]  # None: the model's is known from an earlier call
    values: tuple[Value, Value]
    is_inside: bool  # it lies in an object, such as a cache

    @property
    def label(self) -> str:
        return self.labels[REFERENCE]

    @property
    def is_mask(self) -> bool:
        return all(each.is_mask for each in self.values)


@dataclass(eq=False)
class Link:
    """A call that both models make."""

    calls: tuple[Call, Call | None]  # None only for the reference itself
    parent: "Link | None"
    inputs: list[Pair] = field(default_factory=list)
    outputs: list[Pair] = field(default_factory=list)
    children: list["Link"] = field(default_factory=list)
    # Whether the model's values are known for all that goes in and comes out. Then the call can
    # be judged by itself, and its caller can be judged without running it.
    stands_alone: bool = False
    has_inputs: bool = True  # whether those that go in are known

    @property
    def call(self) -> Call:
        return self.calls[REFERENCE]

    @property
    def unpaired(self) -> list[str]:
        """The labels of the reference's outputs that the model has no tensor for."""
        paired = {each.values[REFERENCE] for each in self.outputs}
        paired.update(self.call.constants, (self.call.inputs or {}).values())
        return [label for label, x in self.call.outputs.items() if x not in paired]

    def links(self) -> Iterator["Link"]:
        """Those under it, and then itself."""
        for child in self.children:
            yield from child.links()
        yield self


class Pairing:
    def __init__(self, root: Call, recording: Recording) -> None:
        self.left_out: dict[Call, str] = {}  # the reference's calls with no link, and why
        self._recording, self._counts = recording, Counter(each.name for each in root.calls())
        self._known: dict[Value, Value] = {}  # the model's value for one of the reference's
        theirs = self._counterpart(root)
        self.root = Link((root, theirs), None, stands_alone=True)
        own = root.inputs or {}
        found = _paired(root, own, (theirs and theirs.inputs) or {})
        # What the file does not have is as it was given.
        self.root.inputs = [
            found.get(label) or Pair((label, None), (x, x), label in root.inside)
            for label, x in own.items()
            if is_judgeable(x)
        ]
        self._known |= dict(each.values for each in self.root.inputs)
        self._complete(self.root)

    def _counterpart(self, call: Call) -> Call | None:
        theirs, count = self._recording.calls.get(call.name, []), self._counts[call.name]
        if len(theirs) == 1 < count and not (theirs[0].number or self._recording.is_whole):
            theirs = _listed_calls(theirs[0], count)
        numbers = [each.number or 1 for each in theirs]
        if not theirs:
            is_whole = self._recording.is_whole
            why = "the model calls no module of this name" if is_whole else "it was not recorded"
        elif max(numbers) > count or (self._recording.is_whole and len(theirs) != count):
            why = f"the model calls it {_times(max(numbers))}, and the reference {_times(count)}"
        elif len(theirs) == 1 < count and not theirs[0].number:
            why = f"it is called {_times(count)}, so its outputs need keys such as {call.name}#1"
        elif call.number not in numbers:
            why = "this call was not recorded"
        else:
            return theirs[numbers.index(call.number)]
        self.left_out[call] = why
        return None

    def _visit(self, call: Call, parent: Link) -> None:
        theirs = self._counterpart(call)
        link = self._linked(call, theirs, parent) if theirs else None
        if link:
            parent.children.append(link)
            self._complete(link)
        else:
            for child in call.children:
                self._visit(child, parent)

    def _linked(self, call: Call, theirs: Call, parent: Link) -> Link | None:
        """With its inputs. None if the model's call is another one in all but its name."""
        own, link = call.inputs or {}, Link((call, theirs), parent)
        found = _paired(call, own, theirs.inputs or {})
        if theirs.inputs is not None:
            is_same_call = _covers(found, own, theirs.inputs, call.inside)
            if not is_same_call and _misfit(call, theirs):
                self.left_out[call] = "the model calls it with other shapes"
                return None
            if not is_same_call:  # as when a fused norm also takes the residual
                link.has_inputs = False
                return link
        for label, x in own.items():
            if label in found:
                link.inputs.append(found[label])
            elif x in self._known:
                link.inputs.append(Pair((label, None), (x, self._known[x]), label in call.inside))
            else:  # the model has its mask or its indices in another form, or needs none
                is_given = x.is_mask or (theirs.inputs is not None and not x.is_data)
                link.has_inputs &= is_given or x in call.constants
        for each in link.inputs:
            self._known.setdefault(*each.values)
        return link

    def _complete(self, link: Link) -> None:
        call, theirs = link.calls
        for child in call.children:
            self._visit(child, link)
        if not theirs:
            return
        if shapes := _misfit(call, theirs):
            raise InputError(
                f"the shapes differ: {call.name or 'the model'} returns {shapes[MODEL]}, and the "
                f"reference's {shapes[REFERENCE]}. Give both the same inputs. If the layout is "
                f"meant to differ, leave it out with names={{{theirs.name!r}: None}}."
            )
        link.outputs = list(map(self._interned, _outputs(link, theirs)))
        for each in link.outputs:
            self._known.setdefault(*each.values)
        link.stands_alone |= link.has_inputs and not link.unpaired

    def _interned(self, pair: Pair) -> Pair:
        """A mapping has two tensors for one that a parent hands on."""
        ours, theirs = pair.values
        known, is_loose = self._known.get(ours), not self._recording.is_whole
        is_same = is_loose and known and known.holds(theirs.data)
        return replace(pair, values=(ours, known)) if known and is_same else pair


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


def _listed_calls(call: Call, count: int) -> list[Call]:
    """The calls in a list that has an output for each. If it is no such list, just that call."""
    calls = {str(at): Call(call.name, at + 1) for at in range(count)}
    if {label.partition(".")[0] for label in call.outputs} != calls.keys():
        return [call]
    for label, x in call.outputs.items():
        head, _, rest = label.partition(".")
        calls[head].outputs[rest] = x
    return list(calls.values())


def _returned(call: Call) -> dict[str, Value]:
    return {label: x for label, x in call.outputs.items() if not label.startswith(NEW)}


def _first_labels(call: Call, theirs: Call) -> tuple[str, str] | None:
    """Those of the main results: the model's first, and what the reference has for that."""
    ours, others = _returned(call), _returned(theirs)
    if not (ours and others):
        return None
    if "" not in others and (shared := [label for label in ours if label in others]):
        return shared[0], shared[0]
    # Logits may come without the loss that stands before them.
    label = "" if "" in others else next(iter(others))
    fitting = (own for own, x in ours.items() if _fits(x, others[label]))
    return next(itertools.chain(fitting, ours)), label


def _misfit(call: Call, theirs: Call) -> tuple[list[int], list[int]] | None:
    """The shapes of a result that cannot be compared. A cache may have a layout of its own."""
    shared = [(x, x) for x in _returned(call) if x in theirs.outputs and x not in call.inside]
    for own, label in filter(None, [_first_labels(call, theirs), *shared]):
        one, other = call.outputs[own], theirs.outputs[label]
        if not (one.is_opaque or other.is_opaque or _shapes_fit(one.data.shape, other.data.shape)):
            return list(one.data.shape), list(other.data.shape)
    return None


def _outputs(link: Link, theirs: Call) -> Iterator[Pair]:
    call = link.call
    ours, others = _returned(call), _returned(theirs)
    if labels := _first_labels(call, theirs):
        values = ours.pop(labels[REFERENCE]), others.pop(labels[MODEL])
        if _fits(*values):
            yield Pair(labels, values, labels[REFERENCE] in call.inside)
    yield from _paired(call, ours, others).values()
    # An argument that the model has left alone is still what it was.
    given = {NEW + x.label: (NEW + x.labels[1], x.values[1]) for x in link.inputs if x.labels[1]}
    for label, x in call.outputs.items():
        if label.startswith(NEW) and x not in _returned(call).values():
            own, before = given.get(label, (label, None))
            if (value := theirs.outputs.get(own, before)) and _fits(x, value):
                yield Pair((label, own), (x, value), label in call.inside)


def _paired(call: Call, ours: Mapping[str, Value], theirs: Mapping[str, Value]) -> dict[str, Pair]:
    """By label, and the data that is left over by position, if all of it fits."""
    labels = {own: own for own, x in ours.items() if own in theirs and _fits(x, theirs[own])}
    rest = [
        [k for k, x in each.items() if k not in labels and x.is_data] for each in (ours, theirs)
    ]
    pairs = list(zip(*rest, strict=False))
    if len(rest[0]) == len(rest[1]) and all(_fits(ours[a], theirs[b]) for a, b in pairs):
        labels |= dict(pairs)
    return {
        own: Pair((own, labels[own]), (x, theirs[labels[own]]), own in call.inside)
        for own, x in ours.items()
        if own in labels
    }


def _covers(
    found: Mapping[str, Pair], ours: Mapping[str, Value], theirs: Mapping[str, Value], inside: Any
) -> bool:
    """Whether all data that either call is given is paired. What lies in a cache need not be."""
    taken = {each.labels[MODEL] for each in found.values()}
    heads = {label.partition(".")[0] for label in inside} | {"self"}
    rest = [x for label, x in ours.items() if label not in found and label not in inside]
    rest += [x for k, x in theirs.items() if k not in taken and k.partition(".")[0] not in heads]
    return not any(x.is_data for x in rest)


def is_judgeable(value: Value) -> bool:
    x = value.data
    fmt = format_of_dtype(x.dtype)
    is_whole_number = not (x.is_floating_point() or x.is_complex())
    return not value.is_opaque and bool((fmt and not is_packed(fmt)) or is_whole_number)


def _fits(ours: Value, theirs: Value) -> bool:
    one, other = ours.data, theirs.data
    is_wide = not theirs.is_opaque and other.is_floating_point() and other.itemsize == 8
    if not (is_judgeable(ours) and (is_wide or is_judgeable(theirs))):
        return False
    is_same_kind = one.is_floating_point() == other.is_floating_point()
    return bool(is_same_kind and _shapes_fit(one.shape, other.shape))


def _shapes_fit(one: Any, other: Any) -> bool:
    """Whether one is the other with some axes merged, as [2, 5, 8] and [10, 8] are."""
    ends = [{1, *itertools.accumulate(shape, operator.mul)} for shape in (one, other)]
    is_nested = ends[0] <= ends[1] or ends[1] <= ends[0]
    return bool(one == other or (one.numel() == other.numel() > 0 and is_nested))
