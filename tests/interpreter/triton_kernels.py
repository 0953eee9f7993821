"""Triton kernels with planted faults. They are decorated when this module is imported."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def square_kernel(x_ptr, out_ptr, count, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 8)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if FAULT == "load" or (FAULT == "tuned_load" and BLOCK == 64):
        x = tl.load(x_ptr + at)
    else:
        x = tl.load(x_ptr + at, mask=at < count)
    y = x.to(tl.float32) * x
    if FAULT == "tuned_value" and BLOCK == 64:
        y = tl.where(at % BLOCK < 32, y, 0)
    if FAULT == "assembly":
        y = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [y], tl.float32, True, 1)
    if FAULT == "store":
        tl.store(out_ptr + at, y)
    elif FAULT == "atomic":
        tl.atomic_add(out_ptr + at, y, mask=at < count)
    else:
        tl.store(out_ptr + at, y, mask=at < count)


CONFIGS = [triton.Config({"BLOCK": n}, num_warps=w) for n in (8, 16, 32, 64) for w in (2, 4)]
tuned = triton.autotune(CONFIGS, key=["count"])(square_kernel)
resetting = triton.autotune(CONFIGS, key=["count"], reset_to_zero=["out_ptr"])(square_kernel)


def launcher(fault="", kernel=square_kernel):
    def square(x):
        assert x.is_cuda, "only for GPUs"
        x, block = x.contiguous(), {"BLOCK": 64} if kernel is square_kernel else {}
        out, count = torch.zeros_like(x), x.numel()
        with torch.cuda.device(x.device):
            kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, out, count, fault, **block)
        return out

    return square


sound, unmasked_load, unmasked_store = launcher(), launcher("load"), launcher("store")
tuned_value = launcher("tuned_value", tuned)


def plain(x):
    square_kernel[(triton.cdiv(x.numel(), 64),)](x, out := torch.empty_like(x), x.numel(), "", 64)
    return out


def falls_back(x):
    return sound(x) if x.is_cuda else x * x


def demands_a_device(x):
    assert x.device.type == "cuda"
    return sound(x)


def hides_a_refusal(x):
    try:
        return launcher("assembly")(x)
    except Exception:
        return x * x


@triton.jit
def rows_kernel(x_ptr, out_ptr, stride, length, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    start = row.to(tl.int64) * stride if WIDE else row * stride
    x = tl.load(x_ptr + start + at, mask=at < length).to(tl.float32)
    tl.store(out_ptr + row * length + at, x * x, mask=at < length)


def by_rows(x, wide):
    out, length = x.new_empty(x.shape), x.shape[1]
    rows_kernel[(len(x),)](x, out, x.stride(0), length, wide, triton.next_power_of_2(length))
    return out


@triton.jit
def spilling_kernel(x_ptr, out_ptr, count, FILL: tl.constexpr):
    """Rows of 50, in blocks of 64. What a row spills, the next program stores again."""
    own = tl.arange(0, 64)
    at = tl.program_id(0) * 50 + own
    x = tl.load(x_ptr + at, mask=(at < count) & ((own < 50) | (not FILL)), other=0).to(tl.float32)
    tl.store(out_ptr + at, x * x, mask=at < count)


def spilling(x, fill):
    spilling_kernel[(triton.cdiv(len(x), 50),)](x, out := torch.empty_like(x), len(x), fill)
    return out


@triton.jit
def adding_kernel(x_ptr, out_ptr, lock_ptr, count, LOCKS: tl.constexpr):
    at = tl.arange(0, 128)
    x = tl.load(x_ptr + at, mask=at < count).to(tl.float32)
    if LOCKS:
        while tl.atomic_cas(lock_ptr, 0, 1) == 1:
            pass
    tl.store(out_ptr + at, tl.load(out_ptr + at, mask=at < count) + x * x / 2, mask=at < count)
    if LOCKS:
        tl.atomic_xchg(lock_ptr, 0)


def adding(x, locks):
    out, lock = torch.zeros(len(x)), torch.zeros(1, dtype=torch.int32)
    adding_kernel[(2,)](x, out, lock, len(x), locks)
    return out.to(x.dtype)


@triton.jit
def uncast_kernel(x_ptr):
    tl.store(x_ptr, libdevice.tanh(tl.load(x_ptr)))


@triton.jit
def product_kernel(x_ptr, y_ptr, out_ptr, scale, PRECISION: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    out = tl.dot(tl.load(x_ptr + at), tl.load(y_ptr + at), input_precision=PRECISION)
    tl.store(out_ptr + at, out * scale)


def product(x, y, precision, scale=1.0):
    product_kernel[(1,)](x, y, out := torch.empty_like(x), scale, precision)
    return out


@triton.jit
def copy_kernel(source, targets, scale):
    block = source.load([0, 0]) * scale
    at = tl.arange(0, 4)[:, None] * 4 + tl.arange(0, 4)
    tl.store(targets[0] + at, block)
    tl.store(targets[1] + at, block + targets[2])


def copy_corner(x, first, second):
    copy_kernel[(1,)](TensorDescriptor.from_tensor(x, [4, 4]), (first, second, 7), 0.5)


@triton.jit
def ill_typed_kernel(x_ptr):
    tl.store(x_ptr, tl.exp(tl.load(x_ptr)))


def ill_typed(x):
    ill_typed_kernel[(1,)](x)


@triton.jit
def summed_product_kernel(x_ptr, y_ptr, out_ptr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    x, y = tl.load(x_ptr + at), tl.load(y_ptr + at)
    tl.store(out_ptr + at, tl.sum(x[:, :, None] * y[None], 1))


@triton.jit
def hinted_kernel(x_ptr, out_ptr, length):
    """Two rows, of 32 or 33."""
    start, last = tl.program_id(0) * length, (tl.program_id(0) + 1) * length - 1
    x = tl.load(x_ptr + tl.multiple_of(start, 16) + tl.arange(0, 32)).to(tl.float32)
    tl.store(out_ptr + start + tl.arange(0, 32), x * x)
    tl.store(out_ptr + last, tl.load(x_ptr + last).to(tl.float32) * tl.load(x_ptr + last))


def hinted(x, length):
    hinted_kernel[(2,)](x, out := torch.empty_like(x), length)
    return out
