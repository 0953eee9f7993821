"""Has Triton's compiler turn a launch into Triton IR, the last form that no GPU has shaped.

So types, promotions and specialisation are the compiler's own, and not imitations of them.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompilationError, make_backend
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import (
    DependenciesFinder,
    JITFunction,
    TensorWrapper,
    create_function_from_signature,
)

from ampcheck._errors import shortened
from ampcheck._numpy_memory import filled_numpy_arrays
from ampcheck._triton import Launches, TooLarge, Uninterpretable, reach_of
from ampcheck._triton.constants import Constants
from ampcheck._triton.exact import ExactInterpreter
from ampcheck._triton.interpreter import Interpreter
from ampcheck._triton.memory import Span
from ampcheck._triton.ttir import Module, Operation, parse, walk

# The one NVIDIA target that has fp8, and turns tensor descriptors into plain pointers.
_TARGET = GPUTarget("cuda", 89, 32)
_REPLACED = (
    "associative_scan max_constancy max_contiguous multiple_of range reduce static_assert "
    "static_print static_range"
)
_LIBRARY = Path(triton.__file__).parent
_MOST_PROGRAMS = 2**31 - 1, 65535, 65535  # along each axis of CUDA's grid


class DoesNotCompile(Exception):
    """A compiler error in one line. Triton's own has a dozen, and may bury its cause."""


@dataclass
class _Lowered:
    """A kernel's IR for one signature."""

    name: str
    module: Module
    flushes: bool
    constants: Constants
    arguments: Any  # those that are constant. They are kept so that their ids stay theirs

    @functools.cached_property
    def as_written(self) -> Interpreter:
        return Interpreter(self.name, self.module, _LIBRARY, self.flushes)

    @functools.cached_property
    def exact(self) -> Interpreter:
        return ExactInterpreter(self.name, self.module, _LIBRARY, self.constants)


