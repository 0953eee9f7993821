"""Why each test that fails under emulation does so. A key matches its name and its message."""

# Plain PyTorch, given the same numbers and the same 16-bit operands, also picks another maximum.
_NEAR_TIE = "theirs: a near tie of an argmax flips in 16 bits, with the random numbers drawn here"
# One path has fixed tiles and the other is tuned. With the same tiles the first test passes.
_TILES = "ours: sums differ in their last bit with the tiles, and the first configuration is kept"

EXPLAINED = {
    "liger-kernel": {
        # Against float64 the kernel is within the tolerance, and the reference is not.
        r"test_liger_group_norm.*Bias grads": "ours: PyTorch's kernel for the CPU sums too loosely",
        # An exact sum of those products fails too. Three of six seeds pass.
        r"test_softmax.py::test_dominant_entry": (
            "theirs: its products in bf16 cancel, with the random numbers drawn here"
        ),
    },
    "conch-triton-kernels": {},
    "late-interaction-kernels": {
        r"test_grad_parity_(fp16|with_masks)": _NEAR_TIE,
        "test_residual_backward_grad_Q_matches_dense_autograd": _NEAR_TIE,
        "test_no_grad_dispatch_bit_equals_autograd_path": _TILES,
        "test_topk_chunked_matches_unchunked": _TILES,
    },
}
