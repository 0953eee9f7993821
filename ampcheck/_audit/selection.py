"""What the user asks to have audited, and with which settings."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ampcheck._backends.registry import DEFAULT_BACKEND, backend_name
from ampcheck._errors import InputError, shown_path
from ampcheck._formats import FORMATS, FP32, Format
from ampcheck._places import place_name
from ampcheck._results import BUNDLED_MARK, Scope
from ampcheck._spec import limits
from ampcheck._spec.find import is_op_name
from ampcheck._spec.scalars import dtype_name


@dataclass(frozen=True)
class Selection:
    """An empty list leaves the choice to each spec."""

    names: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    places: Sequence[str] = ()
    backends: Sequence[str] = ()
    cases: Sequence[str] = ()
    kernel: str | Callable[..., Any] | None = None
    kernel_grad: str | Callable[..., Any] | None = None
    specs_dir: Path | None = None
    seed: int = 0
    jobs: int | None = None
    threads: int | None = None
    scheduler: str | None = None
    max_elements: int = limits.ELEMENTS
    timeout: float = limits.SECONDS
    require: Sequence[str] = ()

    @property
    def backends_to_run(self) -> Sequence[str]:
        return self.backends or [DEFAULT_BACKEND]

    @property
    def scopes(self) -> tuple[Scope, ...]:
        """As results record it: one for the files and folders that it names, one for the ops."""
        folder = self.specs_dir or Path("specs")
        ops = tuple(name for name in self.names if is_op_name(name, folder))
        paths = tuple(posix_path(Path(name)) for name in self.names if name not in ops)
        found = [(paths, ())] if paths else []
        by_op = [((posix_path(folder), BUNDLED_MARK), ops)] if ops or not paths else []
        rest = self.backends, self.places, self.dtypes, self.cases
        return tuple(Scope(where, names, *map(tuple, rest)) for where, names in [*found, *by_op])


def posix_path(path: Path) -> str:
    """As it is shown, and the same on every system."""
    return Path(shown_path(path)).as_posix()


def names_of(kind: str, given: Any) -> list[str]:
    """Dtypes, places or backends by their own names, from any spelling. `fp16,bf16` is two."""
    name_of = {"dtype": dtype_name, "place": place_name, "backend": backend_name}[kind]
    # A lone torch.bfloat16 or torch.device is no string, but prints as its name.
    several = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts = (getattr(each, "__name__", str(each)) for each in several)
    return list(dict.fromkeys(name_of(word.strip()) for text in texts for word in text.split(",")))


def format_named(dtype: Any) -> Format:
    """From a name, or from any library's dtype."""
    return FORMATS[dtype_name(getattr(dtype, "__name__", str(dtype)))]


def dtype_under_test(formats: Sequence[Format], stated: Any = None) -> Format:
    """That of the first tensor that is not in fp32. Only TF32 cannot be told from the tensors."""
    found = next((fmt for fmt in formats if fmt is not FP32), FP32)
    chosen = found if stated is None else format_named(stated)
    if chosen.stored is not found and (chosen.stored is FP32 or chosen not in formats):
        raise InputError(f"dtype is {chosen.name}, but the tensors are {found.name}")
    return chosen
