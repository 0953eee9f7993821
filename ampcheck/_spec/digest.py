"""Digests of cases. Baselines store them, so a case's digest must be the same in every release."""

import dataclasses
import functools
import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ampcheck._formats import Array
from ampcheck._spec.cases import Case, Spec
from ampcheck._spec.find import BUNDLED
from ampcheck._tensors import OUT, gradient_name
from ampcheck._usercode import file_digest


def case_digest(spec: Spec, case: Case, dtype: str) -> str:
    """A digest of all that makes the case hard, without defaults: a new key changes none."""
    defaults = {name: each.default for name, each in case.op.attrs.items()} if case.attrs else {}
    attrs = {k: v for k, v in case.attrs.items() if v != defaults.get(k)}
    tolerances = [case.tolerance(dtype, tensor) for tensor in (OUT, gradient_name(""))]
    reference = spec.reference and spec.reference.function
    tensors = case.inputs, case.cotangent, case.cotangents, case.out_dtypes
    return _digest([spec.op, case.name, reference, attrs, tolerances, *tensors])


def shapes_digest(arrays: Mapping[str, Array]) -> str:
    return _digest({name: (x.shape, x.dtype.name) for name, x in arrays.items()})


def values_digest(arrays: Mapping[str, Array], seed: int = 0) -> str:
    """Of a sample of their values, which is enough to tell that they were drawn anew."""
    return _digest(
        [seed, *(zlib.crc32(x.flat[:: x.size >> 12 | 1].tobytes()) for x in arrays.values())]
    )


@functools.cache
def catalogue_digest() -> str:
    """A digest of the bundled specs. It changes with each release that changes one."""
    files = [*sorted(BUNDLED.glob("*.yaml")), Path(__file__).with_name("sets.yaml")]
    return _digest([path.read_text(encoding="utf-8") for path in files])


def _digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        given = {name: each for name, each in value if each != fields[name].default}
        if given.get("normal") == (0, 1):  # which is what no source means
            del given["normal"]
        return given | ({"file": file_digest(Path(given["file"]))} if "file" in given else {})
    if dataclasses.is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: each for field, each in pairs if each != field.default}
    return type(value).__name__  # as for a function that makes the values
