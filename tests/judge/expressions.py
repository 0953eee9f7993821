"""Generated references, each in PyTorch and in NumPy, with inputs and a plain float64 run."""

import random
import re
from dataclasses import dataclass

import numpy as np
import torch
from judging import BF16, FP16, FP32, by_formula, compared, with_gradient
from scipy import special
from torch.nn import functional

import ampcheck

# In PyTorch and in NumPy. `A` and `B` are operands, and each result has their shape.
STEPS = [
    *((each, each) for each in ("A + B", "A - B", "A * B", "A / (1 + abs(B))", "abs(A)")),
    *((each, each) for each in ("A * 0.1", "A + 3", "-A", "A ** 2", "A @ w", "A @ B.T @ y")),
    ("A.exp()", "np.exp(A)"),
    ("A.tanh()", "np.tanh(A)"),
    ("A.sin()", "np.sin(A)"),
    ("A.sigmoid()", "special.expit(A)"),
    ("A.abs().sqrt()", "np.sqrt(abs(A))"),
    ("A.abs().log1p()", "np.log1p(abs(A))"),
    ("A.log()", "np.log(A)"),
    ("A.relu()", "np.maximum(A, 0)"),
    ("A.clamp(-1, 1)", "np.clip(A, -1, 1)"),
    ("torch.maximum(A, B)", "np.maximum(A, B)"),
    ("torch.where(A > 0, x, B)", "np.where(A > 0, x, B)"),
    ("torch.where(mask, A, B)", "np.where(mask, A, B)"),
    ("A.cumsum(-1)", "np.cumsum(A, -1)"),
    ("A.sort(-1).values", "np.sort(A, -1)"),
    ("A - B.mean(-1, keepdim=True)", "A - np.mean(B, -1, keepdims=True)"),
    ("A - B.amax(-1, keepdim=True)", "A - np.max(B, -1, keepdims=True)"),
    ("A * B.sum(0)", "A * np.sum(B, 0)"),
    ("A.softmax(-1)", "special.softmax(A, -1)"),
    ("A.log_softmax(-1)", "special.log_softmax(A, -1)"),
    ("A.masked_fill(mask, -inf).softmax(-1)", "special.softmax(np.where(mask, -inf, A), -1)"),
    (
        "A.masked_fill(mask, -inf).log_softmax(-1)",
        "special.log_softmax(np.where(mask, -inf, A), -1)",
    ),
    ("(A @ B.T).softmax(-1) @ y", "special.softmax(A @ B.T, -1) @ y"),
    ("functional.layer_norm(A, x.shape[-1:])", "rms_norm(A - np.mean(A, -1, keepdims=True))"),
    ("functional.rms_norm(A, x.shape[-1:], eps=1e-5)", "rms_norm(A)"),
    ("narrowed(A)", "ampcheck.rounded(A)"),
]
# What may come last. Those of `INDICES` return no floats.
ENDS = [
    ("A.sum(-1)", "np.sum(A, -1)"),
    ("A.sum(0)", "np.sum(A, 0)"),
    ("A.mean()", "np.mean(A)"),
    ("A.amax(-1)", "np.max(A, -1)"),
    ("A.max(-1).values", "np.max(A, -1)"),
    ("A.logsumexp(-1)", "special.logsumexp(A, -1)"),
    ("A.norm(dim=-1)", "np.linalg.norm(A, axis=-1)"),
    ("A.var(-1, correction=0)", "np.var(A, -1)"),
    ("A.topk(min(2, x.shape[-1])).values", "np.sort(A, -1)[:, ::-1][:, :2]"),
]
INDICES = [
    ("A.argmax(-1)", "np.argmax(A, -1)"),
    ("A.argsort(-1)", "np.argsort(A, -1)"),
    ("A.topk(min(2, x.shape[-1])).indices", "np.argsort(A, -1)[:, ::-1][:, :2]"),
]
VALUES = {
    "normal": lambda x: x,
    "offset": lambda x: x + 16,
    "tiny": lambda x: x * 2.0**-13,
    "large": lambda x: x * 100,
    "tied": lambda x: x.sign() * 0.3,
    "whole": lambda x: (2 * x).round(),
    "sparse": lambda x: x.relu(),
    "zero": lambda x: 0 * x,
}
SHAPES = [(1, 1), (1, 2), (2, 3), (1, 17), (5, 1), (4, 8), (16, 16), (8, 33), (20, 64)]


def rms_norm(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5)


def nearest(x, dtype):
    """Float64 values, rounded once. PyTorch's cast rounds them to fp32 first."""
    info = torch.finfo(dtype)
    binade = torch.ldexp(torch.ones_like(x), x.nan_to_num(0, 0, 0).frexp().exponent - 1)
    spacing = binade.clamp(min=info.smallest_normal) * info.eps
    return ((x / spacing).round() * spacing).to(dtype)


def largest(*tensors):
    """The largest finite magnitude."""
    return max(float(x.detach().double().nan_to_num(0, 0, 0).abs().max()) for x in tensors)


@dataclass(frozen=True)
class Truth:
    """One output or gradient."""

    name: str
    exact: torch.Tensor  # in float64
    eager: torch.Tensor  # by the reference in the inputs' dtype throughout
    scale: float  # the largest value on the way to it, in either run
    scores: "Truth | None" = None  # by which indices were chosen

    @property
    def rounded(self):
        return self.exact if self.scores else nearest(self.exact, self.eager.dtype)


