"""The cases of a comparison beside the example: other values, and other layouts."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, format_of, widen
from ampcheck._search.domains import Domain, Draw, Random


def _normal(random: Random, x: Array, scale: float) -> Array:
    return random.normal(0, scale, x.shape)


def _positive(random: Random, x: Array, scale: float) -> Array:
    return random.uniform(0, 3**0.5 * scale, x.shape)


def _offset(random: Random, x: Array, scale: float) -> Array:
    return _normal(random, x, scale) + 16 * scale


def _planted(value: float) -> Draw:
    """At the very first position, which a causal op cannot spread backwards from."""

    def draw(random: Random, x: Array, scale: float) -> Array:
        values = _normal(random, x, scale)
        values.flat[0] = value
        return values

    return draw


def _outliers(random: Random, x: Array, scale: float) -> Array:
    """In a few channels, as the activations of language models have them."""
    values = _normal(random, x, scale)
    values[..., random.choice(x.shape[-1], 1 + x.shape[-1] // 256)] *= 32
    return values


def _zeros(random: Random, x: Array, scale: float) -> Array:
    """A padding row, or in a vector a run of zeros."""
    values = _normal(random, x, scale)
    values.reshape(-1)[: x.shape[-1] if x.size > x.shape[-1] else x.size // 8] = 0
    return values


@dataclass(frozen=True)
class NewValues:
    about: str
    chosen: Draw = _normal  # for one tensor of the data
    others: Draw = _normal
    factor: float = 1  # on the chosen tensor. One with a structure is only rescaled
    position: int = 0  # of the chosen tensor, among those that allow the change
    gradients: bool = True

    @property
    def is_extreme(self) -> bool:
        return self.chosen is not _normal or self.factor != 1

    def candidates(self, domains: Mapping[str, Domain]) -> list[str]:
        """The tensors that allow the change."""
        if self.factor == 1:
            return [name for name, x in domains.items() if x.is_data]
        return [name for name, x in domains.items() if self.factor <= x.largest_factor]

    def draws(self, domains: Mapping[str, Domain]) -> dict[str, Draw]:
        """By tensor. Empty if the case would only repeat another."""
        found: dict[str, Draw] = {}
        if not self.is_extreme:
            found = {name: x.perturb for name, x in domains.items() if x.perturb}
        for name in self.candidates(domains)[self.position :][:1]:
            found |= {other: self.others for other, x in domains.items() if x.is_data}
            found[name] = self._drawn if domains[name].is_data else self._rescaled
        return found

    def _drawn(self, random: Random, x: Array, scale: float) -> Array:
        return self.chosen(random, x, scale * self.factor)

    def _rescaled(self, random: Random, x: Array, scale: float) -> Array:
        return x * self.factor


@dataclass(frozen=True)
class NewLayout:
    about: str
    layout: str | None  # of the arguments, in place of the example's
    cotangent: str
    only: int | None = None  # the position of the one argument that gets the layout


VARIATIONS: dict[str, NewValues | NewLayout] = {
    "normal": NewValues("normal values of both signs, and weights off 0 and 1"),
    "positive": NewValues("uniform positive values", _positive, _positive),
    "offset": NewValues("a mean of 16 deviations", _offset),
    "large": NewValues("values 32 times as large", factor=32),
    **{
        f"large_{n}": NewValues("values 32 times as large", factor=32, position=n - 1)
        for n in (2, 3, 4)
    },
    "huge": NewValues("values 512 times as large", factor=512),
    "small": NewValues("values 512 times as small", factor=1 / 512),
    "small_2": NewValues("values 512 times as small", factor=1 / 512, position=1),
    "outliers": NewValues("a few channels 32 times as large", _outliers),
    "zeros": NewValues("a row of zeros", _zeros),
    "nan": NewValues("a NaN as the first element", _planted(np.nan), gradients=False),
    "minus_inf": NewValues("-inf as the first element", _planted(-np.inf), gradients=False),
    "transposed": NewLayout("the axes reversed in memory", "transposed", "transposed"),
    "strided": NewLayout("every second element of a buffer", "strided", "strided"),
    "sliced": NewLayout("slices of wider buffers", "sliced", "sliced"),
    "permuted": NewLayout("heads and tokens swapped in memory", "permuted", "permuted"),
    "huge_strides": NewLayout("offsets past 2³¹", "huge_stride", "huge_stride"),
    # A kernel may refuse one tensor's layout and ignore another's, or check only some of them.
    "cotangent_strided": NewLayout("every second element of a buffer", None, "strided"),
    "cotangent_expanded": NewLayout("ones with stride 0", None, "expanded"),
    **{
        f"strided_{at + 1}": NewLayout(
            "every second element of a buffer", "strided", "contiguous", at
        )
        for at in range(8)
    },
}


def varied(x: Array, draw: Draw, random: Random) -> Array:
    """The draw's values, in the format of `x`."""
    fmt, values = format_of(x), widen(x)
    assert fmt
    # A power of two, so that another example of the same kind gives the very same values.
    scale = 2.0 ** np.rint(np.log2(np.sqrt(np.mean(np.square(values))) or 1))
    some = values.flat[:: values.size // 4096 | 1]
    is_whole = (some == np.rint(some)).all()  # the size of `arange` is not that of real data
    values = draw(random, np.atleast_1d(values), 1 if is_whole else scale)
    return fmt.as_input(values).reshape(x.shape)
