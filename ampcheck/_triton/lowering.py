"""Has Triton's compiler turn a launch into Triton IR, the last form that no GPU has shaped.

So types, promotions and specialisation are the compiler's own, and not imitations of them.
"""

import ast
import contextlib
import functools
from collections.abc import Iterator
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
from ampcheck._formats import FORMATS
from ampcheck._numpy_memory import filled_numpy_arrays
from ampcheck._triton import Launches, TooLarge, Uninterpretable, reach_of
from ampcheck._triton.constants import Constants
from ampcheck._triton.fingerprints import LIBRARY, fingerprint
from ampcheck._triton.kernel import Kernel
from ampcheck._triton.memory import Span
from ampcheck._triton.recall import Recall
from ampcheck._triton.stored import stored
from ampcheck._triton.ttir import lines_with

# The one NVIDIA target that has fp8, and turns tensor descriptors into plain pointers.
_TARGET = GPUTarget("cuda", 89, 32)
_REPLACED = (
    "associative_scan max_constancy max_contiguous multiple_of range reduce static_assert "
    "static_print static_range"
)
_MOST_PROGRAMS = 2**31 - 1, 65535, 65535  # along each axis of CUDA's grid


class DoesNotCompile(Exception):
    """A compiler error in one line. Triton's own has a dozen, and may bury its cause."""


class Lowering:
    """Compiles kernels to IR and interprets that, with caches that leave the kernels' own alone."""

    has_device = False  # whether tensors are on a virtual CUDA device

    def __init__(self) -> None:
        # Of TF32 products, "dot" is a `tl.dot` and "sum" one that the compiler made of a sum.
        self.seen_tf32: set[str] = set()
        self.without_tf32 = ""  # one of those, to show whether it is the cause of a finding
        self._backend = make_backend(_TARGET)
        self._binders: dict[Any, Any] = {}
        self._lowered: dict[Any, tuple[Kernel, Any, Any]] = {}
        self._recall = Recall()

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
        self._recall.launch(lowered, sizes, arguments, launches)

    def _lower(self, kernel: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Kernel, Any, Any]:
        """The kernel's IR for this launch, and its arguments and their types by name."""
        kernel = _compilable(kernel)
        kwargs = {"debug": kernel.debug or triton.knobs.runtime.debug} | kwargs
        if kernel.fn not in self._binders:
            parameters = kernel.signature, kernel.params, self._backend
            self._binders[kernel.fn] = create_function_from_signature(*parameters)
        bound, kinds, extra = self._binders[kernel.fn](*args, **kwargs)
        # An argument's alignment is not passed on to the compiler, and so is left out.
        special = [x if x[0] == "constexpr" or type(x[0]) is not str else x[0] for x in kinds]
        key = kernel.fn, repr((special, extra)), *_function_ids(kinds)
        if key not in self._lowered:
            options, types, constants, _ = kernel._pack_args(
                self._backend, kwargs, bound, kinds, extra
            )
            # The constants are kept so that their ids stay theirs.
            self._lowered[key] = self._kernel(kernel, types, constants, options), types, constants
        lowered, types, _ = self._lowered[key]
        self.seen_tf32.update(lowered.tf32.values())
        return lowered.without_tf32(self.without_tf32), bound, types

    def _kernel(self, kernel: Any, types: Any, constants: Any, options: Any) -> Kernel:
        with _despite_triton_interpret():
            key = fingerprint(kernel, types, constants, vars(options), vars(_TARGET))
        source = ASTSource(kernel, types, constants)
        text, written, dots = stored(key, functools.partial(self._compiled, source, options))
        numbers = Constants({(number, FORMATS[name]) for number, name in written})
        flushes = options.enable_reflect_ftz
        return Kernel(kernel.__name__, text, flushes, numbers, {*map(tuple, dots)}, LIBRARY)

    def _compiled(self, source: Any, options: Any) -> tuple[str, Any, Any]:
        """The IR, the float constants as they are written, and the lines that call `tl.dot`."""
        backend, context = self._backend, ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        helpers = backend.get_codegen_implementation(options), backend.get_module_map()
        try:
            with (
                _despite_triton_interpret(),
                (constants := Constants()).recording(),
                patch.object(JITFunction, "parse", lambda function: _parsed(function.src)),
            ):
                module = source.make_ir(_TARGET, options, *helpers, context)
        except CompileTimeAssertionFailure:
            raise  # an autotuner leaves such a configuration out
        except CompilationError as error:
            raise _worded(source.name, error) from None
        dots = lines_with("tt.dot", str(module.str()))
        text = str(backend.make_ttir(module, {}, options, _TARGET.arch).str())
        return text, sorted((number, fmt.name) for number, fmt in constants.written), dots


@functools.lru_cache(maxsize=256)
def _parsed(source: str) -> ast.Module:
    """The compiler would parse a kernel anew for each block size, and only reads the tree."""
    return ast.parse(source)


def _function_ids(xs: Any) -> Iterator[int]:
    """Two functions may have one name."""
    for x in xs:
        if isinstance(x, tuple):
            yield from _function_ids(x)
        elif callable(x):
            yield id(x)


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
