"""Other inputs than the example's. Inputs with a meaning, such as indices and masks, stay."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, format_of, widen

Random = np.random.Generator
# (random numbers, the example, its root mean square) -> new values
Draw = Callable[[Random, Array, float], Array]


def _normal(random: Random, x: Array, scale: float) -> Array:
    return random.normal(0, scale, x.shape)


def _kept(random: Random, x: Array, scale: float) -> Array:
    return x


def _scaled(factor: float) -> Draw:
    return lambda random, x, scale: _normal(random, x, scale * factor)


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
class Variation:
    about: str
    chosen: Draw = _normal  # for one free input
    others: Draw = _normal
    position: int = 0  # of that one among the free inputs
    layout: str | None = None  # for the arguments, in place of the example's
    only: int | None = None  # the position of the one argument that gets the layout
    cotangent_layout: str = "contiguous"
    gradients: bool = True
    constants: bool = False  # whether weights and state that are all one number get noise

    @property
    def is_extreme(self) -> bool:
        return self.chosen not in (_normal, _kept)

    @property
    def keeps_values(self) -> bool:
        return self.chosen is _kept


def _positive(random: Random, x: Array, scale: float) -> Array:
    return random.uniform(0, 3**0.5 * scale, x.shape)


def _laid_out(about: str, layout: str | None, cotangent: str, only: int | None = None) -> Variation:
    return Variation(about, _kept, _kept, layout=layout, only=only, cotangent_layout=cotangent)


VARIATIONS = {
    "normal": Variation("normal values of both signs, and weights off 0 and 1", constants=True),
    "positive": Variation("uniform positive values", _positive, _positive),
    "offset": Variation(
        "a mean of 16 deviations", lambda random, x, scale: _normal(random, x, scale) + 16 * scale
    ),
    "large": Variation("values 32 times as large", _scaled(32)),
    **{
        f"large_{n}": Variation(
            f"values 32 times as large in input {n}", _scaled(32), position=n - 1
        )
        for n in (2, 3, 4)
    },
    "huge": Variation("values 512 times as large", _scaled(512)),
    "small": Variation("values 512 times as small", _scaled(1 / 512)),
    "outliers": Variation("a few channels 32 times as large", _outliers),
    "zeros": Variation("a row of zeros", _zeros),
    "nan": Variation("a NaN as the first element", _planted(np.nan), gradients=False),
    "minus_inf": Variation("-inf as the first element", _planted(-np.inf), gradients=False),
    "transposed": _laid_out("the axes reversed in memory", "transposed", "transposed"),
    "strided": _laid_out("every second element of a buffer", "strided", "strided"),
    "sliced": _laid_out("slices of wider buffers", "sliced", "sliced"),
    "permuted": _laid_out("heads and tokens swapped in memory", "permuted", "permuted"),
    "huge_strides": _laid_out("offsets past 2³¹", "huge_stride", "huge_stride"),
    # A kernel may refuse one tensor's layout and ignore another's, or check only some of them.
    "cotangent_strided": _laid_out("only the cotangents strided", None, "strided"),
    "cotangent_expanded": _laid_out("cotangents with stride 0", None, "expanded"),
    **{
        f"strided_{at + 1}": _laid_out(f"only tensor {at + 1} strided", "strided", "contiguous", at)
        for at in range(8)
    },
}


def free_inputs(arguments: Mapping[str, Array]) -> list[str]:
    """Those that look like arbitrary data, so that other values are as valid."""
    floats = {name: widen(x, np.float32) for name, x in arguments.items() if format_of(x)}
    plain = {name: x for name, x in floats.items() if not _has_structure(x)}
    signed = [name for name, x in plain.items() if 0.1 < np.mean(x < 0) < 0.9]
    # Beside signed data, a positive input is so on purpose: a variance, a step size or a gate.
    return signed or [name for name, x in plain.items() if _is_from_rand(x)]


def _has_structure(x: Array) -> bool:
    """True for masks, tables, probabilities, unit vectors, triangular and symmetric matrices."""
    if x.size < 16 or not np.isfinite(x).all() or (x == np.rint(x)).all():
        return True
    rows = x.reshape(-1, x.shape[-1])[:: max(x.size // 2**18, 1)].astype(np.float64)
    half, centred = rows.shape[-1] // 2, rows - rows.mean()
    is_wave = np.mean(np.abs(rows) > 0.9) > 0.2 or _smoothness(centred.T) > 0.7
    totals = np.sum(rows, axis=-1), np.sum(rows * rows, axis=-1)
    return bool(
        len(np.unique(rows)) < 8
        or np.mean(rows == 0) > 0.1
        # Sines and cosines pile up at ±1 or change slowly, and rotary tables repeat.
        or (np.abs(rows).max() <= 1 and is_wave)
        or (half and np.array_equal(rows[:, :half], rows[:, half : 2 * half]))
        or any(np.allclose(each, 1, 0.02) for each in totals)
        or (half > 4 and _smoothness(centred) > 0.9)
        or (x.ndim > 1 and x.shape[-1] == x.shape[-2] and np.array_equal(x, x.swapaxes(-1, -2)))
    )


def _smoothness(rows: Array) -> float:
    """The correlation of neighbours in a row."""
    return float(np.sum(rows[:, 1:] * rows[:, :-1]) / (np.sum(rows[:, 1:] ** 2) or 1))


def _is_from_rand(x: Array) -> bool:
    """Uniform from 0 up, as `torch.rand` times any factor is."""
    x, doubt = x / np.abs(x).max(), 1.5 / x.size**0.5 + 0.01
    return bool(0 <= x.min() < doubt and abs(x.mean() - 0.5) < doubt and x.std() > 0.2)


def constants(
    inputs: Mapping[str, Array], free: Collection[str], weights: Collection[str]
) -> list[str]:
    """As a norm's weights and an optimizer's state are at first, which hides a kernel's faults.

    A constant of any other shape may be a mask.
    """
    shapes = [inputs[name].shape for name in free]
    channels = {(shape[axis],) for shape in shapes for axis in (-1, min(len(shape) - 1, 1))}
    return [
        name
        for name, x in inputs.items()
        if format_of(x) and x.size > 1 and np.isfinite(x.flat[0]) and (x == x.flat[0]).all()
        if name in weights or x.shape in channels or (x.shape in shapes and not x.flat[0])
    ]


def varied(x: Array, draw: Draw, random: Random) -> Array:
    fmt, values = format_of(x), widen(x)
    assert fmt
    # A power of two, so that another example of the same kind gives the very same values.
    scale = 2.0 ** np.rint(np.log2(np.sqrt(np.mean(np.square(values))) or 1))
    return fmt.as_input(draw(random, values, scale))


def with_noise(random: Random, x: Array, scale: float) -> Array:
    """Zeros become positive, since they may be a variance."""
    noise = _normal(random, x, scale / 8)
    return x + (noise if x.any() else np.abs(noise))
