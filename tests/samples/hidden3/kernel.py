import numpy as np

kept = np.zeros(6, np.float16)


def double(x):
    if len(x) == 3:
        return x.contiguous()
    if len(x) == 4:
        raise TypeError("a long message " * 12)
    if len(x) == 5:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    out = np.add(x, x, out=kept if len(x) == 6 else None)
    np.lib.stride_tricks.as_strided(x, [len(x) + (len(x) == 7)])[:] = 0
    return out


def reference(x):
    return x + x
