"""Explains a comparison's worst finding: its cause, its smallest input, and a reproducer."""