class Lowering:
    """Compiles kernels to IR and interprets that, with caches that leave the kernels' own alone."""

    has_device = False  # whether tensors are on a virtual CUDA device

    def __init__(self) -> None:
        # Of TF32 products, "dot" is a `tl.dot` and "sum" one that the compiler made of a sum.
        self.seen_tf32: set[str] = set()
        self.without_tf32 = ""  # one of those, to show whether it is the cause of a finding
        self._backend = make_backend(_TARGET)
        self._binders: dict[Any, Any] = {}
        self._lowered: dict[Any, _Lowered] = {}

    def launch(self, launches: Launches, kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        """Takes the place of Triton's launcher, for tensors on the CPU."""
        launches.interpreted = True
        try:
            with filled_numpy_arrays(None):  # the interpreter's own arrays are not the kernel's
                self._launch(launches, kernel, args, kwargs)
        except (Uninterpretable, TooLarge) as refusal:
            launches.refusal = launches.refusal or refusal
            raise

    def _launch(self, launches: Launches, kernel: Any, args: Any, kwargs: dict[str, Any]) -> None:
        grid, name = kwargs.pop("grid"), kernel.__name__
        if kwargs.pop("warmup"):
            raise Uninterpretable(f"{name}.warmup(), which asks for a compiled kernel")
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        lowered, bound, types = self._lower(kernel, args, kwargs)
        sizes = [int(each) for each in (*(grid(bound) if callable(grid) else grid), 1, 1)][:3]
        if not all(0 <= size <= most for size, most in zip(sizes, _MOST_PROGRAMS, strict=True)):
            raise ValueError(f"CUDA cannot launch {name} on the grid {sizes}")
        arguments = [x for key in bound for x in _flat(key, bound[key], types[key], launches)]
        (lowered.exact if launches.exact else lowered.as_written).launch(sizes, arguments, launches)

    def _lower(self, kernel: Any, args: Any, kwargs: dict[str, Any]) -> tuple[_Lowered, Any, Any]:
        """The kernel's IR for this launch, and its arguments and their types by name."""
        kernel = _compilable(kernel)
        kwargs = {"debug": kernel.debug or triton.knobs.runtime.debug} | kwargs
        if kernel.fn not in self._binders:
            parameters = kernel.signature, kernel.params, self._backend
            self._binders[kernel.fn] = create_function_from_signature(*parameters)
        bound, kinds, extra = self._binders[kernel.fn](*args, **kwargs)
        options, types, constants, _ = kernel._pack_args(self._backend, kwargs, bound, kinds, extra)
        functions = tuple(id(each) for each in constants.values() if callable(each))
        key = kernel.fn, repr((types, constants, extra)), functions, self.without_tf32
        if key not in self._lowered:
            with (written := Constants()).recording():
                module = self._module(ASTSource(kernel, types, constants), options)
            flushes = options.enable_reflect_ftz
            self._lowered[key] = _Lowered(kernel.__name__, module, flushes, written, constants)
        return self._lowered[key], bound, types

    def _module(self, source: Any, options: Any) -> Module:
        backend, context = self._backend, ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        helpers = backend.get_codegen_implementation(options), backend.get_module_map()
        try:
            with _despite_triton_interpret():
                module = source.make_ir(_TARGET, options, *helpers, context)
        except CompileTimeAssertionFailure:
            raise  # an autotuner leaves such a configuration out
        except CompilationError as error:
            raise _worded(source.name, error) from None
        written = str(module.str())
        found = parse(str(backend.make_ttir(module, {}, options, _TARGET.arch).str()))
        self._note_tf32(found, written)
        return found

    def _note_tf32(self, module: Module, written: str) -> None:
        """`written` is the IR from before the compiler's passes."""
        if dots := [each for each in _dots(module) if _is_tf32(each)]:
            before = parse(written)
            lines = {next(before.lines_of(each.location), None) for each in _dots(before)}
            for dot in dots:
                kind = "dot" if next(module.lines_of(dot.location), None) in lines else "sum"
                self.seen_tf32.add(kind)
                if kind == self.without_tf32:
                    dot.text = dot.text.replace("= tf32", "= ieee")


def _dots(module: Module) -> list[Operation]:
    regions = (region for each in module.functions.values() for region in each.regions)
    return [each for each in walk(*regions) if each.name == "tt.dot"]


def _is_tf32(dot: Operation) -> bool:
    return dot.types[0].element == "f32" and dot.attribute("inputPrecision") == "tf32"


def _worded(kernel: str, error: Any) -> DoesNotCompile:
    line = error.src.splitlines()[getattr(error.node, "lineno", 1) - 1].strip() if error.src else ""
    while isinstance(error.__cause__, CompilationError):
        error = error.__cause__
    cause = error.error_message or "its static assertion fails"
    if isinstance(error.__cause__, KeyError) and "triton.language." in cause:
        cause = f"the function does not take {cause}. Cast to tl.float32 first."
    return DoesNotCompile(f"Triton cannot compile {kernel}, at `{shortened(line, 100)}`: {cause}")


def _compilable(function: Any) -> Any:
    return _as_jit_function(function) if isinstance(function, InterpretedFunction) else function


@functools.cache
def _as_jit_function(function: Any) -> Any:
    return JITFunction(function.fn, **function.kwargs)


@contextlib.contextmanager
def _despite_triton_interpret() -> Iterator[None]:
    """A context in which the compiler takes what `triton.jit` makes under TRITON_INTERPRET."""
    if not (triton.knobs.runtime.interpret or isinstance(triton.language.sum, InterpretedFunction)):
        yield
        return
    visit, call, generators = CodeGenerator.visit, CodeGenerator.call_JitFunction, []
    record = DependenciesFinder.record_reference

    def recording(finder: Any, value: Any, *args: Any) -> Any:
        return record(finder, _compilable(value), *args)

    def visiting(generator: Any, node: Any) -> Any:
        generators.append(generator)
        try:
            return _compilable(visit(generator, node))
        finally:
            generators.pop()

    def calling(generator: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        return call(generator, _compilable(function), *args, **kwargs)

    def as_method(function: Any, *args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        return calling(generators[-1], function, args, kwargs)

    with (
        patch.dict(vars(triton.knobs.runtime), interpret=False),
        patch.dict(vars(triton.knobs.compilation), allow_non_constexpr_globals=True),
        patch.multiple(CodeGenerator, visit=visiting, call_JitFunction=calling),
        patch.object(DependenciesFinder, "record_reference", recording),
        patch.object(InterpretedFunction, "__call__", as_method),
        patch.dict(vars(triton.language.core), _originals()),
    ):
        yield


def _originals() -> dict[str, Any]:
    """The functions of `language.core` that Triton's own interpreter replaces for good."""
    core, public = vars(triton.language.core), vars(triton.language)
    defaults = {name: getattr(x, "__kwdefaults__", None) or {} for name, x in core.items()}
    wrapped = {name: each["member"] for name, each in defaults.items() if "member" in each}
    return wrapped | {name: public[name] for name in _REPLACED.split()}


def _flat(name: str, x: Any, kind: Any, launches: Launches) -> list[Any]:
    """An argument as the parameters that the compiler has made of it."""
    if isinstance(kind, tuple):
        parts = enumerate(zip(x, kind, strict=True))
        return [each for n, part in parts for each in _flat(f"{name}[{n}]", *part, launches)]
    if kind.startswith("tensordesc"):
        layout, flags = [*x.shape, *x.strides], [x.padding == "nan"]
        flags += [x.round_f32_to_tf32] if hasattr(x, "round_f32_to_tf32") else []  # from 3.7 on
        return [_pointer(name, x.base, launches), *layout, *flags, *layout]
    if kind == "constexpr":
        return []
    return [_pointer(name, x, launches) if kind.startswith("*") else x]


def _pointer(name: str, x: Any, launches: Launches) -> Span:
    tensor = x.base if isinstance(x, TensorWrapper) else x
    if not isinstance(tensor, torch.Tensor) or tensor.untyped_storage().device.type != "cpu":
        raise Uninterpretable(f"a kernel whose {name} is not a PyTorch tensor on the CPU")
    launches.lend(tensor)
    return Span(name, tensor.data_ptr(), *reach_of(tensor))
