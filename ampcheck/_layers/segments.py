"""A segment: a module's own code, as a function from the model's tensors to the next ones.

It starts from the module's inputs and its children's outputs, all as the model had them. It ends
at the children's inputs and the module's outputs. So no error that came before can show in it.
"""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ampcheck._layers.pairing import MODEL, Link, Pair
from ampcheck._layers.scenes import Value
from ampcheck._results import grouped
from ampcheck._tensors import OUT

Key = tuple[Link, Value]  # the call that starts from a tensor, and the model's value


@dataclass(frozen=True)
class Point:
    """A tensor at the edge of a call."""

    link: Link
    pair: Pair
    is_input: bool
    owner: Link  # whose code reads it, if it is a source, or has made it, if it is an end

    @property
    def key(self) -> Key:
        return self.owner, self.pair.values[MODEL]

    @property
    def name(self) -> str:
        """As the owner sees it: `x`, `out`, `out:1`, `in:norm.x` or `norm.out`."""
        link, label = self.link, self.pair.label
        if not self.is_input:
            label = OUT if self.pair is link.outputs[0] else f"{OUT}:{label}"
        if link is self.owner:
            return label
        child = case_of(link.call.name, link.call.number).removeprefix(f"{self.owner.call.name}.")
        return "in:" * self.is_input + f"{child}.{label}"


def case_of(module: str, number: int | None) -> str:
    """A call's name."""
    return (module or "(model)") + f"#{number}" * bool(number and number > 1)


class Segment:
    """With `whole`, it runs all under the module as if the model had fused it."""

    def __init__(self, anchor: Link, whole: bool = False) -> None:
        self.anchor = anchor
        self.blamed: Link | None = None  # for all its gradients, if not the calls that read them
        # The calls that it makes. It runs those that cannot stand alone, but cuts them off too.
        self.members = [] if whole else list(_members(anchor))
        self.sources: dict[Key, Point] = {}
        self.ends: list[Point] = []
        self.handed_on: list[Point] = []  # results that are one of the sources, in both models
        sources, ends = [], []
        for link in (anchor, *self.members):
            inputs = [each for each in link.inputs if link is anchor or each.labels[MODEL]]
            if link is anchor or not link.stands_alone:
                sources += [Point(link, each, True, link) for each in inputs]
                ends += [Point(link, each, False, link) for each in link.outputs]
            if link is not anchor and link.parent:
                sources += [Point(link, each, False, link.parent) for each in made_by(link)]
                ends += [Point(link, each, True, link.parent) for each in inputs]
        for each in sources:
            self.sources.setdefault(each.key, each)
        given = {(each.owner, each.pair.values) for each in sources}
        # The model's values that stand for several of the reference's.
        counts = Counter((owner, values[MODEL]) for owner, values in given)
        self.shared = {key for key, count in counts.items() if count > 1}
        seen = set(given)
        for each in sorted(ends, key=lambda end: end.name != OUT):
            if (each.owner, each.pair.values) not in seen:
                self.ends.append(each)
            elif each.name == OUT:
                self.handed_on.append(each)
            seen.add((each.owner, each.pair.values))

    def by_blame(self) -> Iterator["Segment"]:
        """In parts. Where a call's inputs are not known, its gradients run on into its caller."""
        groups = grouped(self.ends, lambda end: None if end.owner.has_inputs else end.owner)
        for blamed, ends in (groups or {None: self.ends}).items():
            part = copy.copy(self)
            part.blamed, part.ends = blamed, ends
            yield part


def _members(link: Link) -> Iterator[Link]:
    for child in link.children:
        yield child
        if not child.stands_alone:
            yield from _members(child)


def made_by(link: Link) -> list[Pair]:
    """Its outputs, but for inputs that it returns as they are."""
    given = {each.values for each in link.inputs}
    return [each for each in link.outputs if each.values not in given]
