"""The file that holds sweeps, finished or not."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter

from ampcheck._errors import InputError
from ampcheck._files import locked, write_whole
from ampcheck._results.file import dumps
from ampcheck._sweep.record import Sweep

FORMAT = 1


def to_json(sweeps: Sequence[Sweep]) -> str:
    lines = ",\n".join(map(dumps, sweeps))
    return f'{{"format": {FORMAT}, "sweeps": [\n{lines}\n]}}\n'


def read_sweeps(path: Path) -> list[Sweep]:
    if not path.is_file() or not path.stat().st_size:
        return []
    try:
        document = json.loads(path.read_bytes())
        version, sweeps = document["format"], document["sweeps"]
        if not version > FORMAT:
            return TypeAdapter(list[Sweep]).validate_python(sweeps)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        message = f"{path} is damaged, or is not from `ampcheck sweep`. It is left as it is."
        raise InputError(f"{message} Name another file with --json.") from None
    raise InputError(f"{path} has format {version}, newer than {FORMAT}. Upgrade ampcheck.")


def updated(saved: Sequence[Sweep], news: Sequence[Sweep]) -> list[Sweep]:
    """An earlier result stays until a new one is whole."""
    begun = {each.key for each in news}
    whole = {each.key for each in news if not each.in_progress}
    kept = (each for each in saved if each.key not in (begun if each.in_progress else whole))
    return [*kept, *news]


def merge_into(path: Path, sweeps: Sequence[Sweep]) -> None:
    """The file is read again, since another command may share it."""
    with locked(path):
        write_whole(path, to_json(updated(read_sweeps(path), sweeps)))
