"""Which modules users' code has imported in this process, so that two runs can be told apart."""

import contextlib
import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path

_INSTALLED = {"site-packages", "dist-packages"}


class _Imports:
    """The modules that were really loaded, late and computed imports among them."""

    def __init__(self) -> None:
        self._seen: set[str] | None = None
        self._packages: set[str] = set()  # that users' functions were named by
        self._digests: dict[str, str] = {}

    def begin(self, module: str) -> None:
        """Notes that a module of the user's is about to be loaded."""
        self._seen = set(sys.modules) if self._seen is None else self._seen
        self._packages.add(module.partition(".")[0])

    def digests(self) -> dict[str, str]:
        """By module: a digest of its file or, for an installed package, its version."""
        if self._seen is not None and len(self._seen) != len(sys.modules):
            now = set(sys.modules)
            found = {name: self._digest(name) for name in now - self._seen}
            self._digests |= {name: digest for name, digest in found.items() if digest}
            self._seen = now
        return dict(self._digests)

    def _digest(self, name: str) -> str | None:
        # Not getattr, which a lazy module would answer with more imports.
        own, package = getattr(sys.modules.get(name), "__dict__", {}), name.partition(".")[0]
        file = own.get("__file__")
        is_ours = package == "ampcheck" or package.startswith("_ampcheck_user_")
        if not isinstance(file, str) or is_ours or package in sys.stdlib_module_names:
            return None
        if _INSTALLED.intersection(Path(file).parts) and package not in self._packages:
            version = own.get("__version__")
            return str(version) if name == package and isinstance(version, str) else None
        with contextlib.suppress(OSError):
            # A compiled module differs from build to build, and each job may build its own.
            if file.endswith(".py") and not package.startswith("_sysconfigdata"):
                return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]
        return None


IMPORTS = _Imports()


def changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The modules whose digests differ. One that only one run needed is no change."""
    return sorted(name for name, digest in now.items() if before.get(name, digest) != digest)
