"""Every traced function against plain NumPy, central differences and a real fp32 run."""

import numpy as np
import pytest
from helpers import HALVES, outcome, reference, run_of, stepwise_run, uniform
from scipy import special

from ampcheck._formats import FP32, widen
from ampcheck._ops import Op
from ampcheck._oracle.arithmetic import Float32
from ampcheck._oracle.substitutes import traceable
from ampcheck._oracle.traced import HANDLERS, Untraceable

UNARY = """negative positive absolute fabs square sqrt cbrt reciprocal exp exp2 expm1 log log2 log10
    log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh deg2rad rad2deg sinc sign
    floor ceil trunc rint round copy ravel squeeze transpose flip fliplr flipud sum mean var std
    prod max min amax amin median cumsum cumprod sort diagonal diag trace tril triu diff nansum
    nanmean average nan_to_num atleast_1d atleast_2d matrix_transpose""".split()  # noqa: SIM905
SPECIAL = """erf erfc erfcx erfinv erfcinv expit logit log_expit gamma gammaln psi i0 i1 ndtr ndtri
    log_ndtr entr exp10""".split()  # noqa: SIM905
BINARY = """add subtract multiply divide power float_power hypot arctan2 maximum minimum fmax fmin
    logaddexp copysign remainder fmod floor_divide inner outer vecdot append""".split()  # noqa: SIM905


def of_x(function):
    return lambda x, y: function(x)


def of_both(function):
    return lambda x, y: function(x, y)


def assigned(x, y):
    out = np.zeros(x.shape)
    out[:, ::2] = x[:, ::2]
    out[x > 0.5] += y[x > 0.5]
    out *= 2
    return out


def scattered(x, y):
    out = np.zeros_like(x)
    np.add.at(out, [0, 0, 2], y)
    return out


FORMULAS = {
    **{name: of_x(getattr(np, name)) for name in UNARY},
    **{name: of_x(getattr(special, name)) for name in SPECIAL},
    **{name: of_both(getattr(np, name)) for name in BINARY},
    "arccosh": lambda x, y: np.arccosh(1 + x),
    "negative psi": lambda x, y: special.psi(-x - 3),
    "xlogy": lambda x, y: special.xlogy(x, y) + special.xlog1py(x, y) + special.rel_entr(x, y),
    "softmax": lambda x, y: special.softmax(x, axis=1) + special.log_softmax(y),
    "logsumexp": lambda x, y: special.logsumexp(x, axis=0) + special.softplus(y[0]),
    "operators": lambda x, y: (1 - x) ** 2 / -y + 2**x * abs(y - 0.5),
    "broadcast": lambda x, y: x[:, :1] * y[0] + y[1, 1],
    "methods": lambda x, y: x.T.reshape(2, 6).sum(0).mean() + y.flatten().max() + y.std(ddof=1),
    "masks": lambda x, y: np.where((x > 0.5) & ~(y < 0.3) | (x == y), x, y) * (y >= 0.2),
    "clip": lambda x, y: np.clip(x, 0.3, 0.7) + y.clip(min=0.4),
    "indexing": lambda x, y: x[[2, 0, 0]][..., None, 1:3] * y[-1, ::-2],
    "assignment": assigned,
    "add.at": scattered,
    "asarray": lambda x, y: np.asarray(x, dtype=np.float64) * np.array([y[0], y[1], y[0]]),
    "joining": lambda x, y: np.concatenate([x, np.vstack([y, x]), np.stack([x[0], y[0]])]),
    "split": lambda x, y: np.hstack(np.split(x, 2, axis=1)[::-1]) * np.roll(y, 1),
    "pad": lambda x, y: np.pad(x, 1, constant_values=2.0) + np.pad(y, 1, mode="reflect"),
    "tile": lambda x, y: np.tile(x, 2) * np.repeat(y, 2, axis=1),
    "windows": lambda x, y: np.lib.stride_tricks.sliding_window_view(x, 2, axis=1).prod(-1),
    "by rank": lambda x, y: np.take_along_axis(x, np.argsort(y, axis=1), 1),
    "axes": lambda x, y: np.moveaxis(np.expand_dims(x, 0), 0, -1).swapaxes(0, 1),
    "matmul": lambda x, y: (x @ y.T) @ x[:, 0] + x[0] @ y[0] + np.dot(x, y[1]) + y[:, 0] @ x @ y.T,
    "einsum": lambda x, y: np.einsum("ij,kj,k->ik", x, y, y[:, 0]) + np.einsum("...j,...j", x, y),
    "tensordot": lambda x, y: np.tensordot(x, y, (0, 0)) * np.tensordot(x, y),
    "norms": lambda x, y: sum(np.linalg.norm(x, order, 1) for order in (None, 1, 3, np.inf)),
    "ufunc methods": lambda x, y: np.logaddexp.accumulate(x) + np.maximum.reduce(y),
    "weighted": lambda x, y: np.average(x, axis=0, weights=y[:, 0]),
    "constants": lambda x, y: x @ np.linalg.inv(np.ones((4, 4)) + np.eye(4)),
}


def traced(name, fmt):
    formula = traceable(FORMULAS[name])
    x, y = (uniform(3, 4, low=0.1, high=0.9, seed=seed) for seed in (1, 2))
    return reference(Op(name, lambda x, y: formula(x, y)), x, y, fmt=fmt)


@pytest.mark.parametrize("name", FORMULAS)
def test_value_and_gradient(name):
    ref, formula = traced(name, FP32), FORMULAS[name]
    inputs = {key: widen(array) for key, array in ref.inputs.items()}
    np.testing.assert_allclose(ref.tight["out"].value, formula(**inputs), rtol=1e-12, atol=1e-14)
    for key, array in inputs.items():
        expected = np.zeros(array.shape)
        for index in np.ndindex(array.shape):
            step = np.zeros(array.shape)
            step[index] = 1e-6
            ahead, behind = (formula(**{**inputs, key: array + s}) for s in (step, -step))
            expected[index] = np.sum(widen(ref.cotangent) * (ahead - behind)) / 2e-6
        np.testing.assert_allclose(ref.tight[f"grad:{key}"].value, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", FORMULAS)
def test_budgets_hold_real_runs(name):
    for fmt in [*HALVES, FP32]:
        ref = traced(name, fmt)
        for tensor, got in run_of(ref, Float32()).items():
            assert outcome(got, ref, tensor)[0] == "pass", (fmt.name, tensor)
            assert outcome(stepwise_run(ref)[tensor], ref, tensor)[0] != "fail", (fmt.name, tensor)


def test_every_handler_is_a_real_name():
    internal = {"rounded", "getitem", "setitem", "scatter_add", "trigamma", "as_float32", "exactly"}
    homes = (np, np.linalg, np.lib.stride_tricks, special)
    names = {name.partition(".")[0] for name in HANDLERS} - internal
    assert [name for name in names if not any(hasattr(home, name) for home in homes)] == []


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        (lambda x: np.linalg.inv(x), "inv"),
        (lambda x: x * float(x[0, 0]), "plain array or float"),
        (lambda x: x.astype(np.float16), "float16"),
        (lambda x: x.view(np.int64), ".view"),
    ],
)
def test_untraceable_calls_are_named(formula, words):
    with pytest.raises(Untraceable, match=words):
        _ = reference(formula, np.eye(2)).tight
