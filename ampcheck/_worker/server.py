"""The worker's side: it opens places and keeps their backends. A Verdict says why it could not."""

import contextlib
import gc
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ampcheck._backends.registry import backend_class, traits_of
from ampcheck._emulation import all_emulated
from ampcheck._errors import facts_of
from ampcheck._formats import FORMATS
from ampcheck._imports import IMPORTS
from ampcheck._results import Reason, Status, Verdict
from ampcheck._tensors import OUT, named_outputs
from ampcheck._usercode import Code
from ampcheck.backend import Backend, Unavailable

_backends: dict[tuple[str, str], Backend] = {}  # by name and place


def import_library(name: str, dtype: str) -> None:
    """Does the slow imports ahead of time. If one fails, `open_place` will say why."""
    gc.disable()  # what they make stays, so looking through it for garbage is time lost
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        backend_class(name)
        if not traits_of(name).takes_bf16_bits:
            np.dtype(FORMATS[dtype].dtype)  # for bf16, this imports ml_dtypes
    gc.freeze()
    gc.enable()


def open_place(name: str, place: str) -> dict[str, Any] | Verdict:
    """Returns the backend's description."""
    try:
        with warnings.catch_warnings(action="ignore"):  # libraries chatter as they start
            kind = backend_class(name)
            if place.partition(":")[0] not in kind.places:
                runs_on = " and ".join(kind.places)
                raise Unavailable(Reason.OTHER_PLACE, f"{name} runs on {runs_on} only.")
            _backends[name, place] = backend = kind(place)
            return backend.describe()
    except Unavailable as why:
        return Verdict.of(Reason.of(why.reason, Status.SKIPPED), why.detail)
    except Exception as error:
        return Verdict.of(Reason.EXCEPTION, **facts_of(error))


def describe(name: str, place: str) -> tuple[dict[str, Any], dict[str, str]] | None:
    """The backend's description, and the digests of what users' code has imported."""
    with contextlib.suppress(Exception):  # a kernel may have left the device unusable
        return _backends[name, place].describe(), IMPORTS.digests()
    return None


def load_code(backend: Backend, code: Code) -> Verdict | None:
    try:
        with all_emulated():
            code.load()
    except Exception as error:
        from ampcheck._worker.diagnosis import about_cuda  # it is slow to import

        if found := about_cuda(backend, error):
            return Verdict((found,))
        raise
    return None


def is_healthy(name: str, place: str) -> bool:
    """A copy there and back is not enough: ONNX Runtime's tensors never leave the host."""
    with contextlib.suppress(Exception), (backend := _backends[name, place]).selected():
        x, negative = backend.upload(np.ones(1, np.float32)), backend.ops.get("negative")
        found = named_outputs(backend.run(negative, [x]))[OUT] if negative else x
        return bool(backend.download(found) == (-1 if negative else 1))
    return False


def on_backend(name: str, place: str, function: Callable[..., Any], *args: Any) -> Any:
    with (backend := _backends[name, place]).selected():
        return function(backend, *args)
