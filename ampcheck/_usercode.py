"""Names and loads users' functions: `FILE.py:FUNC` or `MODULE:FUNC`."""

import functools
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, Self

from ampcheck._errors import InputError, described, line_in, shown_path, unknown
from ampcheck._imports import IMPORTS
from ampcheck._version import __version__

# A function that uses one of these names is most likely PyTorch code.
_TENSOR_NAMES = (
    "torch to float half bfloat16 type_as contiguous unsqueeze pow rsqrt mul_ add_ copy_"
)


@dataclass(frozen=True)
class CodeRef:
    module: str  # a file's absolute path, or a module's name
    function: str
    folder: Path  # where the file lies, or where the module is looked for first

    @classmethod
    def parse(cls, text: str, relative_to: Path) -> Self:
        module, _, function = text.rpartition(":")
        module = module.removesuffix(":")  # pytest's FILE.py::FUNC
        if not module or not all(part.isidentifier() for part in function.split(".")):
            raise InputError(f"{text!r} is not of the form FILE.py:FUNC or MODULE:FUNC")
        if not module.endswith(".py"):
            return cls(module, function, relative_to.resolve())
        path = (relative_to / Path(module).expanduser()).resolve()
        if not path.is_file():
            raise InputError(f"there is no file {shown_path(path)}")
        return cls(str(path), function, path.parent)

    def __str__(self) -> str:
        return f"{shown_path(Path(self.module))}:{self.function}"

    def load(self) -> Callable[..., Any]:
        """The function. The user's module is run once."""
        try:
            found: Any = _module(self.module, self.folder)
        except (Exception, SystemExit) as error:
            where = line_in(self.module, error) or shown_path(Path(self.module))
            raise InputError(f"{where}: cannot be imported: {described(error)}") from error
        for part in self.function.split("."):
            if not hasattr(found, part):
                names = [name for name in dir(found) if callable(getattr(found, name, None))]
                raise InputError(f"{self}: {unknown('function', part, names)}")
            found = getattr(found, part)
        if not callable(found):
            raise InputError(f"{self} is not a function")
        return found  # type: ignore[no-any-return]


@dataclass(frozen=True)
class LiveCode:
    """A function that Python code handed over. It need not be importable, so runs in process."""

    given: Callable[..., Any]
    named_after: Any = field(default=None, compare=False)  # the user's own, if `given` wraps it

    @property
    def module(self) -> str:
        return str(getattr(getattr(self._own, "__code__", None), "co_filename", "python"))

    @property
    def function(self) -> str:
        return str(getattr(self._own, "__name__", type(self._own).__name__))

    @property
    def has_name(self) -> bool:
        """Whether FILE.py:FUNC names it. Not so a lambda, closure, partial, method or object."""
        return str(getattr(self._own, "__qualname__", "")).isidentifier()

    @property
    def _own(self) -> Any:
        return self.given if self.named_after is None else self.named_after

    def __str__(self) -> str:
        return f"{shown_path(Path(self.module))}:{self.function}"

    def load(self) -> Callable[..., Any]:
        return self.given


class Code(Protocol):
    """A user's function, as a hashable. Unless it is LiveCode, a worker unpickles and loads it."""

    @property
    def module(self) -> str: ...

    @property
    def function(self) -> str: ...

    def load(self) -> Callable[..., Any]: ...


@functools.cache
def _module(name: str, folder: Path) -> ModuleType:
    # Its neighbours come first while it loads, as for a script, and last afterwards.
    sys.path.insert(0, str(folder))
    IMPORTS.begin(name)
    try:
        return _imported(name)
    finally:
        sys.path.remove(str(folder))
        sys.path.append(str(folder))
        IMPORTS.digests()  # now, while the files are what was imported


def _imported(name: str) -> ModuleType:
    if not name.endswith(".py"):
        return importlib.import_module(name)
    # Two folders may each have a kernel.py.
    unique = f"_ampcheck_user_{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(unique, name)
    assert spec is not None
    sys.modules[unique] = module = importlib.util.module_from_spec(spec)
    # From the source: cached bytecode can miss an edit made within the same second.
    exec(compile(Path(name).read_bytes(), name, "exec", dont_inherit=True), vars(module))
    return module


def mentions_pytorch(function: Callable[..., Any]) -> bool:
    """Whether it is a PyTorch module, or its file uses PyTorch, or it calls a tensor's methods."""
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    used = [function, *getattr(function, "__globals__", {}).values()]
    homes = (
        x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", "") for x in used
    )
    in_torch = any(str(home).partition(".")[0] == "torch" for home in homes)
    return in_torch or hasattr(function, "forward") or bool({*names} & {*_TENSOR_NAMES.split()})


def load_with_seed(code: Code) -> Callable[..., Any]:
    """The function, loaded so that its file's modules get the same weights in every process."""
    if not isinstance(code, CodeRef) or importlib.util.find_spec("torch") is None:
        return code.load()
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return code.load()


def digest_of(code: Iterable[Code | None], *files: Path) -> str:
    """A digest of this version of ampcheck, the files, and those that the code is in."""
    modules = (Path(each.module) for each in code if each and each.module.endswith(".py"))
    return " ".join([__version__, *map(file_digest, (*files, *modules))])


def file_digest(path: Path) -> str:
    try:
        return _hash(path, path.stat().st_mtime_ns)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None


@functools.lru_cache
def _hash(path: Path, modified: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
