"""Compares a kernel's tensor with the reference: `measure` gives figures, `decide` a verdict."""
