"""Runs kernels in a process of their own, so that a crash or a hang costs one check."""
