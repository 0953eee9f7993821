"""Mistakes in what the user typed, worded for the user."""

import contextlib
import difflib
import re
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

# All but the newline, with the surrogates, non-characters and text-direction overrides.
_CONTROLS = re.compile(
    "[\\x00-\\t\\x0b-\\x1f\\x7f-\\x9f\\u2028-\\u202e\\u2066-\\u2069\\ud800-\\udfff\\ufffe\\uffff]"
)
_NO_MEMORY = re.compile(
    r"MemoryError|out of memory|(can't|cannot|failed to) allocate|RESOURCE_?EXHAUSTED|bad_alloc",
    re.I,
)
# As PyTorch, Triton, CuPy, JAX, Paddle and ONNX Runtime report one, and in the driver's own words.
DEVICE_FAULT = re.compile(
    r"AcceleratorError|CUDA(Runtime|Driver)Error|(CUDA|HIP)[ _](error|failure)|Triton Error \["
    r"|(cuda|hip)Error|CU(BLAS|DNN)_STATUS_EXECUTION_FAILED|device-side assert|launch fail"
    r"|illegal (memory access|address|instruction)|misaligned address|memory access fault",
    re.I,
)
# A frame in one of these is never where a user's mistake lies. An installed kernel's may be.
_FRAMEWORKS = {*sys.stdlib_module_names, "ampcheck", "torch", "triton", "numpy", "scipy", "cupy"}
_FRAMEWORKS |= {"cupyx", "jax", "jaxlib", "paddle", "onnx", "onnxruntime", "ml_dtypes"}


class RemoteTraceback(Exception):
    """Stands for an exception that cannot be kept or sent. Its message is the traceback."""

    @classmethod
    def of(cls, error: BaseException) -> "RemoteTraceback":
        if isinstance(error, cls):
            return error
        return cls(printable("\n" + "".join(traceback.format_exception(error))))


class InputError(ValueError):
    """A bad spec or command line. The message is complete; it is printed without a traceback."""


class BrokenSpec(InputError):
    """A spec or a KernelBench file does not load, so earlier results with it no longer hold."""


class BrokenProblem(BrokenSpec):
    """Of a problem and its solution, it is the problem that does not load or run."""


class UnrelatedWeights(InputError):
    """A kernel's results differ from the reference's, and so do its weights."""


class KeyProblem(InputError):
    """A mistake in one value of a spec or a call. `where` has the keys that lead to it."""

    def __init__(self, message: str, *where: str | int) -> None:
        super().__init__(message)
        self.where = where


@contextlib.contextmanager
def within(*keys: str | int) -> Iterator[None]:
    """A context whose mistakes lie under these keys."""
    try:
        yield
    except InputError as error:
        raise KeyProblem(str(error), *keys, *getattr(error, "where", ())) from None


def require(condition: object, key: str, message: str) -> None:
    if not condition:
        raise KeyProblem(message, key)


def require_known(what: str, word: str, choices: Collection[str], *where: str | int) -> None:
    if word not in choices:
        raise KeyProblem(unknown(what, word, choices), *where)


def unknown(what: str, word: str, choices: Iterable[str]) -> str:
    """Says that `word` is not one of `choices`, and what was probably meant."""
    known = list(choices)
    message = f"unknown {what} {shortened(word)!r}."
    if close := difflib.get_close_matches(word.lower()[:100], known, n=1):
        return f"{message} Did you mean {close[0]!r}?"
    if len(known) > 16:
        return message
    return f"{message} Choose from: {', '.join(known)}." if known else f"{message} There are none."


def shortened(text: str, limit: int = 60) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def described(error: BaseException) -> str:
    return shortened(f"{type(error).__name__}: {' '.join(str(error).split())}", 600)


def facts_of(error: BaseException) -> dict[str, str]:
    """The type and the message of an exception, for a finding."""
    message = shortened(" ".join(str(error).split()), 600)
    return {"exception": type(error).__name__, "message": message}


def is_out_of_memory(error: BaseException) -> bool:
    return bool(_NO_MEMORY.search(described(error)))


def is_device_fault(error: BaseException | None) -> bool:
    """Whether a GPU reported this error, or one that caused it."""
    causes: list[BaseException] = []
    while error and error not in causes:
        causes.append(error)
        error = error.__cause__
    # A launcher that checks its arguments may well speak of a misaligned address.
    checks = ValueError | TypeError | AssertionError | NotImplementedError
    return any(DEVICE_FAULT.search(described(x)) for x in causes if not isinstance(x, checks))


def _own_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Those that it passed through and that are no framework's, the innermost last."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames)
    pairs = zip(traceback.extract_tb(error.__traceback__), packages, strict=False)
    return [frame for frame, package in pairs if frame.line and package not in _FRAMEWORKS]


def _innermost(file: str, error: BaseException) -> traceback.FrameSummary | None:
    in_file = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == file]
    return next(reversed(in_file + _own_frames(error)), None)


def _place(frame: traceback.FrameSummary | None) -> str | None:
    return f"{shown_path(Path(frame.filename))}:{frame.lineno}" if frame else None


def line_in(file: str, error: BaseException) -> str | None:
    """`file:line` of the innermost frame that is no framework's, or else of that in `file`."""
    return _place(_innermost(file, error))


def caller_in(file: str, error: BaseException) -> str | None:
    """`file:line` at which the user's `file` called the code in another that raised this."""
    frames = _own_frames(error)
    calls = (x for x in reversed(frames) if x.filename == file != frames[-1].filename)
    return _place(next(calls, None))


def source_in(file: str, error: BaseException) -> str:
    """The text of that line, ready to follow a message."""
    frame = _innermost(file, error)
    return f" in `{shortened(frame.line, 100)}`" if frame and frame.line else ""


def shown_path(path: Path) -> str:
    """Relative to the working folder where the path lies inside it."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def printable(text: str) -> str:
    """Escapes control characters, which must not reach a terminal or a report."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