@dataclass(frozen=True)
class Example:
    in_torch: str  # with `step(...)` around each step
    in_numpy: str
    inputs: dict
    dtype: torch.dtype
    upcasts: bool  # the PyTorch reference computes in fp32
    gradients: bool
    about: str

    def __str__(self):
        return f"{self.in_torch.replace('step', '')} on {self.about}"

    def _function(self, source, **names):
        modules = {"ampcheck": ampcheck, "functional": functional, "special": special}
        names |= {"np": np, "torch": torch, "inf": np.inf, "rms_norm": rms_norm, **modules}
        return eval(f"lambda {', '.join(self.inputs)}: {source}", names)

    def reference(self, *args):
        wide = FP32 if self.upcasts else self.dtype
        names = {"step": lambda x: x, "narrowed": lambda x: x.to(self.dtype).to(wide)}
        args = (x.to(wide) if x.is_floating_point() else x for x in args)
        found = self._function(self.in_torch, **names)(*args)
        return found.to(self.dtype) if found.is_floating_point() else found

    def _run(self, dtype, cotangent):
        """The tensors by name, every step's result, and every step's gradient."""
        steps, slopes = [], []

        def step(x):
            steps.append(x)
            if x.requires_grad:
                x.register_hook(slopes.append)
            return x

        given = {
            name: step(x.detach().to(dtype).requires_grad_()) if x.is_floating_point() else x
            for name, x in self.inputs.items()
        }
        with torch.enable_grad():
            out = self._function(self.in_torch, step=step, narrowed=lambda x: x)(**given)
            found = {"out": out.detach()}
            if cotangent is not None:
                floats = {f"d{name}": x for name, x in given.items() if x.requires_grad}
                wanted = out, list(floats.values()), cotangent.to(dtype)
                found |= zip(
                    floats, torch.autograd.grad(*wanted, materialize_grads=True), strict=True
                )
        return found, [x.detach() for x in steps], slopes

    def truths(self, cotangent=None):
        exact, steps, slopes = self._run(torch.float64, cotangent)
        eager, eager_steps, eager_slopes = self._run(self.dtype, cotangent)
        scale, scores = largest(*(x for x in steps + eager_steps if x.is_floating_point())), None
        if not exact["out"].is_floating_point():
            scores = Truth("scores", steps[-2], eager_steps[-2], scale)
        found = [Truth("out", exact.pop("out"), eager["out"], scale, scores)]
        for name, x in exact.items():
            found.append(Truth(name, x, eager[name], largest(*slopes, *eager_slopes)))
        return found

    def by_pytorch(self, kernel):
        """The rows by tensor, for a kernel that makes each tensor from its `Truth`."""

        def backward(cotangent, *args):
            found = map(kernel, self.truths(cotangent)[1:])
            return tuple(next(found) if x.is_floating_point() else None for x in args)

        out = kernel(self.truths()[0])
        args = [
            x.clone().requires_grad_(self.gradients and x.is_floating_point())
            for x in self.inputs.values()
        ]
        rows = compared(with_gradient(lambda *_: out.clone(), backward), self.reference, *args)
        return self._by_tensor(rows)

    def by_numpy(self, kernel):
        (out,), options = self.truths(), {}
        if self.gradients:
            cotangent = _normal(out.exact.shape, 0).to(self.dtype)
            gradients = {each.name[1:]: kernel(each) for each in self.truths(cotangent)[1:]}
            options = {"cotangent": cotangent, "gradients": gradients}
        formula = self._function(self.in_numpy)
        with np.errstate(all="ignore"):
            rows = by_formula(kernel(out), formula, *self.inputs.values(), **options)
        return self._by_tensor(rows)

    def _by_tensor(self, rows):
        floats = [f"d{name}" for name, x in self.inputs.items() if x.is_floating_point()]
        return dict(zip(["out", *floats * self.gradients], rows, strict=True))


def _normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def _tree(rng, size, choices=STEPS):
    """An expression of about `size` steps, in both spellings."""
    if not size:
        return (rng.choice("xxy"),) * 2
    in_torch, in_numpy = rng.choice(choices)
    second = rng.randrange(size) * ("B" in in_torch)
    a, b = _tree(rng, size - 1 - second), _tree(rng, second)
    in_torch, in_numpy = (
        each.replace("A", left).replace("B", right)
        for each, left, right in zip((in_torch, in_numpy), a, b, strict=True)
    )
    return f"step({in_torch})", f"({in_numpy})"


def example(seed):
    rng = random.Random(seed)
    last = rng.choices([STEPS, ENDS, INDICES], [5, 3, 1])[0]
    in_torch, in_numpy = _tree(rng, rng.randint(1 + (last is INDICES), 4), last)
    dtype, shape = rng.choice([FP16, BF16, FP32]), rng.choice(SHAPES)
    inputs, about = {}, [f"{dtype} {shape}"]
    for name, size in {"x": shape, "y": shape, "w": shape[-1:] * 2}.items():
        if re.search(rf"\b{name}\b", in_torch):
            kind = rng.choice(["normal"] * 4 + list(VALUES))
            inputs[name] = VALUES[kind](_normal(size, rng.getrandbits(32))).to(dtype)
            about.append(f"{name} {kind}")
    if "mask" in in_torch:
        inputs["mask"] = _normal(shape, seed) > 0.5
        if rng.random() < 0.5:
            inputs["mask"][0] = True
    upcasts, gradients = rng.random() < 0.5, last is not INDICES and rng.random() < 0.5
    about += ["upcast"] * upcasts + ["with gradients"] * gradients
    return Example(in_torch, in_numpy, inputs, dtype, upcasts, gradients, ", ".join(about))
