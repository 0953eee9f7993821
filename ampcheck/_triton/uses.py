"""What a kernel's IR says of its accesses before it runs: what each is, and what it may reach."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ampcheck._triton.ttir import Module, Operation, Region, walk

LOAD, STORE, ATOMIC = "tt.load", "tt.store", ("tt.atomic_rmw", "tt.atomic_cas")
_FROM_FIRST = ("addptr", "bitcast", "broadcast", "expand_dims", "reshape", "splat", "trans")
_ANY = ""  # in place of a value's name: a pointer that may come from any argument


@dataclass(frozen=True)
class Access:
    """A load, a store or an atomic, with the order that it sets up among programs."""

    operation: Operation
    acquires: bool  # what follows it comes after whatever was released at its address
    releases: bool
    is_used: bool  # an atomic's result

    @classmethod
    def of(cls, operation: Operation, region: Region) -> "Access":
        if operation.name not in ATOMIC:
            return cls(operation, operation.attribute("isVolatile") == "true", False, False)
        # An atomic whose result is not used waits for nothing, and so orders nothing after it.
        is_used = any(operation.results[0] in each.values for each in walk(region))
        words = set() if "cta" in operation.words else {*operation.words}
        acquires, releases = (bool(words & {order, "acq_rel"}) for order in ("acquire", "release"))
        return cls(operation, acquires and is_used, releases, is_used)


@dataclass(frozen=True)
class Uses:
    """The kernel's parameters, by what it may do with their tensors."""

    read: set[str]
    written: set[str]
    acquired: set[str]

    @classmethod
    def of(cls, module: Module, accesses: list[Access]) -> "Uses":
        kernel, sources = next(iter(module.functions.values())), defaultdict(set)
        for value, source in (pair for each in walk(*kernel.regions) for pair in _sources(each)):
            sources[value].add(source)
        reached_by = functools.partial(_reached_by, module, sources)
        return cls(
            reached_by(each for each in accesses if each.operation.name != STORE),
            reached_by(each for each in accesses if each.operation.name != LOAD),
            reached_by(each for each in accesses if each.acquires),
        )


def _reached_by(
    module: Module, sources: dict[str, set[str]], accesses: Iterable[Access]
) -> set[str]:
    """The kernel's parameters whose tensors these accesses may reach."""
    (kernel, *others), seen = module.functions.values(), set()
    todo = [_ANY if others else each.operation.values[0] for each in accesses]
    while todo:
        if (value := todo.pop()) == _ANY:
            return {*kernel.values}
        if value not in seen and value not in kernel.values:
            todo += sources.get(value, [_ANY])
        seen.add(value)
    return seen & {*kernel.values}


def _sources(operation: Operation) -> Iterator[tuple[str, str]]:
    """Each value that it defines and that may be a pointer, with one that this is made from."""
    results, operands = operation.results, operation.operands
    if "!tt.ptr" not in operation.text or operation.name in (LOAD, *ATOMIC):
        return
    if operation.name.removeprefix("tt.") in _FROM_FIRST:
        yield results[0], operands[0]
    elif operation.name == "arith.select":
        yield from ((results[0], each) for each in operands[1:])
    elif operation.name in ("scf.for", "scf.if"):
        ends = [block.operations[-1].values for x in operation.regions for block in x.values()]
        for given in [*ends, operands[3:]]:
            yield from zip(results, given, strict=False)
            yield from zip(operation.declared[1:], given, strict=False)
    else:
        inner = [
            name for x in operation.regions for block in x.values() for name in block.arguments
        ]
        yield from ((value, _ANY) for value in [*results, *operation.declared, *inner])
