"""Finds the spec files that a command line names."""

from collections.abc import Sequence
from pathlib import Path

from ampcheck._errors import InputError, unknown
from ampcheck._spec.captures import ASIDE, settle
from ampcheck._spec.document import Document

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the specs inside the package; a checkout has them beside it.
_IN_WHEEL, _IN_CHECKOUT = _PACKAGE / "_bundled_specs", _PACKAGE.parent / "specs"
BUNDLED = next(filter(Path.is_dir, (_IN_WHEEL, _IN_CHECKOUT)), _IN_WHEEL)
_SUFFIXES = (".yaml", ".yml")


def find_specs(names: Sequence[str], specs_dir: Path | None = None) -> list[Path]:
    """The files for these op names, files and folders. No names means every spec."""
    folder = specs_dir or Path("specs")
    found: list[Path] = []
    if not names:
        found = [path for paths in _by_op(folder).values() for path in paths]
    for name in names:
        path = Path(name)
        if path.suffix.lower() in _SUFFIXES or (path.name != name and not path.is_dir()):
            found.append(path)
        elif path.name == name and (paths := _named(name, folder)):
            found += paths
        elif path.is_dir():
            if not (inside := _inside(path)):
                raise InputError(f"{name}: there is no .yaml spec in this folder")
            found += inside
        elif path.is_file():
            found.append(path)
        else:
            hint = "`ampcheck list` shows the ops."
            raise InputError(f"{unknown('op', name, _by_op(folder))} {hint}")
    return list({path.resolve(): path for path in found}.values())


def is_op_name(name: str, folder: Path) -> bool:
    """Whether `find_specs` looks the name up, or takes it for a path."""
    path = Path(name)
    is_word = path.name == name and path.suffix.lower() not in _SUFFIXES
    return is_word and (not path.exists() or bool(_named(name, folder)))


def is_bundled(path: Path) -> bool:
    return path.parent == BUNDLED


def _inside(folder: Path) -> list[Path]:
    """The specs in a folder. Hidden files are skipped, since editors leave such files behind."""
    for aside in list(folder.rglob(ASIDE)):
        settle(aside.parent)
    found = (path.relative_to(folder) for path in folder.rglob("*"))
    shown = (path for path in found if not any(part.startswith(".") for part in path.parts))
    return sorted(folder / path for path in shown if path.suffix.lower() in _SUFFIXES)


def _named(name: str, folder: Path) -> list[Path]:
    by_op = _by_op(folder)
    own = [path for path in _inside(folder) if path.stem == name]
    return [*own, *(path for path in by_op.get(name, []) if not (own and is_bundled(path)))]


def _by_op(folder: Path) -> dict[str, list[Path]]:
    """The user's specs by their op, then the bundled ones for all other ops."""
    found: dict[str, list[Path]] = {}
    # The bundled specs are named for their ops, which saves reading them.
    if folder.resolve() != BUNDLED.resolve():
        for path in _inside(folder):
            found.setdefault(_op_of(path), []).append(path)
    return {path.stem: [path] for path in _inside(BUNDLED)} | found


def _op_of(path: Path) -> str:
    # A file that cannot be read raises: it may be the spec that was meant.
    data = Document(path).data
    op = data.get("op") if isinstance(data, dict) else None
    return op if isinstance(op, str) else path.stem
