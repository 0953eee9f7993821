"""The closeness assertions of PyTorch and NumPy, and what each compares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Comparison:
    """It holds if |actual - expected| <= atol + rtol * |expected| for each element."""

    actual: Any
    expected: Any
    rtol: Any
    atol: Any


Reader = Callable[..., Iterator[Comparison]]  # it takes an assertion's arguments

# As the documentation of `assert_close` gives them: rtol and atol. Other types must be equal.
_DEFAULTS = {"bfloat16": (1.6e-2, 1e-5)}
_DEFAULTS |= dict.fromkeys(["float16", "complex32"], (1e-3, 1e-5))
_DEFAULTS |= dict.fromkeys(["float32", "complex64"], (1.3e-6, 1e-5))
_DEFAULTS |= dict.fromkeys(["float64", "complex128", "float", "complex"], (1e-7, 1e-7))


def _assert_close(
    actual: Any, expected: Any, *, rtol: Any = None, atol: Any = None, **_: Any
) -> Iterator[Comparison]:
    if isinstance(actual, Mapping):
        actual, expected = [*actual.values()], [expected[key] for key in actual]
    if isinstance(actual, Sequence) and not isinstance(actual, str):
        for pair in zip(actual, expected, strict=True):
            yield from _assert_close(*pair, rtol=rtol, atol=atol)
    elif actual is not None:
        types = (str(getattr(x, "dtype", type(x).__name__)) for x in (actual, expected))
        usual = [_DEFAULTS.get(name.removeprefix("torch."), (0, 0)) for name in types]
        tolerances = map(max, *usual) if rtol is None else (rtol, atol)
        yield Comparison(actual, expected, *tolerances)


def _in_pytorch(
    input: Any, other: Any, rtol: Any = 1e-5, atol: Any = 1e-8, *_: Any, **__: Any
) -> Iterator[Comparison]:
    yield Comparison(input, other, rtol, atol)


def _in_numpy(
    a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, *_: Any, **__: Any
) -> Iterator[Comparison]:
    yield Comparison(a, b, rtol, atol)


def _assert_allclose(
    actual: Any, desired: Any, rtol: Any = 1e-7, atol: Any = 0, *_: Any, **__: Any
) -> Iterator[Comparison]:
    yield Comparison(actual, desired, rtol, atol)


def _by_decimals(usual: int) -> Reader:
    def read(
        actual: Any, desired: Any, decimal: int = usual, *_: Any, **__: Any
    ) -> Iterator[Comparison]:
        yield Comparison(actual, desired, 0, 1.5 * 10.0**-decimal)

    return read


# By module, then by the name in it.
ASSERTIONS: dict[str, dict[str, Reader]] = {
    "torch": dict.fromkeys(
        ["allclose", "isclose", "Tensor.allclose", "Tensor.isclose"], _in_pytorch
    ),
    "torch.testing": {"assert_close": _assert_close},
    "numpy": dict.fromkeys(["allclose", "isclose"], _in_numpy),
    "numpy.testing": {
        "assert_allclose": _assert_allclose,
        "assert_almost_equal": _by_decimals(7),
        "assert_array_almost_equal": _by_decimals(6),
    },
}
