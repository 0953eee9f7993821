"""The file that holds sweeps, finished or not."""

import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from ampcheck._errors import InputError
from ampcheck._results_file import dumps, plain
from ampcheck._sweep.record import Sweep

FORMAT = 1


@dataclass(frozen=True)
class Saved:
    complete: bool  # False if the command was cut short, and goes on when it is given again
    sweeps: tuple[Sweep, ...]


def to_json(saved: Saved) -> str:
    sweeps = ",\n".join(dumps(plain(each)) for each in saved.sweeps)
    return (
        f'{{"format": {FORMAT}, "complete": {dumps(saved.complete)}, "sweeps": [\n{sweeps}\n]}}\n'
    )


def read_sweeps(path: Path) -> Saved:
    if not path.is_file() or not path.stat().st_size:
        return Saved(True, ())
    try:
        document = json.loads(path.read_bytes())
        version = document["format"]
        if "sweeps" not in document or not version > FORMAT:
            return TypeAdapter(Saved).validate_python(document)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        message = f"{path} is damaged, or is not from `ampcheck sweep`. It is left as it is."
        raise InputError(f"{message} Name another file with --json.") from None
    raise InputError(f"{path} has format {version}, newer than {FORMAT}. Upgrade ampcheck.")
