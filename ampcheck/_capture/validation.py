"""Drops the cases whose reference, the call itself in float64, cannot be run.

This waits for the end of the script. Only then are the gradients known, and the reference's runs,
which change PyTorch's global settings, can no longer disturb it.
"""

import tempfile
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from ampcheck._audit.plan import plan
from ampcheck._audit.references import reference_for
from ampcheck._audit.selection import Selection
from ampcheck._capture import folder
from ampcheck._capture.record import Entry, NotCovered, Record
from ampcheck._capture.specs import spec_texts
from ampcheck._errors import InputError, described


def drop_invalid(record: Record, max_elements: int) -> None:
    kept = []
    for entry in record.entries:
        try:
            kept.append(
                _validated(entry, record.files, max_elements) if entry.expression else entry
            )
        except NotCovered as cause:
            record.missed[entry.op.removeprefix("torch."), str(cause)] += entry.calls
    record.entries, record.files = kept, _files_of(kept, record.files)


def _validated(entry: Entry, files: dict[str, bytes], max_elements: int) -> Entry:
    """The entry, once it has been written and loaded: one bad reference would stop an audit."""
    with tempfile.TemporaryDirectory() as place, torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            texts = spec_texts(Record([replace(entry, out_dtypes={})]))
            folder.write(Path(place), texts, _files_of([entry], files), overwrite=False)
            (check,) = plan(Selection([place], max_elements=max_elements))
            reference = reference_for(check)
        except Exception as error:
            cause = error.__cause__ or error
            said = str(cause) if isinstance(cause, InputError) else f"it fails: {described(cause)}"
            # The advice that may follow is for the author of a reference.
            raise NotCovered(f"as a reference, {said.partition('. ')[0]}") from None
    # The twin keeps a norm's saved statistics in fp32, and some kernels return them in 16 bits.
    own = entry.out_dtypes.items()
    other = {name: dtype for name, dtype in own if reference.format_of(name).name != dtype}
    return replace(entry, out_dtypes=other)


def _files_of(entries: Iterable[Entry], files: dict[str, bytes]) -> dict[str, bytes]:
    sources = (x for each in entries for x in (*each.inputs.values(), *each.cotangents.values()))
    return {x["file"]: files[x["file"]] for x in sources if x and "file" in x}
