"""Decides which results are red, with or without a baseline of known findings."""
