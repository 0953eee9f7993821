"""Compares a kernel's tensor with the reference, and gives the verdict."""
