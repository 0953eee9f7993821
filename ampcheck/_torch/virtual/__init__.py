"""PyTorch's side of the virtual CUDA device.

To PyTorch's C++ every tensor stays on the CPU, so autograd and the kernels work as they are, in a
CPU build and in a CUDA build alike. A mark on a storage says that it stands for device memory.
Kernels in the dispatcher hand the mark on. They lie below autograd and below every mode, so
nothing that a program switches on or off gets round them. Python's attributes read the mark.
"""
