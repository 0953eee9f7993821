"""Judges arrays that the user already has."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ampcheck._audit.references import require_agreement
from ampcheck._audit.selection import dtype_under_test, format_named
from ampcheck._backends.registry import to_numpy
from ampcheck._errors import InputError, described, unknown
from ampcheck._formats import SPELLINGS, Array, Format, Shape, format_of
from ampcheck._judge.judge import Judge
from ampcheck._machine import cores
from ampcheck._ops import OPS, Op
from ampcheck._ops.registry import result_shape, role_of, spans_of
from ampcheck._oracle.blocks import sample_of
from ampcheck._oracle.evaluate import plain_outputs
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.traced import Untraceable
from ampcheck._oracle.users_formula import as_it_runs
from ampcheck._precision import Precision, unknown_dtype
from ampcheck._results import Finding, Reason, Result, Run, Setup
from ampcheck._results.calls import Call, Options, arguments_text
from ampcheck._spec.attributes import converted
from ampcheck._spec.digest import shapes_digest, values_digest
from ampcheck._spec.users_op import users_op
from ampcheck._tensors import (
    OUT,
    cotangent_name,
    gradient_name,
    is_gradient,
    named_outputs,
    output_name,
)

_IN_NUMPY = (
    "assert_accurate takes a formula in NumPy. For a reference in PyTorch, call "
    "ampcheck.compare(kernel, reference, args)."
)


def run_of_arrays(
    got: Any,
    named: str | Callable[..., Any],
    inputs: Sequence[Any],
    attrs: Mapping[str, Any],
    cotangent: Any,
    gradients: Mapping[str, Any],
    out_dtype: Any,
) -> Run:
    if (cotangent is None) != (not gradients):
        raise InputError("give cotangent and gradients together")
    op = _op(named, len(inputs))
    op = dataclasses.replace(op, differentiable=op.differentiable and bool(gradients))
    attrs = dict(attrs)
    given = _inputs(op, inputs, attrs)
    scalars: dict[str, Any] = {n: float(x) for n, x in given.items() if type(x) in (int, float)}
    scalars |= {n: None for n, x in given.items() if x is None is op.inputs[n].default}
    arrays = {name: _on_host(name, x) for name, x in given.items() if name not in scalars}
    outputs = [_on_host(name, each) for name, each in named_outputs(got).items()]
    if wide := [name for name, x in arrays.items() if x.dtype == np.float64]:
        raise InputError(f"{wide[0]} is float64. Pass the inputs as the kernel got them.")
    formats = [fmt for fmt in map(format_of, [*arrays.values(), *outputs]) if fmt]
    # A user's formula may have a `dtype` of its own.
    fmt = dtype_under_test(formats, None if "dtype" in op.attrs else attrs.pop("dtype", None))
    keywords = _attributes(op, attrs)
    if op.shape:
        shapes = {name: x.shape for name, x in arrays.items()}
        result_shape(op, shapes, keywords | scalars, spans_of(arrays))

    cotangents: dict[str, Any] = {}  # filled when the outputs' names are known

    @functools.cache
    def draw_cotangent(output: str, shape: Shape, _: Format) -> Array | None:
        if cotangents.get(output) is None:
            return None
        incoming = _on_host(cotangent_name(output), cotangents[output])
        if incoming.shape != shape:
            raise InputError(
                f"{cotangent_name(output)} has the shape {list(incoming.shape)}, not {list(shape)}"
            )
        return incoming

    stated = out_dtype if isinstance(out_dtype, Mapping) else {OUT: out_dtype}
    out_formats = op.out_formats(keywords, fmt)
    if fmt.is_quantized and not keywords.get("to"):
        # No result is due in the inputs' format, so each is judged in the one that it has.
        own = zip(named_outputs(got) if callable(named) else op.outputs, outputs, strict=False)
        out_formats |= {name: held for name, x in own if (held := format_of(x))}
    out_formats |= {output_name(key): format_named(each) for key, each in stated.items() if each}
    precision = Precision.of(fmt, arrays, out_formats)
    reference = Reference(op, arrays, keywords | scalars, precision, draw_cotangent)
    floats = [OUT]
    if not callable(named):
        cotangents |= _by_output(cotangent, op.outputs)
    else:
        try:
            sample = sample_of(reference)
            plain = plain_outputs(op, sample.inputs, sample.attrs)
            cotangents |= _by_output(cotangent, list(plain))
            floats = [name for name, x in plain.items() if x.dtype.kind == "f"]
            whole, reference = reference, as_it_runs(reference, sample, gradients)
            require_agreement(reference if sample is whole else sample, plain)
        except Untraceable as error:
            raise InputError(f"{error}, so no budget can be derived") from error
        except (TypeError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"{op.name} fails on NumPy arrays: {described(error)}. {_IN_NUMPY}"
            ) from error
    names = list(reference.outputs) if callable(named) else op.output_names(keywords)
    if not 0 < len(outputs) <= len(names):
        raise InputError(f"{op.name} has {len(names)} outputs, and {len(outputs)} were given")
    for name in out_formats.keys() - set(names):
        raise InputError(f"out_dtype has an {unknown('output', name, names)}")
    tensors = dict(zip(names, outputs, strict=False))
    if gradients and floats and all(cotangents.get(name) is None for name in floats):
        raise InputError(f"give a cotangent for a float output: {', '.join(floats)}")
    known = [n for n, x in arrays.items() if format_of(x) and op.differentiable and floats]
    for name, gradient in gradients.items():
        if name not in known or gradient is None:
            missing = f"the gradient of {name} is None"
            raise InputError(missing if name in known else unknown("gradient", name, known))
        tensors[gradient_name(name)] = _on_host(gradient_name(name), gradient)
    (verdicts,) = Judge(reference, threads=cores()).verdicts([tensors])
    if unchecked := [name for name in floats if name not in cotangents]:
        why = "it got no cotangent. Pass a tuple of them, with None where there is no gradient."
        caveat = Finding.of(Reason.ONE_COTANGENT, outputs=tuple(unchecked), why=why)
        verdicts |= {name: x.plus(caveat) for name, x in verdicts.items() if is_gradient(name)}
    where, setup = (op.name, "arrays", "python", "cpu", fmt.name), Setup(shapes_digest(arrays))
    inputs = [f"{name}: {x.dtype.name} {list(x.shape)}" for name, x in arrays.items()]
    results = [
        Result(*where, name, x, setup=setup, inputs=tuple(inputs * x.is_finding))
        for name, x in verdicts.items()
    ]
    dtypes = {f"dtype of {name}": each.name for name, each in out_formats.items()}
    options = Options(arguments=arguments_text(attrs | scalars | dtypes))
    return Run({}, results, calls={"": Call(options, values=values_digest(arrays))})


def _by_output(cotangent: Any, names: Sequence[str]) -> dict[str, Any]:
    """From one cotangent, a tuple of them, or a mapping by name or position."""
    if isinstance(cotangent, Mapping):
        by_position = dict(enumerate(names))
        found = {by_position.get(key) or output_name(key): x for key, x in cotangent.items()}
        for name in found.keys() - set(names):
            raise InputError(f"cotangent has an {unknown('output', name, names)}")
        return found
    is_several = isinstance(cotangent, tuple | list) and all(
        x is None or hasattr(x, "shape") for x in cotangent
    )
    given = cotangent if is_several else [cotangent]
    if len(given) > len(names):
        raise InputError(f"there are {len(names)} outputs, and {len(given)} cotangents were given")
    return dict(zip(names, given, strict=False))


def _op(named: str | Callable[..., Any], count: int) -> Op:
    if hasattr(named, "forward") or str(getattr(named, "__module__", "")).startswith("torch"):
        raise InputError(_IN_NUMPY)
    if callable(named):
        inputs = tuple(inspect.signature(named).parameters)[:count]
        return users_op(getattr(named, "__name__", "op"), named, inputs)
    if named not in OPS:
        raise InputError(unknown("op", named, OPS))
    return OPS[named]


def _inputs(op: Op, positional: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """By name. It takes those that were passed by keyword out of `keywords`."""
    names = list(op.inputs)
    given = dict(zip(names, positional, strict=False))
    for name in names[len(positional) :]:
        if name in keywords or op.inputs[name].default is None:
            given[name] = keywords.pop(name, None)
    if len(positional) > len(names) or len(given) < len(names):
        count = len(positional)
        raise InputError(f"{op.name} takes the inputs ({', '.join(names)}), and got {count}")
    for name, x in given.items():
        if type(x) in (int, float) and (fmt := SPELLINGS.get(role_of(op.inputs[name]))):
            given[name] = fmt.round(x)  # a scale
    return given


def _attributes(op: Op, given: Mapping[str, Any]) -> dict[str, Any]:
    for key in given:
        if key not in op.attrs:
            raise InputError(unknown(f"{op.name} attribute", key, op.attrs))
    found = {}
    for key, parameter in op.attrs.items():
        if key in op.optional and key not in given:
            continue
        if (value := given.get(key, parameter.default)) is parameter.empty:
            raise InputError(f"{op.name} needs the attribute {key!r}")
        typed = parameter.annotation is not parameter.empty
        found[key] = converted(parameter.annotation, value, key) if typed else value
    return found


def _on_host(name: str, tensor: Any) -> Array:
    # By name, since libraries hand such tensors to NumPy as integers, or not at all.
    dtype = str(getattr(tensor, "dtype", "")).rpartition(".")[2].lower()
    if ("float" in dtype and dtype not in (*SPELLINGS, "float64")) or "complex" in dtype:
        raise InputError(unknown_dtype(name, dtype))
    return to_numpy(tensor)
