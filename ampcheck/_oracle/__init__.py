"""Runs a plain-NumPy formula for its value, its gradient and its error budgets."""
