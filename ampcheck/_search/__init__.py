"""Looks for the input that shows a bug: it learns from the reference which inputs are valid."""
