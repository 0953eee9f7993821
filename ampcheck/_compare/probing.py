"""Shows a comparison's reference to the search, which runs it on inputs of its own."""

from collections.abc import Iterator

import torch

from ampcheck._compare.cases import Example
from ampcheck._compare.reach import Reach
from ampcheck._compare.scalars import Numbers, literals_in
from ampcheck._formats import Array, Format, format_of
from ampcheck._memo import Memo, elements_in
from ampcheck._oracle.pytorch.tracing import Probe
from ampcheck._search.subject import Input, Subject, Trace
from ampcheck._torch.tensors import is_packed


def subject_of(example: Example, fmt: Format, numbers: Numbers) -> Subject:
    """The example, with telling values in place of its constants. `numbers` are the kernel's."""

    def probe(given: Input) -> tuple[Probe, Memo]:
        binding, layouts = example.bindings(given)[0], example.layouts_for(given)
        memo = example.memo_for(binding, "probe").within(given, layouts, fmt.name)
        return Probe(example.formula(binding, given.arrays), given.arrays, layouts, {}, fmt), memo

    def run(given: Input) -> Trace | None:
        own, memo = probe(given)
        return memo.get("trace", own.trace, lambda x: elements_in(x.outputs if x else {}))

    def gradients(given: Input, cotangent: float) -> dict[str, Array]:
        own, memo = probe(given)
        return memo.get(cotangent, lambda: own.gradients(cotangent), elements_in)

    reach, match = example.reference.reach, example.match
    arguments = list(example.arguments)
    return Subject(
        example.telling_arrays(),
        match.settable.scalars,
        example.domains,
        run,
        arguments,
        fixed=dict(_fixed(example)),
        unread=[
            name for name in arguments if name in match.unread and example.arrays[name].size > 1
        ],
        optional=[name for name in arguments if name in match.settable.addresses],
        words=list(dict.fromkeys(_words(reach))),
        boundaries=_boundaries(numbers.variables + numbers.literals),
        equalities=numbers.equalities[:4],
        has_layouts=True,
        flattens=numbers.flattens,
        gradients=gradients,
    )


def _fixed(example: Example) -> Iterator[tuple[str, str]]:
    """Why the search leaves these alone."""
    match = example.match
    for name, x in example.tensors.items():
        if name in match.rigid or name in example.storages.overlapping:
            yield name, "it shares memory with another tensor, or the kernel has it in another form"
        elif x.dtype is torch.float64 or is_packed(format_of(example.arrays[name])):
            yield name, f"it is in {str(x.dtype).removeprefix('torch.')}"
        elif name not in example.arguments and name not in match.varied:
            yield name, "it is a constant"
    yield from ((name, "`keep` names it") for name in example.contract.keep)


def _words(reach: Reach) -> Iterator[str]:
    texts = (x for x in literals_in((*reach.code,)) if isinstance(x, str))
    keys = (key for x in reach.holders if type(x.owner) is dict and not x.only for key in x.saved)
    yield from (x for x in (*texts, *keys) if isinstance(x, str) and x.isidentifier())


def _boundaries(numbers: list[float]) -> list[int]:
    """Those that could be a block's size or a launcher's limit."""
    return list(dict.fromkeys(int(x) for x in numbers if type(x) is int and 8 <= x <= 2**17))
