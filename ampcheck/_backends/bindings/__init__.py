"""One line per op and library: the library's own function, in 16 bits, with no upcast of ours."""

from ampcheck.backend import Unsupported


def require(condition: object, limit: str) -> None:
    """Leaves a case out where the library's op means something else than NumPy's."""
    if not condition:
        raise Unsupported("no_binding", f"ampcheck has no binding for this case: {limit}.")
