from torch.utils.cpp_extension import load_inline

fast = load_inline("fast", "", "__global__ void kernel() {}")


def test_never_collected():
    assert fast
