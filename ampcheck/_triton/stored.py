"""Keeps what was compiled in Triton's cache folder, for later calls and other processes.

A file has its key and a checksum in it. So one that is damaged, or that another process is still
writing, is just not found, and no lock is needed.
"""

import contextlib
import gzip
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton


def stored(key: str | None, make: Callable[[], Any]) -> Any:
    """What `make` returns, which JSON must be able to hold. Without a key, nothing is kept."""
    if key is None or triton.knobs.compilation.always_compile or not triton.knobs.cache.dir:
        return make()
    path = Path(triton.knobs.cache.dir, "ampcheck", key[:2], f"{key[2:]}.json.gz")
    with contextlib.suppress(OSError, EOFError, zlib.error, ValueError, LookupError, TypeError):
        return json.loads(gzip.decompress(path.read_bytes()))[key]
    found = make()
    with contextlib.suppress(OSError):  # the folder may be read-only, or the disk full
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(json.dumps({key: found}).encode(), 1, mtime=0))
    return found
