import numpy as np

import ampcheck


def test_sum():
    x = np.ones((2, 4096), np.float16)
    ampcheck.assert_accurate(x.astype(np.float32).sum(1).astype(x.dtype), "sum", x, axis=1)
    ampcheck.assert_accurate(np.cumsum(x, 1)[:, -1], "sum", x, axis=1)
