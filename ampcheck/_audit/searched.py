"""Adds the sizes, indices and attributes that the search finds to a case with `search: true`.

They depend on the spec alone, so that every process and every shard plans the same cases.
"""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import replace

from ampcheck._errors import InputError
from ampcheck._formats import FORMATS, Format
from ampcheck._layouts import Layout
from ampcheck._ops.registry import UserFormula, result_shape, spans_of
from ampcheck._search.options import scalar_of
from ampcheck._search.search import Search
from ampcheck._search.space import Made, Space
from ampcheck._search.subject import Input, Subject, Trace
from ampcheck._search.trials import Outcome, Trials
from ampcheck._spec.cases import Case, Spec
from ampcheck._spec.generate import make_inputs
from ampcheck._spec.schema import Cotangent, Values

_LONGEST = 2**11  # a formula's cost is not known beforehand. The set `very_long_rows` goes further


def with_searched_cases(spec: Spec) -> Spec:
    cases = []
    for case in spec.cases:
        cases += [case, *(_found(spec, case) if case.searches else ())]
    return replace(spec, cases=cases)


def _found(spec: Spec, case: Case) -> Iterator[Case]:
    fmt = FORMATS[(case.dtypes or spec.dtypes)[0]]
    arrays = make_inputs(case, fmt, 0)
    scalars = {
        name: scalar_of(x, case.op.attrs[name])
        for name, x in case.attrs.items()
        if name in case.op.attrs
    }
    fixed = {
        name: "the spec states it" for name, x in case.inputs.items() if not _has_any_size(x.values)
    }
    subject = Subject(arrays, scalars, {}, functools.partial(_run, case, fmt), list(arrays), fixed)
    if not (trace := subject.run(subject.example)):
        raise InputError(
            f"{spec.path}:{case.line}: `search` needs a case on which the reference runs"
        )
    inputs: dict[str, Input] = {}

    def note(name: str, made: Made, _: int) -> tuple[Outcome, float]:
        inputs[name] = made.given
        return Outcome.PASSED, 0

    space = Space(subject, trace, 0)
    list(Search(Trials(space, note, longest=_LONGEST)).failures())
    for name, given in inputs.items():
        # Floats are drawn as the spec says, in each dtype. Integers have to fit the new sizes.
        own = {
            key: replace(
                x,
                shape=given.arrays[key].shape,
                layout=_layout(x.layout),
                make=functools.partial(given.arrays.__getitem__, key)
                if key in space.sizer.roles
                else None,
            )
            for key, x in case.inputs.items()
        }
        plain = {
            "cotangent": Cotangent(),
            "cotangents": {k: x and Cotangent() for k, x in case.cotangents.items()},
        }
        yield replace(
            replace(case, **plain),  # type: ignore[arg-type]
            name=f"{case.name}{',' if ':' in case.name else ':'}{name}",
            inputs=own,
            attrs=case.attrs | dict(given.scalars),
            length=None,
            origin=None,
            is_variation=True,
            made_up=case.op.in_pytorch,
            extreme=case.op.in_pytorch,
        )


def _has_any_size(values: Values) -> bool:
    is_drawn = values.source in ("normal", "uniform", "constant", "integers")
    return is_drawn and not (values.special or values.scaled or values.hide)


def _layout(layout: Layout) -> Layout:
    return layout if isinstance(layout, str) else "contiguous"


def _run(case: Case, fmt: Format, given: Input) -> Trace | None:
    op, attrs = case.op, case.attrs | dict(given.scalars)
    if given.arrays.keys() != case.inputs.keys():
        return None
    if isinstance(op.formula, UserFormula) and op.in_pytorch:
        from ampcheck._oracle.pytorch.tracing import Probe

        return Probe(op.formula, given.arrays, {}, attrs, fmt).trace()
    from ampcheck._oracle.evaluate import plain_outputs  # `validate` starts sooner without it

    try:
        with warnings.catch_warnings(action="ignore"):
            if op.shape:
                shapes = {name: x.shape for name, x in given.arrays.items()}
                result_shape(op, shapes, attrs, spans_of(given.arrays))
            # A formula's stores are not seen, so any might be among them.
            return Trace(plain_outputs(op, given.arrays, attrs), op.mutates or (), {"put": 0})
    except Exception:  # the reference refuses that input
        return None
